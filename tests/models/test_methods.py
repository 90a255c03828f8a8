"""Every method against a plain version of its paper's rule, and the promises that a method could break."""

import copy
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import cosine_similarity, pad

import leanvlm
from leanvlm.models.pruning.budget import mean_tokens
from leanvlm.models.pruning.methods import METHODS, read_settings
from leanvlm.models.pruning.scoring import RowView
from tests.plain_sparsevlm import features_of
from tests.toys import IMAGE, Idefics3Toy, LlavaToy, Sample, assert_close, generate, pop_pixels, step_logits, text

TESTED_ELSEWHERE = ("none", "auto", "sparsevlm", "downscale", "pixelprune")
NAMES = [name for name in METHODS if name not in TESTED_ELSEWHERE]
BEFORE_LAYERS = ["visionzip", "divprune", "random"]


@pytest.fixture(params=NAMES)
def method(request):
    return {"method": request.param, "keep": 0.45}


def first_stage(model, inputs):
    return model(**inputs, output_pruning=True).pruning[0].stages[0]


def visual_columns(inputs):
    return (inputs["input_ids"][0] == IMAGE).nonzero()[:, 0]


def best(columns, scores, count):
    return sorted(columns[scores.topk(count).indices].tolist())


def test_rows_give_what_they_give_alone(toy, side, method):
    model, rows = toy.lean(method), toy.mixed_rows()
    together = generate(model, toy.inputs(*rows, side=side), 3, output_pruning=True)
    assert_close(step_logits(together), torch.cat([step_logits(generate(model, toy.inputs(row), 3)) for row in rows]))
    assert [row.keep for row in together.pruning] == pytest.approx([0.45, 1, 0.45, 0.45], abs=0.03)


def test_beams_without_a_cache_give_the_same(toy, method, renumber):
    model, inputs = toy.lean({**method, "renumber_positions": renumber}), toy.inputs(*toy.mixed_rows())
    cached, uncached = (generate(model, inputs, 3, use_cache=use, num_beams=2) for use in (True, False))
    assert_close(step_logits(cached), step_logits(uncached))


def test_the_cache_shrinks_and_crops_to_before_the_image(toy, method):
    model, sample = toy.lean(method), toy.prompt()
    outputs = model(**toy.inputs(sample), output_pruning=True)
    held = [layer.keys.shape[2] - (len(sample) - 36) for layer in outputs.cache.layers]
    assert held == [36, *outputs.pruning[0].tokens_per_layer[1:]]
    with pytest.raises(ValueError, match="cuts through images"):
        copy.deepcopy(outputs.cache).crop(-20)
    outputs.cache.crop(3 - len(sample))
    more = text(2, seed=5)
    assert_close(model(more.ids[None], cache=outputs.cache).logits, model(**toy.inputs(text(3) + more)).logits[:, 3:])


def test_keeping_everything_is_the_stock_model(toy, method):
    inputs = toy.inputs(toy.prompt())
    assert torch.equal(toy.lean({**method, "keep": 1})(**inputs).logits, toy.stock()(**inputs).logits)


def test_choosing_reads_no_value_on_the_host(method):
    """On the meta device, reading any value raises."""
    settings = read_settings(method)
    step = settings.plan(40, 8)[0]
    with torch.device("meta"):
        states, rotation = torch.empty(2, 50, 8), (torch.empty(50, 8),) * 2
        view = RowView(states, states, 1.0, None, states[0], torch.arange(40), torch.arange(47, 50), rotation)
        choice = settings.choose(step, view._replace(attention_stats=torch.empty(40, 9)))
    assert (len(choice.kept), len(choice.merged), len(choice.centres)) == step[1:]
    assert len(choice.dropped) == 40 - step.kept - step.merged


