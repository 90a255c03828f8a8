"""What `output_pruning=True` returns. A token is named by its column in the whole sequence, padding included."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True, eq=False)
class StageReport:
    """What became of the visual tokens that entered `layer`. Layer -1 is the choice before the first one.

    `merged[i]` went into the new token `merged_into[i]`, one of `centres`. Later stages name it by that column.
    """

    layer: int
    kept: Tensor
    dropped: Tensor
    merged: Tensor
    merged_into: Tensor
    centres: Tensor


@dataclass(frozen=True, eq=False)
class RowReport:
    """One row of a batch: its visual tokens, and the stages that they went through in a model of `depth` layers.

    With tower savings, `skipped` names the visual tokens whose tiles were left out, and `patch_work` (visual, patches
    per token) gives each patch's cost in the tower: 1 alone, 1/n merged with n - 1 others, 0 not computed.

    `audio` is the same kind of report on the row's audio tokens, if the batch has any.
    """

    visual: Tensor
    stages: tuple[StageReport, ...]
    depth: int
    skipped: Tensor | None = None
    patch_work: Tensor | None = None
    audio: "RowReport | None" = None

    @property
    def tower_keep(self) -> float:
        """The patches that the vision encoder ran on, as a share of those in the input."""
        return 1.0 if self.patch_work is None or not len(self.visual) else float(self.patch_work.mean())

    @property
    def tokens_per_layer(self) -> list[int]:
        """How many visual tokens entered each layer."""
        removed = {stage.layer: len(stage.dropped) + len(stage.merged) - len(stage.centres) for stage in self.stages}
        counts = [len(self.visual) - (0 if self.skipped is None else len(self.skipped)) - removed.get(-1, 0)]
        for layer in range(self.depth - 1):
            counts.append(counts[-1] - removed.get(layer, 0))
        return counts

    @property
    def keep(self) -> float:
        """The share of visual-token work that was done. 1 for a row without images."""
        return sum(self.tokens_per_layer) / (self.depth * len(self.visual)) if len(self.visual) else 1.0
