"""Answering requests: one, a chat, or a file of them."""