@settings(max_examples=60)
@given(st.sampled_from(NAMES), st.integers(60, 3000), st.integers(8, 40), st.floats(0.15, 0.99))
def test_keep_is_the_true_mean(name, tokens, depth, keep):
    plan = read_settings({"method": name, "keep": keep}).plan(tokens, depth)
    assert keep * tokens - 2 <= mean_tokens(plan, tokens, depth) <= keep * tokens + 1e-6


@pytest.mark.parametrize(
    ("kind", "steps"),
    [
        (leanvlm.FastV(), [(1, 288, 0, 0)]),
        (leanvlm.PyramidDrop(), [(7, 288, 0, 0), (15, 144, 0, 0), (23, 72, 0, 0)]),
        (leanvlm.VisionZip(keep=64 / 576), [(-1, 54, 522, 10)]),
        (leanvlm.VisionZip(), [(-1, 162, 414, 30)]),
    ],
)
def test_the_papers_token_counts_for_llava(kind, steps):
    assert list(kind.plan(576, 32)) == steps


@pytest.mark.parametrize("name", BEFORE_LAYERS)
def test_a_choice_before_the_layers_equals_the_stock_model_on_what_is_left(toy, name, renumber):
    by_means = {"as_published": False} if name == "visionzip" else {}
    model = toy.lean({"method": name, "keep": 0.4, "renumber_positions": renumber, **by_means})
    stock, sample = toy.stock(), toy.prompt()
    outputs = generate(model, toy.inputs(sample), 3, output_pruning=True)
    stage, whole = outputs.pruning[0].stages[0], toy.inputs(Sample(outputs.sequences[0, :-1], sample.tiles))
    embeddings = stock(**whole, output_hidden_states=True).hidden_states[0][0]
    end = int(visual_columns(whole)[-1]) + 1
    head = [column for column in range(end) if column not in stage.dropped and column not in stage.merged]
    means = [embeddings[stage.merged[stage.merged_into == centre]].mean(0) for centre in stage.centres]
    left = torch.stack([*embeddings[head], *means, *embeddings[end:]])
    positions = torch.tensor([*head, *stage.centres, *range(end, len(embeddings))])
    given = {"position_ids": (torch.arange(len(left)) if renumber else positions)[None]}
    if toy.has_axes:
        given = {"position_ids": stock.model.get_rope_index(**whole)[0][..., positions]}
    if toy.family == "qwen3_vl":
        later = torch.stack([*features_of(stock, whole, "image")])[:, 1:]
        groups = [[column] for column in stage.kept] + [stage.merged[stage.merged_into == one] for one in stage.centres]
        added = torch.stack([later[torch.as_tensor(group) - visual_columns(whole)[0]].mean(0) for group in groups], 1)
        given |= {"visual_pos_masks": whole["input_ids"][:, positions] == IMAGE, "deepstack_visual_embeds": added}
    mask = torch.ones(1, 1, len(left), len(left), dtype=torch.bool).tril()
    expected = stock.get_decoder()(inputs_embeds=left[None], attention_mask=mask, **given).last_hidden_state
    assert_close(step_logits(outputs)[0], stock.lm_head(expected)[0, -3:])


def test_pyramiddrop_scores_with_the_next_layer_also_after_cached_text(toy):
    sample, model = text(5, seed=9) + toy.prompt(), toy.lean({"method": "pyramiddrop", "pruning_loc": [3]})
    inputs = toy.inputs(sample)
    columns = visual_columns(inputs)
    attention = toy.stock("eager")(**inputs, output_attentions=True).attentions[4][0, :, -1].mean(0)
    later = toy.inputs(toy.prompt()) | {"attention_mask": inputs["attention_mask"]}
    for call in inputs, later | {"cache": model(sample.ids[None, :5]).cache}:
        assert first_stage(model, call).kept.tolist() == best(columns, attention[columns], 18)


