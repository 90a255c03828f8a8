"""The prefill of a single row: planned on the host, run by `run_row`, and put in a cache as any other pass is."""

from dataclasses import replace
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from transformers import Cache, PreTrainedConfig

from ..batching import rounded_up, send
from ..graphs import LEAST_PADDING, UNCOMPILED
from ..pruning.budget import BEFORE_LAYERS
from ..pruning.report import StageReport
from ..pruning.rows import TEXT, plan_row
from ..pruning.settings import ResolvedPruning
from ..pruning.single_row import COLUMN, COUNTED, record_of, rows_of, searches_raters
from .batch_layout import Layout
from .pruned_cache import CacheMetadata, LeanCacheLayer, adopt
from .pruned_pass import DecoderInputs, MediaTokens, PrunedPass, position_deltas
from .row_layers import RowShape, RowTensors, run_row
from .slot_cache import with_slots
from .static_cache import slots_for

LONGEST_QUESTION = 1024  # tokens. A graph scores with all of them at once, which beyond that takes too much memory


class RowPass:
    """Lives for one `forward`. The positions and all masks of its arguments are on the host."""

    def __init__(
        self, config: PreTrainedConfig, width: int, inputs: DecoderInputs, media: MediaTokens, pruning: ResolvedPruning
    ) -> None:
        self.depth, self.width, self.media, self.pruning = config.num_hidden_layers, width, media, pruning
        given = PrunedPass(config, torch.empty(1, width, 0, device="cpu"), inputs._replace(attention_mask=None), media)
        positions, deltas = given.layout.metadata.positions.numpy(), given.layout.metadata.position_delta.numpy()
        axes = [] if given.axes is None else [given.axes[:, 0].numpy()]
        self.by_column, everywhere = np.vstack([positions + deltas, *axes]), np.ones((1, width), int)
        skipped, visual = (0 * everywhere if one is None else one.numpy() for one in (media.skipped, media.visual))
        prompt = everywhere if media.prompt is None else media.prompt.numpy()
        if axes:  # `plan_row` would close the gaps
            positions = positions + skipped.cumsum(1)
        masks = np.vstack([everywhere, skipped, prompt, positions, visual, 0 * everywhere])
        self.row = plan_row(pruning, self.depth, masks, 0)
        self.plan, self.visual = self.row.plans[0], int((self.row.group_ids != TEXT).sum())
        length = len(self.row.columns)
        self.lengths = [length, *(length - self.visual + step.remaining for step in self.plan)]  # after each stage
        self.stages = [sum(step.layer < layer for step in self.plan) for layer in range(self.depth)]  # before each
        is_short = len(self.row.question) <= LONGEST_QUESTION or not (self.plan and searches_raters(pruning.settings))
        self.graphs = pruning.graphs if pruning.graphs and is_short else UNCOMPILED

    def run(
        self, decoder: Any, embeddings: Tensor, cache: Cache | None, room: int | None
    ) -> tuple[Tensor, Layout, tuple[StageReport, ...]]:
        """The last states with their layout, and the reports. With `room`, the cache's tensors suit a static one."""
        record = send(record_of(self.row, self.by_column, self.graphs.padded(self.lengths[0])), embeddings.device)

        def live(values: Tensor | None) -> Any:
            if values is None or record.shape[1] == self.lengths[0] == self.width:
                return values
            return values.index_select(1, record[COLUMN].to(values.device))

        is_early = bool(self.stages[0])
        stats, inputs = (self.media.attention_stats, self.pruning.projector_inputs) if is_early else (None, None)
        question = send(self._question()[None], record.device) if self.plan else None
        tensors = RowTensors(live(embeddings), record, live(self.media.deepstack_features), question, live(stats))
        shape = RowShape(self._slots(room))
        if self.plan:
            shape = RowShape(shape.slots, self.pruning.settings, self.plan, self.visual, self.pruning.has_reports)
        outputs = run_row(decoder, self.graphs, shape, tensors, inputs and inputs.at(record[COLUMN, None]))
        records = [record, *outputs.records]
        if cache is not None:
            self._fill(cache, records, outputs.keys_and_values, is_static=room is not None)
        reports = (StageReport(step.layer, *own) for step, own in zip(self.plan, outputs.reports, strict=True) if own)
        rows = rows_of(records[-1], self.lengths[-1])
        return outputs.states[:, : rows.width], Layout.of_rows(rows, rows.width, self.width, False), tuple(reports)

    def _question(self) -> np.ndarray:
        question = self.row.question + self.lengths[0]
        if not searches_raters(self.pruning.settings):
            return question[-1:]
        count = len(question) if self.graphs.config is None else rounded_up(len(question), LEAST_PADDING)
        return np.append(question, np.full(count - len(question), -1))

    def _slots(self, room: int | None) -> tuple[int | None, ...]:
        if room is None:
            return (None,) * self.depth
        return tuple(slots_for(self.lengths[stage], room) for stage in self.stages)

    def _fill(self, cache: Cache, records: list[Tensor], held: list[tuple[Tensor, Tensor]], is_static: bool) -> None:
        """Layer 0 is as wide as the input, which tells `generate` how many tokens were read."""
        adopt(cache, self.depth, None)
        for index, (cached, stage, (keys, values)) in enumerate(zip(cache.layers, self.stages, held, strict=True)):
            own, width = cast(LeanCacheLayer, cached), self.lengths[stage] if index else self.width
            own.starts_stage = index == 0 or stage != self.stages[index - 1] or (index == 1 and width != self.width)
            if own.starts_stage:
                metadata = self._metadata(records[stage], stage, width, is_first=index == 0)
            if not is_static:
                keys, values = with_slots(keys, width), with_slots(values, width)
            own.hold(keys, values, metadata=metadata)

    def _metadata(self, record: Tensor, stage: int, width: int, is_first: bool) -> CacheMetadata:
        rows, renumbers = rows_of(record, self.lengths[stage]), self.pruning.settings.renumber_positions
        is_renumbered = renumbers and stage > 0 and self.plan[stage - 1].layer != BEFORE_LAYERS
        metadata = Layout.of_rows(rows, width, self.width, is_renumbered).metadata
        following = self.row.positions[0] + rows.width if renumbers and stage else self.row.positions[-1] + 1
        deltas = metadata.position_delta
        if is_first:
            deltas = position_deltas(rows, record[COUNTED, None, : rows.width], renumbers, width)
        return replace(metadata, position_delta=deltas, ends=(rows.width, int(following)))
