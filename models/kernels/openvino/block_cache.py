"""The KV cache in the layout of OpenVINO's attention: each row has a list of blocks, and there is no padding."""

import mmap
from collections.abc import Sequence
from itertools import accumulate, chain
from math import prod
from operator import attrgetter

import numpy as np
from torch.nn.functional import pad

from ...decoder.slot_cache import SlotCache

BLOCK = 32  # tokens
SPARE_BLOCKS = 8  # when the pool of a single row grows


class BlockCache:
    """It is used as a `SlotCache` is. A pass only writes; `advance` makes its tokens count.

    Args:
        pools: The keys and the values of each layer, as the bits of (blocks, heads, BLOCK, head size).
    """

    def __init__(self, pools: list[np.ndarray]) -> None:
        self.pools, self.tables = pools, [list[int]()]
        self.lengths, self.positions = np.zeros(1, int), np.zeros(1, int)

    @property
    def nbytes(self) -> int:
        """Of the first row's tokens."""
        return int(self.lengths[0]) * sum(pool[0, :, 0].nbytes for pool in self.pools)

    def shared(self) -> "BlockCache":
        """A second cache with the same tokens, in blocks of its own."""
        twin = BlockCache([pool[:0] for pool in self.pools])
        twin.keep_rows([])
        twin.join(self)
        return twin

    def advance(self, counts: Sequence[int]) -> None:
        self.lengths, self.positions = self.lengths + counts, self.positions + counts

    def join(self, other: "BlockCache") -> None:
        """Its rows come after these."""
        for own, theirs in zip(self._add_rows(other.lengths, other.positions), other.tables, strict=True):
            for pool, source in zip(self.pools, other.pools, strict=True):
                pool[own] = source[theirs[: len(own)]]

    def join_slots(self, other: SlotCache) -> None:
        """As `join`, for pools in float32. All layers of `other` have the same tokens."""
        lengths = other.lengths[0]
        tables = self._add_rows(lengths, other.positions[0])
        parts = [part for layer in other.layers for part in attrgetter("keys", "values")(layer)]
        for row, (table, length) in enumerate(zip(tables, lengths, strict=True)):
            for pool, part in zip(self.pools, parts, strict=True):
                padded = pad(part[row, :, :length].float(), (0, 0, 0, -length % BLOCK))
                pool[table] = padded.unflatten(1, (-1, BLOCK)).transpose(0, 1).numpy()

    def _add_rows(self, lengths: np.ndarray, positions: np.ndarray) -> list[list[int]]:
        """Their blocks."""
        self.tables += [[] for _ in lengths]
        self.lengths, self.positions = np.append(self.lengths, lengths), np.append(self.positions, positions)
        self._reserve(self.lengths)
        return self.tables[-len(lengths) :]

    def keep_rows(self, rows: Sequence[int]) -> None:
        """The blocks of the others become free."""
        self.tables = [self.tables[row] for row in rows]
        self.lengths, self.positions = self.lengths[[*rows]], self.positions[[*rows]]

    def layout(self, counts: Sequence[int]) -> dict[str, np.ndarray]:
        """The graph's inputs that place so many new tokens of each row."""
        ends = self.lengths + counts
        self._reserve(ends)
        tables = [table[: -(-end // BLOCK)] for table, end in zip(self.tables, ends, strict=True)]
        values = {
            "past_lens": self.lengths,
            "subsequence_begins": [0, *accumulate(counts)],
            "block_indices": [*chain(*tables)],
            "block_indices_begins": [0, *accumulate(map(len, tables))],
            "max_context_len": ends.max(),
        }
        return {name: np.array(own, np.int32) for name, own in values.items()}

    def _reserve(self, lengths: np.ndarray) -> None:
        lacking = [max(0, -(-length // BLOCK) - len(table)) for table, length in zip(self.tables, lengths, strict=True)]
        if not any(lacking):
            return
        used = {*chain(*self.tables)}
        if len(used) + sum(lacking) > len(self.pools[0]):
            self._grow(len(used) + sum(lacking))
        free = (block for block in range(len(self.pools[0])) if block not in used)
        for table, count in zip(self.tables, lacking, strict=True):
            table += [next(free) for _ in range(count)]

    def _grow(self, blocks: int) -> None:
        """Pool by pool, so that only one is held twice."""
        zeros, blocks = (_mapped_zeros, 2 * blocks) if len(self.tables) > 1 else (np.zeros, blocks + SPARE_BLOCKS)
        for index, pool in enumerate(self.pools):
            self.pools[index] = zeros((blocks, *pool.shape[1:]), pool.dtype)
            self.pools[index][: len(pool)] = pool


def _mapped_zeros(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Only blocks that have been used take memory. On the heap, each outgrown pool would stay behind as a hole."""
    return np.frombuffer(mmap.mmap(-1, prod(shape) * dtype.itemsize, access=mmap.ACCESS_COPY), dtype).reshape(shape)
