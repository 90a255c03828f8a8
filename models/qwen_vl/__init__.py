"""What the Qwen-VL families share."""
