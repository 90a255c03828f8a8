"""Vision encoders, pruning methods, the language model that runs them, and one folder per model family."""
