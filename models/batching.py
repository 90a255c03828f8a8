"""Working on rows of unequal length at once. Their lengths stay on the host, so that nothing waits for the device."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from inspect import signature
from typing import NamedTuple, TypeVar, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

# How many float32 values one piece of work may hold. A CPU wants them in its cache, and an accelerator few launches.
CPU_CHUNK, ACCELERATOR_CHUNK = 1 << 20, 1 << 27


def chunk_size(device: torch.device, values_each: int) -> int:
    """How many items to work on at a time."""
    return max(1, (CPU_CHUNK if device.type == "cpu" else ACCELERATOR_CHUNK) // max(1, values_each))


def send(values: np.ndarray, device: torch.device) -> Tensor:
    """Only CUDA reads the source before it returns from a non-blocking copy. Apple's GPUs might read freed memory."""
    return torch.from_numpy(np.ascontiguousarray(values)).to(device, non_blocking=device.type == "cuda")


def on_host(*tensors: Tensor | None) -> list[Tensor | None]:
    """Masks and integers, for which the host waits once."""
    away = [one for one in tensors if one is not None and not one.is_cpu]
    if not away:
        return [*tensors]
    joined = torch.cat([one.flatten().to(away[0].device, torch.long) for one in away]).cpu()
    parts = iter(joined.split([one.numel() for one in away]))
    return [one if one is None or one.is_cpu else next(parts).view(one.shape).to(one.dtype) for one in tensors]


def rounded_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def length_mask(lengths: np.ndarray, width: int) -> np.ndarray:
    """(batch, width), true on the first `lengths` entries of each row."""
    return np.arange(width) < lengths[:, None]


def pad_rows(rows: Sequence[np.ndarray], filler: int = 0) -> np.ndarray:
    lengths = np.array([len(row) for row in rows])
    padded = np.full((len(rows), lengths.max()), filler)
    padded[length_mask(lengths, lengths.max())] = np.concatenate(rows)
    return padded


def concatenated(parts: Sequence[Tensor]) -> Tensor:
    """As `torch.cat`, but a single part is not copied."""
    return parts[0] if len(parts) == 1 else torch.cat([*parts])


def take(states: Tensor, indices: Tensor) -> Tensor:
    """From (batch, length, ...), each row's own `indices` (batch, count)."""
    return states[torch.arange(len(states), device=states.device)[:, None], indices.to(states.device)]


@dataclass(frozen=True, eq=False)
class Ragged:
    """A list of indices for each row, padded on the right with valid indices that mean nothing."""

    values: Tensor  # (batch, longest)
    lengths: np.ndarray  # (batch,)
    _sent: dict[str, Tensor] = field(default_factory=dict)  # shared by those of the same lengths, to save launches

    @classmethod
    def from_host(cls, rows: Sequence[np.ndarray], device: torch.device) -> "Ragged":
        return cls(send(pad_rows(rows), device), np.array([len(row) for row in rows]))

    @classmethod
    def from_rows(cls, rows: Sequence[Tensor]) -> "Ragged":
        return cls(pad_sequence([*rows], batch_first=True), np.array([len(row) for row in rows]))

    @property
    def padding(self) -> Tensor:
        if "padding" not in self._sent:
            self._sent["padding"] = send(~length_mask(self.lengths, self.values.shape[1]), self.values.device)
        return self._sent["padding"]

    @property
    def divisor(self) -> Tensor:
        """For a mean over each row: its length, or 1 if it is empty. (batch, 1)"""
        if "divisor" not in self._sent:
            self._sent["divisor"] = send(self.lengths.clip(min=1)[:, None], self.values.device)
        return self._sent["divisor"]

    @property
    def empty(self) -> "Ragged":
        return self.span(0, np.zeros_like(self.lengths))

    def with_values(self, values: Tensor) -> "Ragged":
        return replace(self, values=values)

    def column(self, counts: np.ndarray) -> Tensor:
        """A count for each row, on the device: (batch, 1)."""
        return send(counts[:, None], self.values.device)

    def first(self, counts: np.ndarray) -> Tensor:
        """A mask of each row's first `counts` indices."""
        return send(length_mask(counts, self.values.shape[1]), self.values.device)

    def chunks(self, size: int) -> list["Ragged"]:
        return [self.span(start, (self.lengths - start).clip(0, size)) for start in range(0, self.lengths.max(), size)]

    def row(self, index: int) -> Tensor:
        return self.values[index, : self.lengths[index]]

    def to(self, device: torch.device) -> "Ragged":
        return self if device == self.values.device else Ragged(self.values.to(device), self.lengths)

    def masked(self, values: Tensor, filler: float, dim: int = 1) -> Tensor:
        """`values`, which have an entry for each index along `dim`, with `filler` on the padding."""
        if (self.lengths == self.values.shape[1]).all():
            return values
        shape = [size if axis in (0, dim) else 1 for axis, size in enumerate(values.shape)]
        return values.masked_fill(self.padding if values.ndim == 2 else self.padding.view(shape), filler)

    def span(self, starts: np.ndarray | int, lengths: np.ndarray) -> "Ragged":
        """Of each row, its `lengths` indices from its `starts` on."""
        width, firsts = int(lengths.max()), np.broadcast_to(starts, lengths.shape)
        if (firsts == firsts[0]).all():
            is_whole = width == self.values.shape[1] and (lengths == self.lengths).all()
            return self if is_whole else Ragged(self.values[:, firsts[0] : firsts[0] + width], lengths)
        indices = (firsts[:, None] + np.arange(width)) * length_mask(lengths, width)
        return Ragged(self.values.gather(1, send(indices, self.values.device)), lengths)

    def select(self, table: Tensor) -> "Ragged":
        """The entries of `table` (batch, length) at these indices."""
        return self.with_values(table.gather(1, self.values))

    def followed_by(self, other: "Ragged") -> "Ragged":
        own = self.values.shape[1]
        indices = [np.r_[:first, own : own + second] for first, second in zip(self.lengths, other.lengths, strict=True)]
        return Ragged.from_host(indices, self.values.device).select(torch.cat([self.values, other.values], dim=1))

    def ranking(self, scores: Tensor) -> "Ragged":
        """From a score for each index, their indices in the row from the best to the worst. Ties go to the earlier."""
        return self.with_values(self.masked(scores, -torch.inf).argsort(dim=1, descending=True, stable=True))


