"""Reading what users give to a model."""
