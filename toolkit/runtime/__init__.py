"""What a model runs with: its checkpoint and settings, the hardware, and other processes."""
