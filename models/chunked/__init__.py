"""Chunked-image retrieval: one vector for each band of a page."""
