"""Answering many requests: those of a file, or the pages of documents."""
