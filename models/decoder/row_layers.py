"""A language model's layers on one prompt, as a function of tensors alone. On CUDA, all of it replays as one graph."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn.functional import pad
from torch.profiler import record_function

from ..batching import own_precision
from ..graphs import Graphs
from ..pruning.budget import BEFORE_LAYERS, Plan, Step
from ..pruning.rows import PROFILER_LABEL
from ..pruning.settings import PruningSettings
from ..pruning.single_row import AXES, POSITION, Shortened, find_raters, searches_raters, shorten_row
from ..pruning.stages import LayerStates
from ..vision.attention_stats import ProjectorInputs
from .lean_block import Turn, attend_causally, normalized
from .pruning_layer import Rotation, all_heads


class RowShape(NamedTuple):
    """What the host has planned."""

    slots: Sequence[int | None]  # of each layer's keys and values. None leaves them as wide as its input
    settings: PruningSettings | None = None
    plan: Plan = ()
    visual: int = 0  # tokens
    has_reports: bool = False


class RowTensors(NamedTuple):
    """All but the `record` and the `question` are (1, tokens, ...)."""

    states: Tensor
    record: Tensor
    deepstack_features: Tensor | None = None
    question: Tensor | None = None  # as `find_raters` takes it
    attention_stats: Tensor | None = None


class RowOutputs(NamedTuple):
    states: Tensor  # after the last norm
    keys_and_values: list[tuple[Tensor, Tensor]]
    records: list[Tensor]  # after each stage
    reports: list[tuple[Tensor, ...]]


def run_row(
    decoder: Any, graphs: Graphs, shape: RowShape, tensors: RowTensors, inputs: ProjectorInputs | None = None
) -> RowOutputs:
    def run(*given: Any) -> RowOutputs:
        own = None if inputs is None else ProjectorInputs(*given[len(tensors) :], inputs.project)  # type: ignore[call-arg]
        return RowRun(decoder, graphs, shape, RowTensors(*given[: len(tensors)]), own).run()

    return graphs.replay(("prompt", shape), run, *tensors, *(inputs[:4] if inputs else ()))


class RowRun:
    """Lives for one pass."""

    def __init__(
        self, decoder: Any, graphs: Graphs, shape: RowShape, tensors: RowTensors, inputs: ProjectorInputs | None
    ) -> None:
        self.decoder, self.call, self.shape, self.inputs = decoder, graphs.call, shape, inputs
        self.states, self.record, self.deepstack, self.question, self.attention_stats = tensors
        self.visual, self.stages, self.is_rater = shape.visual, list[Shortened](), None
        if shape.plan and shape.settings and searches_raters(shape.settings):
            with record_function(PROFILER_LABEL), own_precision(self.states.device):
                self.is_rater = self.call(find_raters, shape.settings, *tensors[:2], shape.visual, self.question)

    def run(self) -> RowOutputs:
        steps, held, size = {step.layer: step for step in self.shape.plan}, [], self.states.shape[2]
        if BEFORE_LAYERS in steps:
            self._shorten(steps[BEFORE_LAYERS], LayerStates(self.states, attention_stats=self.attention_stats))
        for index, (layer, slots) in enumerate(zip(self.decoder.layers, self.shape.slots, strict=False)):
            if index == 0 or index - 1 in steps:
                rotation, turn = self.call(_rotation, self.decoder.rotary_emb, self.states, self.record)
            self.states, queries, keys, *stored = self.call(_run_layer, layer, self.states, turn, slots)
            held.append((stored[0], stored[1]))
            if index in steps:
                self._shorten(steps[index], self._seen_by(index, queries, keys, rotation))
            if self.deepstack is not None:
                self.states = self.states + self.deepstack[..., :size].to(self.states)
                self.deepstack = self.deepstack[..., size:] if self.deepstack.shape[2] > size else None
        states = self.call(normalized, self.decoder.norm, self.states)
        return RowOutputs(states, held, [one.record for one in self.stages], [one.report for one in self.stages])

    def _seen_by(self, index: int, queries: Tensor, keys: Tensor, rotation: Rotation) -> LayerStates:
        layers, config, settings = self.decoder.layers, self.decoder.config, self.shape.settings
        if settings and settings.scores_with_next_layer and index + 1 < config.num_hidden_layers:
            queries, keys = self.call(_heads_of, layers[index + 1], self.states, rotation)
        attention = layers[index].self_attn
        queries = all_heads(queries, attention.q_proj, config.num_attention_heads)
        keys = all_heads(keys, attention.k_proj, config.num_key_value_heads)
        return LayerStates(self.states, queries, keys, attention.scaling, None, rotation)

    def _shorten(self, step: Step, seen: LayerStates) -> None:
        assert self.question is not None
        raters, inputs = (self.question, self.is_rater), self.inputs if step.layer == BEFORE_LAYERS else None
        given = self.visual, self.record, seen, raters, inputs, self.deepstack, self.shape.has_reports
        with record_function(PROFILER_LABEL), own_precision(self.states.device):
            self.stages.append(self.call(shorten_row, self.shape.settings, step, *given))
        self.states, self.record, self.deepstack, _ = self.stages[-1]
        self.question, self.visual = self.question - (self.visual - step.remaining), step.remaining


def _rotation(rotary: Any, states: Tensor, record: Tensor) -> tuple[Rotation, Turn]:
    rotation = rotary(states, record[AXES:, None] if len(record) > AXES else record[POSITION, None])
    return rotation, Turn.of(*rotation)


def _run_layer(layer: Any, states: Tensor, turn: Turn, slots: int | None) -> tuple[Tensor, ...]:
    """Its output, its queries and keys, and the keys and values for a cache."""
    seen: list[Tensor] = []
    states = layer(states, turn=turn, attend=partial(_attend, layer.self_attn, seen))
    queries, keys, values = seen
    if slots is None:
        return states, queries, keys, keys, values
    return states, queries, keys, *(pad(one, (0, 0, 0, slots - one.shape[2])).contiguous() for one in (keys, values))


def _attend(attention: Any, seen: list[Tensor], *heads: Tensor) -> Tensor:
    seen.extend(heads)
    return attend_causally(attention, heads, None, False)


def _heads_of(layer: Any, states: Tensor, rotation: Rotation) -> tuple[Tensor, Tensor]:
    return layer.queries_and_keys(states, rotation, None)
