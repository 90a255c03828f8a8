"""A caller's mistake, and the checks of numbers, names and text that find one."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from numbers import Integral, Real
from operator import index


class InputError(ValueError):
    """A mistake in what the caller gave: an argument, a request, a file or a checkpoint."""


@contextmanager
def as_input_error(what: str, *caught: type[Exception]) -> Iterator[None]:
    """Around a call of another library, which refuses bad input by a plain `ValueError` or by one of `caught`."""
    kinds: tuple[type[Exception], ...] = ValueError, *caught
    try:
        yield
    except InputError:
        raise
    except kinds as error:
        raise InputError(f"{what}: {error}") from error


def require_count(name: str, value: object, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise InputError(f"{name} must be a whole number from {least} up; got {value!r}.")


def require_share(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) <= 1:
        raise InputError(f"{name} must be a number from 0 to 1; got {value!r}.")


def is_integer(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def require_known(name: object, known: Collection[str], kind: str) -> None:
    if name not in known:
        nearest = get_close_matches(str(name).lower(), known, n=1, cutoff=0)[0]
        raise InputError(f"Unknown {kind} {name!r}. Did you mean {nearest!r}? Valid: {', '.join(known)}.")


def positive(name: str, value: int | None, default: int) -> int:
    if value is not None and (isinstance(value, bool) or not hasattr(value, "__index__") or value < 1):
        raise InputError(f"{name} must be a whole number from 1 up; got {value!r}.")
    return default if value is None else index(value)


def require_valid_text(text: str, name: str) -> None:
    """Bytes of another encoding reach Python as lone surrogates, on which tokenizers crash."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"Character {error.start + 1} of the {name} is not valid text. Write it in UTF-8.") from error
