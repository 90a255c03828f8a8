"""Qwen3.5's mixtures of experts."""
