"""The base of all pruning methods. A method is a frozen dataclass, and its fields are its settings."""

from collections.abc import Collection
from dataclasses import asdict, dataclass, replace
from numbers import Real
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from ...utils.checks import InputError
from ..batching import Ragged
from ..graphs import Graphs
from ..vision.attention_stats import ProjectorInputs
from ..vision.tower_settings import EncoderSettings, FamilyTraits, TowerSettings, read_tower
from .budget import BEFORE_LAYERS, Plan, Step
from .scoring import BatchChoice, BatchStep, BatchView, Choice, RowView

MANY_TOKENS = 1000  # enough for any budget to drop some
Fields = dict[str, Any]  # settings as JSON holds them


@dataclass(frozen=True, kw_only=True)
class PruningSettings:
    """Settings that every method has.

    A method gives `plan`, and either `find_batch_raters` and `choose_batch`, or `find_raters` and `choose`. The last
    two are simpler to write, and are called row by row.

    Args:
        keep: The share of visual-token work left in the language model: the mean over the layers' inputs.
        renumber_positions: Close the gaps in the positions after each stage. By default this is done for the
            methods whose authors do it, on the models that allow it.
        tower: Savings in the vision encoder, as `TowerSettings` or a dict of its fields.
        audio_keep: Also prune audio tokens, by the same method and to this share of their own.
        skip_blank: On the retrieval model, first leave out the tokens that show only the page's background.
    """

    method: ClassVar[str]
    needs_attention_stats: ClassVar[bool] = False  # whether `choose` reads the vision encoder's attention and keys
    needs_question: ClassVar[bool] = True  # whether the choice depends on the raters
    tower_is_optional: ClassVar[bool] = False  # whether input that allows no tower savings runs without them
    published_flags: ClassVar[tuple[str, ...]] = ()  # on by default where a model allows
    keep: float | None = None
    renumber_positions: bool = False
    tower: TowerSettings | None = None
    audio_keep: float | None = None
    skip_blank: bool = False

    def __post_init__(self) -> None:
        self._require_flags("renumber_positions", "skip_blank")
        object.__setattr__(self, "tower", read_tower(self.tower))
        for name in ("keep", "audio_keep"):
            if (share := getattr(self, name)) is not None:
                if isinstance(share, bool) or not isinstance(share, Real) or not 0 < float(share) <= 1:
                    raise InputError(f"{name} must be a share above 0 and at most 1, such as 0.33; got {share!r}.")
                object.__setattr__(self, name, float(share))

    def _require_flags(self, *names: str) -> None:
        for name in names:
            is_open = name in self.published_flags and getattr(self, name) is None
            if not (is_open or isinstance(getattr(self, name), bool)):
                raise InputError(f"{name} must be true or false; got {getattr(self, name)!r}.")

    def to_dict(self) -> Fields:
        """The fields, as JSON holds them. Defaults are written too, so stored settings outlive a change in them."""
        values = {name: _as_lists(value) for name, value in asdict(self).items()}
        return {"method": self.method, **values, "tower": self.tower and self.tower.to_dict()}

    def with_flags_filled(self, *, refused: Collection[str] = ()) -> Self:
        """The `published_flags` that were left out become true, but for those that the model cannot follow."""
        flags: Fields = {name: name not in refused for name in self.published_flags if getattr(self, name) is None}
        return replace(self, **flags) if flags else self

    @property
    def prunes(self) -> bool:
        """False for the neutral settings, with which a model is the stock one."""
        return self.drops_tokens or self.changes_tower or self.skip_blank or self.audio_keep not in (None, 1)

    @property
    def for_audio(self) -> "PruningSettings | None":
        """The settings whose `keep` is the audio tokens' budget. None if those are left alone."""
        if self.audio_keep in (None, 1):
            return None
        other_budgets: Fields = {"retained_tokens": None} if hasattr(self, "retained_tokens") else {}
        return replace(self, keep=self.audio_keep, audio_keep=None, **other_budgets)

    @property
    def drops_tokens(self) -> bool:
        """Whether the language model has stages for visual tokens."""
        return self.keep != 1

    @property
    def scores_with_next_layer(self) -> bool:
        """Whether a stage sees the queries and keys of the layer after it, and not those of the layer before."""
        return False

    @property
    def changes_tower(self) -> bool:
        return self.tower is not None

    def for_family(self, family: FamilyTraits) -> "PruningSettings":
        """These settings, checked against what the family's vision encoder can do."""
        family.require_support(self.tower or TowerSettings())
        if (
            family.tower_fields
            and not family.tiled
            and self.changes_tower
            and self.needed_tokens(MANY_TOKENS, 1) is not None
        ):
            raise InputError("Only a tower with SmolVLM's tiles can skip a method's tokens. Leave out skip_in_tower.")
        if self.changes_tower and not family.tower_fields:
            raise InputError(
                "These settings save work in the tower, and this model's tower sees each image whole. "
                "Use a method without tower savings, such as 'sparsevlm'."
            )
        return self

    def at_full_resolution(self) -> "PruningSettings":
        """These settings, with a vision encoder that computes every patch of the image as the processor gives it."""
        return replace(self, tower=TowerSettings(lossless=True)) if self.tower else self

    def needed_tokens(self, tokens: int, depth: int) -> Tensor | None:
        """A mask of the row's tokens that the vision encoder must compute, if a method knows them in advance."""
        return None

    def check(self, depth: int) -> None:
        """Raise `InputError` if a language model of `depth` layers cannot meet these settings."""

    def check_heads(self, count: int) -> None:
        """Raise `InputError` if a language model with `count` attention heads cannot meet these settings."""

    def plan(self, tokens: int, depth: int) -> Plan:
        """The stages of a row with this many visual tokens."""
        raise NotImplementedError

    def find_raters(self, visual: Tensor, text: Tensor) -> Tensor:
        """From the input embeddings, mark which prompt tokens after the last image judge the visual ones: (text,)."""
        indices = torch.arange(len(visual) + len(text), device=text.device).tensor_split([len(visual)])
        return self.find_batch_raters(torch.cat([visual, text])[None], *(Ragged.from_rows([one]) for one in indices))[0]

    def find_batch_raters(self, embeddings: Tensor, visual: Ragged, text: Ragged) -> Tensor:
        """`find_raters` for all rows, whose `visual` and `text` index the embeddings: (batch, text)."""
        raise NotImplementedError

    def choose(self, step: Step, view: RowView) -> Choice:
        """Choose one row's tokens, in the numbers that `step` gives, without reading a tensor's value on the host."""
        batch = BatchView.of_row(view)
        return self.choose_batch(BatchStep.of_rows([step], batch.visual.lengths), batch).row(0, step)

    def choose_batch(self, step: BatchStep, view: BatchView) -> BatchChoice:
        """`choose` for all rows."""
        raise NotImplementedError


