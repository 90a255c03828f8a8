"""An HTTP server with OpenAI's chat API, on one engine. docs/serving.md describes it."""
