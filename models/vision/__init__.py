"""What a vision encoder computes: its interface and cache, resolution, patch merging and attention statistics."""
