"""Which tokens several rows can have read once, without any change to their outputs."""

from collections import defaultdict
from collections.abc import Sequence

from ..models.pruning.budget import BEFORE_LAYERS
from .variant_rows import Row, common_length

LEAST_SAVING = 8  # tokens; fewer do not pay for another pass through the model


def shared_length(rows: Sequence[Row], through_images: bool = False) -> int:
    """Each row keeps a token to read on its own, and a row's images lie on one side of the cut."""
    length = min(common_length([row.ids for row in rows]), min(len(row.ids) for row in rows) - 1)
    same_images = through_images and len({row.pictures for row in rows}) == 1
    if same_images and all(row.span[1] <= min(length, row.prompt_length) for row in rows):
        return length
    return min([length, *(row.span[0] for row in rows if row.pictures)])


def is_worth_sharing(length: int, rows: int) -> bool:
    return length * (rows - 1) >= LEAST_SAVING


def plan_passes(rows: Sequence[Row], depth: int) -> list[list[int]]:
    """For each pass, how far it reads each row: what all share, what those with the same images share, and the rest.

    Every pass has at least one token of every row.
    """
    through_images = not any(_asks_the_question(row, depth) for row in rows)
    trunk, ends = shared_length(rows, through_images), [len(row.ids) for row in rows]
    alike = defaultdict(list)
    for row in rows:
        alike[row.pictures].append(row)
    branches = {pictures: shared_length(own, through_images) for pictures, own in alike.items()}
    saves = any(is_worth_sharing(branches[pictures] - trunk, len(own)) for pictures, own in alike.items())
    passes = [ends]
    if saves and min(branches.values()) > 0:
        passes.insert(0, [branches[row.pictures] for row in rows])
        trunk = shared_length([row.cut_at(branches[row.pictures]) for row in rows])
    return [[trunk] * len(rows), *passes] if is_worth_sharing(trunk, len(rows)) else passes


def _asks_the_question(row: Row, depth: int) -> bool:
    """Whether what follows a row's images guides their pruning. Choices before the first layer see only the images."""
    if row.settings is None or not row.settings.drops_tokens:
        return False
    return {step.layer for step in row.settings.plan(row.span[1] - row.span[0], depth)} != {BEFORE_LAYERS}
