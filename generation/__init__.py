"""Prompt arrays: a language of Boolean prompts, the merging of distributions, and decoding from the result."""
