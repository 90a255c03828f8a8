"""PixelPrune, against its authors' choice of cells and the stock modules on those cells."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import DynamicCache, vision_utils

import leanvlm
from leanvlm.models.families import FAMILIES
from leanvlm.models.vision.predictive_coding import find_unpredicted
from tests import qwen_toys
from tests.toy_families import Qwen3Toy, noise, only_on
from tests.toys import IMAGE, SEPARATOR, Sample, assert_close, generate, step_logits, text

on_qwen = only_on(*(family.name for family in FAMILIES if family.config.uses_mrope))
SETTINGS = {"method": "pixelprune"}
PATTERN = torch.tensor([[*map(int, row)] for row in ("0000112", "0330112", "0330223", "0004444", "1234566")])
AUTHORS_KEEP = {  # what OPPO-Mente-Lab/PixelPrune keeps of PATTERN / 10, by threshold
    0.0: [0, 4, 6, 8, 10, 18, 20, 22, 24, 28, 29, 30, 31, 32, 33],
    0.15: [0, 6, 8, 10, 18, 22, 24, 29, 31, 33],
}


def page(pattern=PATTERN, seed=0):
    """Each digit stands for a cell of noise."""
    cells = noise(10, 4, 24, seed=seed)[pattern]
    ids = torch.tensor([*[IMAGE] * pattern.numel(), SEPARATOR])
    return Sample(ids, (cells.reshape(1, 2 * len(pattern), -1, 24),))


@pytest.mark.parametrize("threshold", AUTHORS_KEEP)
def test_the_cells_are_the_authors(threshold):
    assert (
        find_unpredicted(PATTERN[..., None] / 10, threshold).flatten().nonzero()[:, 0].tolist()
        == AUTHORS_KEEP[threshold]
    )


@given(st.integers(1, 6), st.integers(1, 6), st.integers(0, 99))
def test_a_tiny_threshold_changes_nothing(rows, columns, seed):
    cells = (noise(rows, columns, 1, seed=seed) > 0).float()
    assert torch.equal(find_unpredicted(cells), find_unpredicted(cells, 1e-3))


def test_the_threshold_runs_from_black_to_white():
    toy, cells = Qwen3Toy(), (PATTERN / 10 * 2 - 1)[..., None].expand(-1, -1, 96)
    inputs = toy.inputs(Sample(page().ids, (cells.reshape(1, 10, 14, 24),)) + text(3))
    (report,) = toy.lean(leanvlm.PixelPrune(threshold=0.15))(**inputs, output_pruning=True).pruning
    assert sorted({*range(35)} - {*report.skipped.tolist()}) == AUTHORS_KEEP[0.15]
    assert (report.keep, report.tower_keep) == pytest.approx((10 / 35, 10 / 35))


def stock_on_cells(stock, inputs, kept):
    """The stock vision encoder is told the kept patches' positions, and the stock language model the tokens'."""
    tower, grid, kept = stock.model.visual, inputs["image_grid_thw"], torch.tensor(kept)
    patches = (4 * kept[:, None] + torch.arange(4)).flatten()
    told = {"position_ids": vision_utils.get_vision_position_ids(grid, 2)[patches]}
    told["cu_seqlens"] = torch.tensor([0, len(patches)])
    if hasattr(tower, "pos_embed"):
        corners, weights = vision_utils.get_vision_interpolation_indices_and_weights(grid, 4, "bilinear", True, 2)
        told |= {"interp_indices": corners[patches], "interp_weights": weights[patches]}
    if hasattr(tower, "window_size"):
        windows = kept // 7 // 4 * 2 + kept % 7 // 4
        told["window_index"] = windows.argsort(stable=True)
        told["cu_window_seqlens"] = torch.tensor([0, *4 * windows.unique(return_counts=True)[1].cumsum(0)])
    seen = tower(inputs["pixel_values"][patches], grid, **told)
    ids = inputs["input_ids"]
    positions = stock.model.get_rope_index(ids, mm_token_type_ids=(ids == IMAGE).long(), image_grid_thw=grid)[0]
    stays = (ids[0] != IMAGE).index_fill(0, (ids[0] == IMAGE).nonzero()[kept, 0], True)
    visual = ids[:, stays] == IMAGE
    embeddings = stock.get_input_embeddings()(ids[:, stays]).masked_scatter(visual[..., None], seen.pooler_output)
    deepstack = seen.get("deepstack_features")
    options = {"visual_pos_masks": visual, "deepstack_visual_embeds": deepstack} if deepstack else {}
    states = stock.model.language_model(inputs_embeds=embeddings, position_ids=positions[..., stays], **options)
    return stock.lm_head(states.last_hidden_state)[0]


@on_qwen
def test_an_answer_equals_the_stock_modules_on_the_kept_cells(toy):
    inputs = toy.inputs(text(3) + page() + text(4, 1))
    answer = generate(toy.lean(SETTINGS), inputs, 4)
    expected = stock_on_cells(toy.stock(), inputs | {"input_ids": answer.sequences[:, :-1]}, AUTHORS_KEEP[0])
    assert_close(step_logits(answer)[0], expected[-4:])


@on_qwen
@pytest.mark.parametrize("method", ["pixelprune", "visionzip", "divprune"])
def test_rows_give_what_they_give_alone(toy, method, side):
    model = toy.lean({"method": method, "tower": {"pixelprune": True}})
    rows = [text(3) + page() + text(4), text(6), page(PATTERN.T[:4], 1) + toy.video(2) + page(0 * PATTERN) + text(2)]
    together = generate(model, toy.inputs(*rows, side=side), 3, output_pruning=True)
    for row, logits in zip(rows, step_logits(together), strict=True):
        assert_close(logits, step_logits(generate(model, toy.inputs(row), 3))[0])
    assert [len(report.skipped) for report in together.pruning[:2]] == [20, 0]


@on_qwen
def test_a_later_turn_goes_on_from_the_whole_images_positions(toy):
    model, cache, first, second = toy.lean(SETTINGS), DynamicCache(), page() + text(3), page(seed=1) + text(2)
    model(**toy.inputs(first), cache=cache)
    later = model(**toy.inputs(second) | {"attention_mask": None}, cache=cache).logits
    assert_close(later[0, -1], model(**toy.inputs(first + second)).logits[0, -1])


@on_qwen
def test_without_repeats_it_is_the_stock_model_and_visionzip_sees_the_same(toy):
    inputs = toy.inputs(toy.prompt(2) + toy.video(3) + text(2))
    assert_close(toy.lean(SETTINGS)(**inputs).logits, toy.stock()(**inputs).logits)
    with_tower, without = (toy.lean({"method": "visionzip", "tower": one}) for one in ({"pixelprune": True}, None))
    assert_close(with_tower(**inputs).logits, without(**inputs).logits)


def test_a_row_that_ends_in_a_predicted_cell_is_refused():
    with pytest.raises(ValueError, match="Put the question after the image"):
        Qwen3Toy().lean(SETTINGS)(**Qwen3Toy().inputs(Sample(page().ids[:-1], page().tiles)))


@pytest.mark.parametrize("backbone", qwen_toys.BACKBONES)
def test_a_page_for_retrieval_loses_its_margin_and_keeps_every_band(backbone):
    model, _ = qwen_toys.model_and_stock(backbone)
    busy, blank = qwen_toys.page(64, 96), qwen_toys.page(64, 96)
    blank.paste("white", (0, 16, 64, 96))
    output = model(**model.prepare_images([busy, blank]), pruning=SETTINGS)
    assert output.chunk_token_spans.diff()[..., 0].tolist() == [[32, 32, 32], [17, 1, 1]]
    assert_close(output.embeddings[0], model(**model.prepare_images(busy)).embeddings[0])
    assert_close(output.embeddings[1], model(**model.prepare_images(blank), pruning=SETTINGS).embeddings[0])


@only_on("llava", "idefics3", "megrezo")
def test_other_families_refuse_it(toy):
    with pytest.raises(ValueError, match="tower"):
        toy.lean(SETTINGS)
