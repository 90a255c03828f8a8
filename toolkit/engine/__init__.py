"""The one way from a conversation to its answer: messages, options, preprocessing, the loop and its caches."""
