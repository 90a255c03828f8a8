"""SmallVLM: one token for each patch of an image at its own aspect ratio."""
