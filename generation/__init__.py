"""The place for decoding strategies that work with any model."""
