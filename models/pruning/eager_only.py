"""Keeping a function out of `torch.compile`'s graph."""

from collections.abc import Callable
from inspect import signature
from typing import TypeVar

import torch

Function = TypeVar("Function")


def eager_only(reason: str) -> Callable[[Function], Function]:
    """Where torch takes one, its error under `fullgraph=True` gives the `reason`."""
    takes_reason = "reason" in signature(torch.compiler.disable).parameters
    return torch.compiler.disable(reason=reason) if takes_reason else torch.compiler.disable()
