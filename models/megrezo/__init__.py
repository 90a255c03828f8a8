"""Megrez-O: sliced images, speech and text."""
