"""Each method against what its authors' code gave on the same weights, with transformers 4.37.2.

published_values.json holds the patches that the first stage kept (of the overview, where there are tiles), and the
first six logits of each greedy step. They come from these commits:

    FastV        pkunlp-icler/FastV d165972
    PyramidDrop  Cooperx521/PyramidDrop 6444f30
    DART         ZichenWen1/EPIC b2ed9cd, a later project of its first author
    DivPrune     vbdi/divprune 799e2d9
    VisionZip    dvlab-research/VisionZip 3151f6d
    SparseVLM    Gumpest/SparseVLMs 26a5f48
"""

import json
from pathlib import Path

import pytest
import torch

from tests.models.pruning.published_cases import BEFORE, inputs, model
from tests.toys import assert_close

VALUES = json.loads(Path(__file__).with_name("published_values.json").read_text())


def run(name, pruning, family="llava"):
    """The patches that the first stage kept, and the logits."""
    options = {"output_logits": True, "output_pruning": True, "return_dict_in_generate": True, "do_sample": False}
    outputs = model(family).generate(
        **inputs(family), pruning=pruning, max_new_tokens=len(VALUES[name]["logits"]), **options
    )
    kept = [column - BEFORE for stage in outputs.pruning[0].stages[:1] for column in stage.kept.tolist()]
    return kept, torch.cat(outputs.logits)[:, :6]


@pytest.mark.parametrize(
    ("name", "pruning"),
    [
        ("none", {"method": "none"}),
        ("fastv", {"method": "fastv"}),
        ("divprune", {"method": "divprune"}),
        ("sparsevlm 192", {"renumber_positions": True}),
        ("sparsevlm 96", {"retained_tokens": 96, "renumber_positions": True}),
        ("pyramiddrop", {"method": "pyramiddrop"}),
        # They take the pivots in the order of a Python set, which is ours in this case.
        ("dart", {"method": "dart", "pivots": 1, "pruning_loc": [2], "keep": (3 + 29 * 145 / 576) / 32}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_same_tokens_and_logits(name, pruning):
    kept, logits = run(name, pruning)
    assert kept == VALUES[name]["kept"]
    assert_close(logits, torch.tensor(VALUES[name]["logits"]))


@pytest.mark.parametrize(
    ("name", "family", "keep"), [("visionzip", "llava", 64 / 576), ("visionzip, tiles", "llava_next", 160 / 2928)]
)
def test_visionzip(name, family, keep):
    kept, logits = run(name, {"method": "visionzip", "keep": keep}, family)
    ours, theirs = {patch for patch in kept if patch < 576}, {*VALUES[name]["kept"]}
    assert theirs < ours and len(ours - theirs) == 1  # the class token's place
    assert_close(logits, torch.tensor(VALUES[name]["logits"]))
