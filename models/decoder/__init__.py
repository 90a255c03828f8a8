"""The language model whose layers prune, and the caches whose layers differ in length."""
