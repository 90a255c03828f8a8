"""The Llama language model whose layers prune, and its cache."""
