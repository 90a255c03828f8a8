"""Giving freed memory back to the system."""

import ctypes
import platform

IS_GLIBC = platform.libc_ver()[0] == "glibc"


def trim_heap() -> None:
    """glibc keeps the holes that tensors of some megabytes leave between longer-lived objects, and adds new ones."""
    if IS_GLIBC:
        ctypes.CDLL(None).malloc_trim(0)
