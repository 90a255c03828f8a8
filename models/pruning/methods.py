"""The registered methods, and reading settings from what a user gives."""

from collections.abc import Mapping
from dataclasses import fields
from types import MappingProxyType
from typing import Any

from ...utils.checks import InputError, require_known
from ..batching import eager_only
from .auto_recipe import Auto
from .dart import DART
from .divprune import DivPrune
from .downscale import Downscale
from .fastv import FastV
from .pixelprune import PixelPrune
from .pyramiddrop import PyramidDrop
from .random_choice import RandomChoice
from .settings import NoPruning, PruningSettings, ResolvedPruning
from .sparsevlm import SparseVLM
from .visionzip import VisionZip

_KINDS = (
    NoPruning,
    Auto,
    SparseVLM,
    FastV,
    PyramidDrop,
    VisionZip,
    DART,
    DivPrune,
    RandomChoice,
    Downscale,
    PixelPrune,
)
METHODS: Mapping[str, type[PruningSettings]] = MappingProxyType({kind.method: kind for kind in _KINDS})

Pruning = PruningSettings | ResolvedPruning | Mapping[str, Any]


def read_settings(pruning: Pruning | None) -> PruningSettings:
    """Turn a dict of fields into checked settings. Without a `method`, it is SparseVLM."""
    if isinstance(pruning, ResolvedPruning):
        return pruning.settings
    return pruning if isinstance(pruning, PruningSettings) else _from_fields(pruning)


@eager_only("Pruning settings are checked in Python. Compile without fullgraph.")
def _from_fields(pruning: object) -> PruningSettings:
    if hasattr(pruning, "to_dict"):  # remote code can load twice: for the config and the model
        pruning = pruning.to_dict()
    if pruning is not None and not isinstance(pruning, Mapping):
        raise InputError(f'pruning must be settings or a dict, such as {{"method": "none"}}; got {pruning!r}.')
    values = dict(pruning or {})
    method = values.pop("method", SparseVLM.method)
    require_known(method, list(METHODS), "pruning method")
    names = ["method", *(field.name for field in fields(METHODS[method]))]
    for name in values:
        require_known(name, names, f"{method} setting")
    return METHODS[method](**values)
