"""Subclasses of vLLM's models and processors that prune. `leanvlm_vllm.py` registers them."""
