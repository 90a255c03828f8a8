"""Pruning methods, the language model that runs them, and one folder per model family."""

from .common import version_check  # noqa: F401
