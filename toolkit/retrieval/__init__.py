"""Indexing pages, and searching them."""
