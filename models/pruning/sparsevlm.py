"""SparseVLM: the question decides which visual tokens stay, and the best of the rest are recycled."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil
from typing import ClassVar

import torch
from torch import Tensor

from ...utils.checks import InputError, is_integer
from ..batching import Ragged, take
from .budget import Plan, Step, checked_layers, fit_counts, mean_tokens, require_depth
from .merging import batch_density_peaks
from .scoring import BatchChoice, BatchStep, BatchView, last_tokens, rater_attention, with_heads, without_positions
from .settings import PruningSettings

# The paper's schedule, for LLaVA-1.5. Other models get it in proportion to their depth and token count.
PAPER_TOKENS, PAPER_DEPTH, PAPER_LAYERS = 576, 32, (2, 6, 15)
PRESETS = {192: (300, 200, 110), 128: (303, 110, 36), 96: (238, 48, 26), 64: (66, 30, 17)}
DEFAULT_PRESET = 192
TAPER = PRESETS[DEFAULT_PRESET][-1] / PRESETS[DEFAULT_PRESET][0]  # the last stage's count over the first one's
MOST_BEFORE_PRUNING = 0.75  # default layers move forward until at most this much of the budget is spent unavoidably


@dataclass(frozen=True, kw_only=True)
class SparseVLM(PruningSettings):
    """Prune in stages, by the attention of the text tokens that relate most to the image.

    Zhang et al., "SparseVLM: Visual Token Sparsification for Efficient Vision-Language Model Inference", ICML 2025,
    https://arxiv.org/abs/2410.04417.

    Args:
        retained_tokens: The budget as the paper states it, in tokens of every 576. 192, 128, 96 and 64 are its
            presets. Give this or `keep`; with neither, it is 192.
        pruning_loc: The zero-based layers after which tokens go. By default 2, 6 and 15 of 32.
        prune_flag: Drop tokens. Without it, those that do not stay are all merged.
        merge_flag: Recycle the best of the dropped tokens into a few summary tokens.
        debias: Score without the rotary positions, which favour the tokens nearest to the question.
        heads: For each layer in `pruning_loc`, the zero-based attention heads that score there. By default all do.
        last_token_rates: Make the prompt's last token the only rater.
        use_preset: If false, a preset's `retained_tokens` is counted as any other number is.
    """

    method: ClassVar[str] = "sparsevlm"
    retained_tokens: int | None = None
    pruning_loc: Sequence[int] | None = None
    prune_flag: bool = True
    merge_flag: bool = True
    debias: bool = False
    heads: Sequence[Sequence[int]] | None = None
    last_token_rates: bool = False
    use_preset: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_flags("prune_flag", "merge_flag", "debias", "last_token_rates", "use_preset")
        if not (self.prune_flag or self.merge_flag):
            raise InputError("prune_flag and merge_flag are both false. Set one, or use method 'none' not to prune.")
        self._settle_budget()
        if self.pruning_loc is not None:
            object.__setattr__(self, "pruning_loc", checked_layers(self.pruning_loc))
        if self.heads is not None:
            object.__setattr__(self, "heads", _checked_heads(self.heads, self.pruning_loc))

    def _settle_budget(self) -> None:
        if self.keep is None:
            object.__setattr__(self, "retained_tokens", _checked_tokens(self.retained_tokens))
        elif self.retained_tokens is not None:
            raise InputError(
                f"keep={self.keep} and retained_tokens={self.retained_tokens} both set the budget. Give one."
            )

    @property
    def drops_tokens(self) -> bool:
        return self._share < 1

    @property
    def _share(self) -> float:
        return self.keep or (self.retained_tokens or DEFAULT_PRESET) / PAPER_TOKENS

    def check(self, depth: int) -> None:
        layers = self.layers(depth)
        require_depth(layers, depth)
        least = self._least_share(layers, depth)
        if self.drops_tokens and not self._preset(layers) and self._share < least:
            name, lowest = (
                ("keep", ceil(least * 1000) / 1000) if self.keep else ("retained_tokens", ceil(least * PAPER_TOKENS))
            )
            raise InputError(
                f"{name}={getattr(self, name)} is out of reach when pruning starts after layer {layers[0]} of {depth}. "
                f"Raise it to at least {lowest}" + (", or start pruning_loc earlier." if layers[0] else ".")
            )

    def check_heads(self, count: int) -> None:
        if self.heads is not None and (last := max(map(max, self.heads))) >= count:
            raise InputError(f"heads has head {last}, but this model's heads are 0 to {count - 1}.")

    def layers(self, depth: int) -> Sequence[int]:
        """`pruning_loc`, or else the paper's layers for this depth, moved forward if the budget is tight."""
        if self.pruning_loc is not None:
            return self.pruning_loc
        layers = sorted({max(0, min(round(layer * depth / PAPER_DEPTH), depth - 2)) for layer in PAPER_LAYERS})
        while layers[0] > 0 and self._least_share(layers, depth) > MOST_BEFORE_PRUNING * self._share:
            layers = [layer - 1 for layer in layers]
        return layers

    def plan(self, tokens: int, depth: int) -> Plan:
        layers = self.layers(depth)
        if preset := self._preset(layers):
            counts = [max(1, round(count * tokens / PAPER_TOKENS)) for count in preset]
            return self._steps(layers, counts, tokens, always=True)
        shape = [TAPER ** (stage / max(1, len(layers) - 1)) for stage in range(len(layers))]
        counts = fit_counts(lambda own: self._cost(layers, own, tokens, depth), self._share * tokens, shape, tokens)
        return self._steps(layers, counts, tokens)

    def _preset(self, layers: Sequence[int]) -> tuple[int, ...] | None:
        return PRESETS.get(self.retained_tokens or 0) if self.use_preset and len(layers) == len(PAPER_LAYERS) else None

    def _steps(self, layers: Sequence[int], counts: Sequence[int], live: int, always: bool = False) -> Plan:
        """A stage whose count leaves nothing to remove is left out, or with `always` takes one token."""
        steps = []
        for layer, count in zip(layers, counts, strict=True):
            kept = min(count, live - 1) if always else count
            if 0 < kept < live:
                merged = (3 * (live - kept) // 10 + 1 if self.prune_flag else live - kept) if self.merge_flag else 0
                steps.append(Step(layer, kept, merged, merged // 10 + 1 if merged else 0))
                live = steps[-1].remaining
        return tuple(steps)

    def _cost(self, layers: Sequence[int], counts: Sequence[int], tokens: int, depth: int) -> float:
        """Tokens used, as the budget counts them: `keep` by the true mean, `retained_tokens` as the paper does."""
        plan = self._steps(layers, counts, tokens)
        if self.keep is None and len(layers) == 1:
            return plan[0].remaining if plan else tokens
        return mean_tokens(plan, tokens, depth, at_output=self.keep is None)

    def _least_share(self, layers: Sequence[int], depth: int) -> float:
        many = 100 * PAPER_TOKENS  # enough that whole-token rounding does not count
        return self._cost(layers, [1] * len(layers), many, depth) / many

    def find_batch_raters(self, embeddings: Tensor, visual: Ragged, text: Ragged) -> Tensor:
        if self.last_token_rates:
            return last_tokens(text, embeddings.device)
        logits = take(embeddings, visual.values).float().bmm(take(embeddings, text.values).float().mT)
        shares = text.masked(logits, -torch.inf, dim=2).softmax(2)  # (batch, visual, text)
        relevance = visual.masked(shares, 0).sum(1) / visual.divisor
        above = relevance > relevance.sum(1, keepdim=True) / text.divisor
        return above | ~above.any(1, keepdim=True)

    def choose_batch(self, step: BatchStep, view: BatchView) -> BatchChoice:
        scoring = view
        if self.heads is not None and self.pruning_loc is not None:
            scoring = with_heads(view, self.heads[self.pruning_loc.index(step.layer)])
        order = view.visual.ranking(rater_attention(without_positions(scoring) if self.debias else scoring))
        if not step.merged.any():
            return BatchChoice.without_merging(order)
        if not self.prune_flag:  # the best are merged, and the others stay
            order = order.span(step.merged, step.kept).followed_by(order.span(0, step.merged))
        merged = order.span(step.kept, step.merged)
        points = take(view.outputs, merged.select(view.visual.values).values)
        centres, clusters = batch_density_peaks(points, merged, step.clusters)
        return BatchChoice(order, clusters, centres.select(merged.values))


def _checked_tokens(tokens: int | None) -> int:
    if tokens is None:
        return DEFAULT_PRESET
    if not is_integer(tokens) or not 0 < tokens <= PAPER_TOKENS:
        raise InputError(
            f"retained_tokens counts tokens of every {PAPER_TOKENS}, so it is a whole number from 1 to {PAPER_TOKENS}; "
            f"got {tokens!r}. For a share, use keep."
        )
    return int(tokens)


def _checked_heads(heads: Sequence[Sequence[int]], layers: Sequence[int] | None) -> tuple[tuple[int, ...], ...]:
    def is_valid(own: Sequence[int]) -> bool:
        is_whole = isinstance(own, Sequence) and all(is_integer(head) and head >= 0 for head in own)
        return is_whole and 0 < len(own) == len({*own})

    if layers is None:
        raise InputError("heads belong to certain layers. Also give those, as pruning_loc.")
    if not isinstance(heads, Sequence) or len(heads) != len(layers) or not all(map(is_valid, heads)):
        raise InputError(
            f"heads must have a list of different heads for each layer in pruning_loc={[*layers]}, "
            f"such as {[[0, 2]] * len(layers)}; got {heads!r}."
        )
    return tuple(tuple(sorted(map(int, own))) for own in heads)