def _as_lists(value: object) -> object:
    return [*map(_as_lists, value)] if isinstance(value, tuple) else value


@dataclass(frozen=True)
class ResolvedPruning:
    """Settings that were checked against a model, in the parts that its stages follow."""

    settings: PruningSettings
    encoder: EncoderSettings
    tokens: PruningSettings | None  # None if the language model keeps all visual tokens
    audio: PruningSettings | None
    projector_inputs: ProjectorInputs | None = None  # of one call's images, if the family and the method have them
    has_reports: bool = True  # whether the stages tell what became of each token
    graphs: Graphs | None = None  # given by a call that only generates, and so needs no encoder's output but features

    @classmethod
    def of(cls, settings: PruningSettings, depth: int) -> Self:
        """For a language model of `depth` layers."""
        settings.check(depth)
        if (audio := settings.for_audio) is not None:
            try:
                audio.check(depth)
            except InputError as error:
                raise InputError(f"audio_{error}") from error
        tower = (settings.tower or TowerSettings()) if settings.changes_tower else None
        selector = None if tower is None or settings.needed_tokens(MANY_TOKENS, depth) is None else settings
        is_optional = tower is not None and settings.tower_is_optional
        encoder = EncoderSettings(tower, is_optional, settings.needs_attention_stats, selector)
        return cls(settings, encoder, settings if settings.drops_tokens else None, audio)

    def encoder_for(self, kind: str) -> EncoderSettings:
        is_needed = self.encoder.attention_stats and self.audio is not None
        return EncoderSettings(attention_stats=is_needed) if kind == "audio" else self.encoder

    def tokens_for(self, kind: str) -> PruningSettings | None:
        return self.audio if kind == "audio" else self.tokens

    def chooses_between_layers(self, kind: str, depth: int) -> bool:
        settings = self.tokens_for(kind)
        return settings is not None and any(step.layer != BEFORE_LAYERS for step in settings.plan(MANY_TOKENS, depth))

    def to_dict(self) -> Fields:
        return self.settings.to_dict()


@dataclass(frozen=True, kw_only=True)
class NoPruning(PruningSettings):
    """Leave every token. Without `tower` savings, this is the stock model."""

    method: ClassVar[str] = "none"

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("keep", "audio_keep"):
            if (share := getattr(self, name)) not in (None, 1):
                raise InputError(f"Method 'none' keeps every token, so {name}={share} cannot hold. Leave one out.")

    @property
    def drops_tokens(self) -> bool:
        return False
