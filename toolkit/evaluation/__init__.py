"""Measuring pruned models beside stock ones."""
