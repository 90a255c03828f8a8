"""What all other folders need: checks, stored formats, and shipping code with a checkpoint."""