@pytest.mark.parametrize("pruning", [{"method": "fastv"}, {"method": "pyramiddrop", "as_published": False}], ids=str)
def test_the_last_tokens_attention_decides(toy, pruning):
    inputs = toy.inputs(toy.prompt())
    stage, columns = first_stage(toy.lean(pruning), inputs), visual_columns(inputs)
    attention = toy.stock("eager")(**inputs, output_attentions=True).attentions[stage.layer][0, :, -1].mean(0)
    assert (stage.layer, stage.kept.tolist()) == (1, best(columns, attention[columns], 18))


def test_debiased_scores_are_those_of_a_model_without_positions(toy):
    inputs, stock = toy.inputs(toy.prompt()), toy.stock("eager")
    columns, length = visual_columns(inputs), inputs["input_ids"].shape[1]
    nowhere = {"position_ids": torch.zeros(1, length, dtype=torch.long)}
    attention = stock(**inputs, **nowhere, output_attentions=True).attentions[0][0, :, -1].mean(0)
    kept = {
        debias: first_stage(toy.lean({"method": "fastv", "pruning_loc": [0], "debias": debias}), inputs).kept.tolist()
        for debias in (False, True)
    }
    assert kept[False] != kept[True] == best(columns, attention[columns], 18)
    plain, debiased = (first_stage(toy.lean({"debias": debias}), inputs).kept for debias in (False, True))
    assert not torch.equal(plain, debiased)


def test_dart_keeps_the_pivots_and_what_is_least_like_them(toy):
    inputs = toy.inputs(toy.prompt())
    stock, columns = toy.stock()(**inputs, output_hidden_states=True), visual_columns(inputs).tolist()
    states, sizes = stock.hidden_states[2][0], stock.cache.layers[1].keys[0].abs().sum((0, 2))
    question = range(columns[-1] + 1, len(states))
    own, asked = (sorted(part, key=lambda column: -sizes[column])[:2] for part in (columns, question))
    kept = list(own)
    for pivot, count in zip(own + asked, [3, 3, 2, 2], strict=True):
        rest = [column for column in columns if column not in kept]
        kept += sorted(rest, key=lambda column: cosine_similarity(states[pivot], states[column], 0))[:count]
    assert first_stage(toy.lean({"method": "dart", "pivots": 2}), inputs).kept.tolist() == sorted(kept)


def test_divprune_picks_the_farthest_token_each_time(toy):
    inputs = toy.inputs(toy.prompt())
    columns = visual_columns(inputs)
    tokens = toy.stock()(**inputs, output_hidden_states=True).hidden_states[0][0, columns]
    distance = (1 - cosine_similarity(tokens[:, None], tokens, -1)).tolist()
    picked = [max(range(36), key=lambda one: min(distance[one][other] for other in range(36) if other != one))]
    while len(picked) < 9:
        picked.append(max(range(36), key=lambda one: min(distance[one][other] for other in picked)))
    kept = first_stage(toy.lean({"method": "divprune", "keep": 0.25}), inputs).kept
    assert kept.tolist() == sorted(columns[picked].tolist())


def resampled_cues(backbone, encoding):
    """The tower's attention and keys, weighted by the attention of torch's own module in the resampler's place."""
    layer, resampler, seen = backbone.vision_tower.encoder.layers[-1], torch.nn.MultiheadAttention(32, 1), []
    resampler.load_state_dict(backbone.resampler.attn.state_dict())
    layer.self_attn.register_forward_hook(lambda _, __, outputs: seen.append(outputs[1].mean((1, 2))[0]))
    layer.self_attn.k_proj.register_forward_hook(lambda _, __, keys: seen.append(keys[0].view(-1, 2, 8).mean(1)))
    backbone.resampler.attn.register_forward_pre_hook(
        lambda _, args: seen.append(resampler(*(part[0] for part in args[:3]))[1])
    )
    for piece in range(4):
        backbone.get_image_features({key: value[piece : piece + 1] for key, value in encoding.items()})
    pieces = [seen[start : start + 3] for start in range(0, 12, 3)]
    return [torch.cat([piece[2] @ piece[index] for piece in pieces]) for index in (1, 0)]


