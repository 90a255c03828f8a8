"""A source together with its hub options, so that every file of it comes from the same revision and cache."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypedDict, Unpack

from transformers.utils import cached_file

Source = str | os.PathLike[str]


class HubOptions(TypedDict, total=False):
    """As in `from_pretrained`."""

    cache_dir: Source | None
    force_download: bool
    local_files_only: bool
    proxies: dict[str, str] | None
    revision: str | None
    subfolder: str | None
    token: str | bool | None


HUB_OPTIONS = tuple(HubOptions.__annotations__)


@dataclass(frozen=True)
class HubSource:
    """A `Source` with its hub options. It prints as its name, so no message or stored file leaks the token."""

    name: Source
    options: HubOptions = field(repr=False)
    found: dict[str, str] = field(default_factory=dict, repr=False)  # paths, so `force_download` fetches once

    def __fspath__(self) -> str:
        return os.fspath(self.name)

    __str__ = __fspath__


def with_options(source: Source, **options: Unpack[HubOptions]) -> HubSource:
    """The source with `options` overriding its own. Options that are None are ignored."""
    if unknown := options.keys() - HUB_OPTIONS:
        raise TypeError(f"Unexpected keyword {min(unknown)!r}. The hub options are: {', '.join(HUB_OPTIONS)}.")
    source = source if isinstance(source, HubSource) else HubSource(source, {})
    given: Any = {name: value for name, value in options.items() if value is not None}
    return HubSource(source.name, source.options | given) if given else source


def reached_like(source: Source, other: Source) -> HubSource:
    """`other` with the source's token and cache. A revision or a subfolder holds for one repository only."""
    options, own = with_options(source).options | {"revision": None, "subfolder": None}, with_options(other)
    return with_options(own.name, **options | own.options)


def from_pretrained(kind: Any, source: Source, **kwargs: object) -> Any:
    source = with_options(source)
    return kind.from_pretrained(source.name, **{**source.options, **kwargs})


def find_file(source: Source, name: str) -> str | None:
    """None if there is no such file, or if the Hub cannot be asked and the cache lacks it."""
    lenient = {"_raise_exceptions_for_missing_entries": False, "_raise_exceptions_for_connection_errors": False}
    return _path(source, name, **lenient)


def required_file(source: Source, name: str) -> str:
    if (path := _path(source, name)) is None:  # transformers raises for any other file than config.json
        raise FileNotFoundError(f"{source} has no {name}.")
    return path


def _path(source: Source, name: str, **leniency: bool) -> str | None:
    source = with_options(source)
    if path := source.found.get(name) or cached_file(source.name, name, **source.options, **leniency):
        source.found[name] = path
    return path


@contextmanager
def explained(message: str, raised: type[Exception], *caught: type[Exception]) -> Iterator[None]:
    """Re-raise any of `caught` as `raised`, with `message` before its text."""
    try:
        yield
    except caught as error:
        raise raised(f"{message} Cause: {error}") from error
