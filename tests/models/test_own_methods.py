"""A method that is written for one row at a time runs on a batch, beside those that choose for all rows at once."""

from dataclasses import dataclass

import pytest
import torch

import leanvlm
from leanvlm.models.pruning.budget import Step
from leanvlm.models.pruning.methods import METHODS
from leanvlm.models.pruning.schedule import BetweenLayers, Scheduled
from leanvlm.models.pruning.scoring import Choice
from tests.toy_families import TOYS
from tests.toys import assert_close, generate, step_logits

TOY = TOYS["llava"]()


def reports(settings):
    outputs = generate(TOY.lean(), TOY.inputs(*TOY.mixed_rows()), 2, pruning=settings, output_pruning=True)
    return step_logits(outputs), [[vars(stage) for stage in row.stages] for row in outputs.pruning]


@pytest.mark.parametrize("name", sorted(METHODS.keys() - {"none", "auto", "downscale", "pixelprune"}))
def test_row_by_row_gives_what_the_whole_batch_gives(name):
    calls = []

    class RowByRow(METHODS[name]):
        def find_raters(self, visual, text):
            return super().find_raters(visual, text)

        def choose(self, step, view):
            calls.append(len(view.outputs))
            return super().choose(step, view)

    by_means = {"as_published": False} if name == "visionzip" else {}
    assert_close(reports(RowByRow(keep=0.4)), reports(METHODS[name](keep=0.4, **by_means)))
    assert calls[:3] == [len(row) for row in TOY.mixed_rows() if row.tiles]


@pytest.mark.parametrize("base", [Scheduled, BetweenLayers, leanvlm.FastV])
def test_scores_of_ones_own_decide(base):
    @dataclass(frozen=True, kw_only=True)
    class Last(base):
        method, ratio = "last", 0.25

        def scores(self, step, view):
            return view.visual

    rows = TOY.lean()(**TOY.inputs(*TOY.mixed_rows()), pruning=Last(), output_pruning=True).pruning
    for row in (row for row in rows if len(row.visual)):
        assert row.stages[0].kept.tolist() == row.visual[-len(row.visual) // 4 :].tolist()


def test_a_method_from_the_base_class_alone():
    @dataclass(frozen=True, kw_only=True)
    class FirstFive(leanvlm.PruningSettings):
        method = "first five"

        def plan(self, tokens, depth):
            return (Step(2, kept=2, merged=3, clusters=1),)

        def find_raters(self, visual, text):
            return torch.ones(len(text), dtype=torch.bool)

        def choose(self, step, view):
            kept, merged, dropped = torch.arange(len(view.visual)).tensor_split([2, 5])
            return Choice(kept, dropped, merged, torch.zeros_like(merged), merged[1:2])

    rows = TOY.lean()(**TOY.inputs(*TOY.mixed_rows()), pruning=FirstFive(), output_pruning=True).pruning
    for row in (row for row in rows if len(row.visual)):
        (stage,), columns = row.stages, row.visual.tolist()
        fields = stage.kept, stage.merged, stage.dropped, stage.merged_into
        assert [field.tolist() for field in fields] == [columns[:2], columns[2:5], columns[5:], [columns[3]] * 3]
