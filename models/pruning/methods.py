"""The registered methods, and reading settings from what a user gives."""

from collections.abc import Collection, Mapping
from dataclasses import fields
from difflib import get_close_matches
from types import MappingProxyType
from typing import Any

from .settings import NoPruning, PruningSettings
from .sparsevlm import SparseVLM

METHODS: Mapping[str, type[PruningSettings]] = MappingProxyType({kind.method: kind for kind in (NoPruning, SparseVLM)})

Pruning = PruningSettings | Mapping[str, Any]


def read_settings(pruning: Pruning | None) -> PruningSettings:
    """Turn a dict of fields into checked settings. Without a `method`, it is SparseVLM."""
    if isinstance(pruning, PruningSettings):
        return pruning
    if pruning is not None and hasattr(pruning, "to_dict"):  # remote code can load twice: for the config and the model
        pruning = pruning.to_dict()
    if pruning is not None and not isinstance(pruning, Mapping):
        raise ValueError(f'pruning must be settings or a dict, such as {{"method": "none"}}; got {pruning!r}.')
    values = dict(pruning or {})
    method = values.pop("method", SparseVLM.method)
    _require_known(method, list(METHODS), "pruning method")
    names = ["method", *(field.name for field in fields(METHODS[method]))]
    for name in values:
        _require_known(name, names, f"{method} setting")
    return METHODS[method](**values)


def _require_known(name: object, known: Collection[str], kind: str) -> None:
    if name not in known:
        nearest = get_close_matches(str(name).lower(), known, n=1, cutoff=0)[0]
        raise ValueError(f"Unknown {kind} {name!r}. Did you mean {nearest!r}? Valid: {', '.join(known)}.")
