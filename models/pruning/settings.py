"""The base of all pruning methods. A method is a frozen dataclass, and its fields are its settings."""

from dataclasses import asdict, dataclass
from numbers import Integral, Real
from typing import Any, ClassVar, NamedTuple

from torch import Tensor

from .budget import Plan, Step
from .scoring import RowView


class Choice(NamedTuple):
    """What a stage does with one row. All but `clusters` are indices into its visual tokens."""

    kept: Tensor  # (kept,)
    dropped: Tensor  # (dropped,)
    merged: Tensor  # (merged,)
    clusters: Tensor  # (merged,), indices into centres
    centres: Tensor  # (clusters,), in the order in which the new tokens stand


@dataclass(frozen=True, kw_only=True)
class PruningSettings:
    """Settings that every method has.

    Args:
        keep: The share of visual-token work left in the language model: the mean over the layers' inputs.
        renumber_positions: Close the gaps in the positions after each stage. By default tokens keep theirs.
    """

    method: ClassVar[str]
    keep: float | None = None
    renumber_positions: bool = False

    def __post_init__(self) -> None:
        self._require_flags("renumber_positions")
        if self.keep is not None:
            if isinstance(self.keep, bool) or not isinstance(self.keep, Real) or not 0 < self.keep <= 1:
                raise ValueError(f"keep must be a share above 0 and at most 1, such as 0.33; got {self.keep!r}.")
            object.__setattr__(self, "keep", float(self.keep))

    def _require_flags(self, *names: str) -> None:
        for name in names:
            if not isinstance(getattr(self, name), bool):
                raise ValueError(f"{name} must be true or false; got {getattr(self, name)!r}.")

    def to_dict(self) -> dict[str, Any]:
        """Every field, as JSON holds it. Defaults are written too, so that stored settings outlive a change in them."""
        values = {name: list(value) if isinstance(value, tuple) else value for name, value in asdict(self).items()}
        return {"method": self.method, **values}

    @property
    def prunes(self) -> bool:
        """False for the neutral settings, with which a model is the stock one."""
        return self.keep != 1

    def check(self, depth: int) -> None:
        """Raise `ValueError` if a language model of `depth` layers cannot meet these settings."""

    def plan(self, tokens: int, depth: int) -> Plan:
        """The stages of a row with this many visual tokens."""
        raise NotImplementedError

    def find_raters(self, visual: Tensor, text: Tensor) -> Tensor:
        """From the input embeddings, mark which prompt tokens after the last image judge the visual ones: (text,)."""
        raise NotImplementedError

    def choose(self, step: Step, view: RowView) -> Choice:
        """Choose one row's tokens, in the numbers that `step` gives, without reading a tensor's value on the host."""
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class NoPruning(PruningSettings):
    """Leave every token: the stock model."""

    method: ClassVar[str] = "none"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.keep not in (None, 1):
            raise ValueError(
                f"Method 'none' keeps every token, so keep={self.keep} cannot hold. Leave one of them out."
            )

    @property
    def prunes(self) -> bool:
        return False


def is_integer(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)
