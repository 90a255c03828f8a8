"""What to keep, merge and drop. Tensors in, tensors out: nothing here knows a model family."""