class Count(NamedTuple):
    """Stands for an array of one count. torch.compile would take a real one for data, and not for a size."""

    value: int

    def max(self) -> int:
        return self.value

    def any(self) -> bool:
        return self.value > 0


def one_count(value: int) -> np.ndarray:
    return cast(np.ndarray, Count(value))


class SingleRow(Ragged):
    """One row that torch.compile can trace: its length is its tensor's, and only the indices in `real` count."""

    real: Tensor | None

    def __init__(self, values: Tensor, real: Tensor | None = None) -> None:
        for name, value in (("values", values), ("lengths", Count(values.shape[1])), ("real", real)):
            object.__setattr__(self, name, value)

    @property
    def padding(self) -> Tensor:
        return torch.zeros_like(self.values, dtype=torch.bool) if self.real is None else ~self.real

    @property
    def divisor(self) -> Tensor:
        if self.real is None:
            return self.values.new_full((1, 1), max(1, self.values.shape[1]))
        return self.real.sum(1, keepdim=True).clamp(min=1)

    @property
    def empty(self) -> Ragged:
        return SingleRow(self.values[:, :0])

    def with_values(self, values: Tensor) -> Ragged:
        return SingleRow(values, self.real)

    def column(self, counts: np.ndarray) -> Tensor:
        return self.values.new_full((1, 1), counts.max())

    def first(self, counts: np.ndarray) -> Tensor:
        return torch.arange(self.values.shape[1], device=self.values.device)[None] < counts.max()

    def chunks(self, size: int) -> list[Ragged]:
        if torch.compiler.is_compiling():  # a loop would need a graph for each number of turns
            return [self]
        return [self.span(start, one_count(size)) for start in range(0, self.values.shape[1], size)]

    def masked(self, values: Tensor, filler: float, dim: int = 1) -> Tensor:
        if self.real is None:
            return values
        return values.where(self.real.view([-1 if axis == dim else 1 for axis in range(values.ndim)]), filler)

    def span(self, starts: np.ndarray | int, lengths: np.ndarray) -> Ragged:
        start = cast(int, starts.value if isinstance(starts, Count) else starts)
        part = slice(start, start + lengths.max())
        return SingleRow(self.values[:, part], None if self.real is None else self.real[:, part])

    def followed_by(self, other: Ragged) -> Ragged:
        return SingleRow(torch.cat([self.values, other.values], dim=1))


def split_rows(values: Tensor, *lengths: np.ndarray) -> list[tuple[Tensor, ...]]:
    """Cut each row of (batch, width) into pieces of the given lengths. For each of `lengths`, the rows' pieces."""
    sizes = np.stack([*lengths, values.shape[1] - sum(lengths)], axis=1)
    pieces = values.flatten().split(sizes.flatten().tolist())
    return [pieces[start :: sizes.shape[1]] for start in range(len(lengths))]


Function = TypeVar("Function")


def eager_only(reason: str) -> Callable[[Function], Function]:
    """Where torch takes one, its error under `fullgraph=True` gives the `reason`."""
    takes_reason = "reason" in signature(torch.compiler.disable).parameters
    return torch.compiler.disable(reason=reason) if takes_reason else torch.compiler.disable()


def own_precision(device: torch.device) -> AbstractContextManager[object]:
    """Keep autocast from lowering the float32 arithmetic of choosing."""
    return torch.autocast(device.type, enabled=False) if torch.amp.is_autocast_available(device.type) else nullcontext()


def input_device(model: PreTrainedModel) -> torch.device | None:
    """None for an offloaded model, whose hooks move its inputs."""
    return None if model.device.type == "meta" else model.device


def beside_position_embeddings(grids: Tensor, tower: nn.Module) -> Tensor:
    """Qwen3-VL weighs its position embeddings on the device of `grid_thw`, which a device map leaves where it is."""
    weight = getattr(getattr(tower, "pos_embed", None), "weight", None)
    return grids if weight is None or weight.is_meta else grids.to(weight.device)
