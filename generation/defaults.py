"""The defaults that `leanvlm mix --help` shows, which it must read without importing torch."""

DEFAULT_NEW_TOKENS = 64
MAX_VARIANTS, MAX_DEPTH = 64, 32
OVERLAP_FACTOR = 0.25