def llava_cues(stock, seen):
    """CLIP's class token judges, and in SigLIP all patches do. A token that ends a line of the grid has zeros."""
    index, is_clip = stock.config.vision_feature_layer, stock.config.vision_feature_select_strategy == "default"
    layer = stock.model.vision_tower.encoder.layers[index]
    attention = seen.attentions[index][:, :, 0, 1:].mean(1) if is_clip else seen.attentions[index].mean((1, 2))
    keys = layer.self_attn.k_proj(layer.layer_norm1(seen.hidden_states[index - 1]))[:, is_clip:]
    overview, *grid = torch.cat([attention[..., None], keys.unflatten(2, (2, 8)).mean(2)], dim=2)
    attention_stats = torch.cat([overview, *(pad(tile.view(4, 4, 9), (0, 0, 0, 1)).view(20, 9) for tile in grid)])
    return attention_stats[:, 0], attention_stats[:, 1:]


def test_visionzip_follows_the_towers_attention_and_keys(toy):
    toy = replace(toy, tower_spread=0.5)
    inputs, stock = toy.inputs(toy.prompt()), toy.stock("eager")
    if toy.has_axes:
        pytest.skip("tests/models/test_families.py checks Qwen-VL's attention_stats")
    encode = stock.model.vision_tower if toy.family == "smallvlm" else stock.get_image_features
    if toy.family != "megrezo":
        seen = encode(**pop_pixels({**inputs}), output_attentions=True, output_hidden_states=True)
    if toy.family == "megrezo":
        attention, keys = resampled_cues(stock.model, inputs["image_encoding"])
    elif toy.family == "smallvlm":
        layer = stock.model.vision_tower.encoder.layers[-1]
        attention = seen.attentions[-1][0, :, :36, :36].mean((0, 1))
        keys = layer.self_attn.k_proj(layer.layer_norm1(seen.hidden_states[-2]))[0, :36].view(36, 2, 8).mean(1)
    elif toy.family.startswith("llava"):
        attention, keys = llava_cues(stock, seen)
    else:
        layer = stock.model.vision_model.encoder.layers[-1]
        attention = seen.attentions[-1].mean((1, 2)).view(4, 3, 4, 3, 4).mean((2, 4)).flatten()
        keys = layer.self_attn.k_proj(layer.layer_norm1(seen.hidden_states[-2]))
        keys = keys.view(4, 3, 4, 3, 4, 2, 8).mean((2, 4, 5)).view(36, 8)
    model = toy.lean({"method": "visionzip", "keep": 0.5, "as_published": False})
    stage, columns = first_stage(model, inputs), visual_columns(inputs)
    assert stage.kept.tolist() == best(columns, attention, 15)
    assert torch.equal(stage.centres, stage.merged[::7])
    merged, centres = (keys[torch.searchsorted(columns, part)] for part in (stage.merged, stage.centres))
    assert torch.equal(stage.merged_into, stage.centres[cosine_similarity(merged[:, None], centres, -1).argmax(1)])


@pytest.mark.parametrize("toy", [Idefics3Toy(tower_spread=0.5)], ids=["idefics3"])
def test_visionzip_chooses_in_each_tile_and_adds_the_mean_to_its_target(toy):
    """Four tiles of 9 tokens, between separators. Each keeps 5 and merges 4 into one."""
    inputs, stock = toy.inputs(toy.prompt()), toy.stock("eager")
    seen = stock.get_image_features(inputs["pixel_values"], output_attentions=True)
    attention = seen.attentions[-1].mean((1, 2)).view(4, 3, 4, 3, 4).mean((2, 4)).view(4, 9)
    embeddings = stock(**inputs, output_hidden_states=True).hidden_states[0][0]
    tiles, left = visual_columns(inputs).view(4, 9), [*embeddings[:4]]
    for columns, scores in zip(tiles, attention, strict=True):
        dominant = best(columns, scores, 5)
        target, *others = (column for column in columns.tolist() if column not in dominant)
        left += [*embeddings[dominant], embeddings[target] + embeddings[others].mean(0), embeddings[columns[-1] + 1]]
    left = torch.stack([*left, *embeddings[tiles[-1, -1] + 2 :]])
    outputs = toy.lean({"method": "visionzip", "keep": 24 / 36})(**inputs)
    assert_close(outputs.logits[:, -7:], stock(inputs_embeds=left[None]).logits[:, -7:])


