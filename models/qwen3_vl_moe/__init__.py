"""Qwen3-VL-MoE."""
