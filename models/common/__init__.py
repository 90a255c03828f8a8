"""What all model families share: config, forward pass, generation and saving."""
