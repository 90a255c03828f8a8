"""Checking the numbers and names that a caller gives, and the version of a stored format."""

from collections.abc import Collection
from difflib import get_close_matches
from numbers import Integral, Real
from operator import index


def require_count(name: str, value: object, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"{name} must be a whole number from {least} up; got {value!r}.")


def require_share(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) <= 1:
        raise ValueError(f"{name} must be a number from 0 to 1; got {value!r}.")


def is_integer(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def require_known(name: object, known: Collection[str], kind: str) -> None:
    if name not in known:
        nearest = get_close_matches(str(name).lower(), known, n=1, cutoff=0)[0]
        raise ValueError(f"Unknown {kind} {name!r}. Did you mean {nearest!r}? Valid: {', '.join(known)}.")


def positive(name: str, value: int | None, default: int) -> int:
    if value is not None and (isinstance(value, bool) or not hasattr(value, "__index__") or value < 1):
        raise ValueError(f"{name} must be a whole number from 1 up; got {value!r}.")
    return default if value is None else index(value)


def require_format(found: object, supported: int, what: object) -> None:
    if found != supported:
        raise ValueError(f"{what} is in format {found!r}, and this code reads format {supported}. Upgrade leanvlm.")