def test_sparsevlm_scores_by_the_heads_given(toy):
    inputs = toy.inputs(toy.prompt())
    columns, attentions = visual_columns(inputs), toy.stock("eager")(**inputs, output_attentions=True).attentions
    stages = {"pruning_loc": [2, 5], "heads": [[3, 0], [1]], "keep": 0.6, "last_token_rates": True}
    stage = first_stage(toy.lean(stages), inputs)
    assert stage.kept.tolist() == best(columns, attentions[2][0, [0, 3], -1].sum(0)[columns], len(stage.kept))
    other = toy.lean(stages | {"heads": [[3, 0], [2]]})(**inputs).logits
    assert not torch.allclose(other, toy.lean(stages)(**inputs).logits)


def test_visionzip_refuses_features_without_the_towers_attention(toy):
    model, inputs = toy.lean({"method": "visionzip"}), toy.inputs(toy.prompt())
    with pytest.raises(ValueError, match="Pass pixel_values"):
        model(**toy.encoded(model, inputs))


def test_random_choice_follows_its_seed_alone(toy):
    inputs = toy.inputs(toy.prompt())
    models = [toy.lean({"method": "random", "seed": seed}) for seed in (0, 0, 1)]
    state = torch.get_rng_state()
    one, again, other = (first_stage(model, inputs).kept.tolist() for model in models)
    assert one == again != other
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("name", METHODS)
def test_settings_survive_their_dict(name):
    one = read_settings({"method": name, "tower": {"reuse_below": 0.1} if name == "pixelprune" else {"tiles": 2}})
    assert read_settings(one.to_dict()) == one


@pytest.mark.parametrize(
    ("values", "reason"),
    [
        ({"method": "fastv", "keep": 0.05}, "out of reach"),
        ({"method": "dart", "pruning_loc": [9]}, "layers are 0 to 7"),
        ({"pruning_loc": [1], "heads": [[0, 4]], "keep": 0.5}, "heads are 0 to 3"),
        ({"method": "dart", "pivots": 0}, "pivots must be"),
        ({"method": "random", "seed": -1}, "seed must be"),
        ({"method": "fastv", "debias": "yes"}, "debias must be true or false"),
        ({"method": "divprune", "pruning_loc": [1]}, "Unknown divprune setting"),
        ({"method": "downscale", "keep": 0.5}, "with tiles"),
        ({"method": "downscale", "tiles": 0}, "tiles must be"),
        ({"tower": {"tile": 2}}, "Did you mean 'tiles'"),
        ({"tower": {"merge_below": 3}}, "from 0 to 1"),
        ({"tower": 2}, "tower must be a dict"),
    ],
)
def test_bad_settings(toy, values, reason):
    with pytest.raises(ValueError, match=reason):
        toy.lean(values)


@pytest.mark.parametrize("name", BEFORE_LAYERS)
@pytest.mark.parametrize("toy", [LlavaToy()], ids=["llava"])
def test_a_renumbered_cache_goes_on_from_the_images_end(toy, name):
    model, inputs = toy.lean({"method": name, "keep": 0.2, "renumber_positions": True}), toy.inputs(toy.prompt())
    cache = model(**inputs).cache
    cache.crop(-7)
    text_only = {part: inputs[part] for part in ("input_ids", "attention_mask")}
    assert_close(step_logits(generate(model, text_only, 2, cache=cache)), step_logits(generate(model, inputs, 2)))
