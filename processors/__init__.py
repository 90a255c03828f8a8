"""Processors for the models that transformers lacks, and media decoding for all models."""

from ..utils import version_check  # noqa: F401
