"""The retrieval model that errors and `leanvlm index --help` recommend."""

PUBLISHED_RETRIEVER_ID = "perplexity-ai/pplx-embed-v2-context-9b-preview"
GETTING_A_RETRIEVER = f"To get a retrieval model, run: leanvlm convert {PUBLISHED_RETRIEVER_ID} retriever"
