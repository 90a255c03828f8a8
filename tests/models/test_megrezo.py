"""What is special to Megrez-O: audio, bounds and chat. The promises are tested with all families."""

import copy

import pytest
import torch
from PIL import Image
from transformers import AutoModelForCausalLM, AutoProcessor, TextIteratorStreamer

import leanvlm
from leanvlm.models.pruning.methods import METHODS
from tests.plain_megrezo import WORDS, plain_embeddings, plain_llama
from tests.plain_sparsevlm import Token, find_raters, prune, run_layer
from tests.sounds import babble
from tests.toys import assert_close, generate, step_logits

NONE = {"method": "none"}
CHOOSING = [name for name in METHODS if name not in ("none", "downscale", "pixelprune")]
SETTINGS = [NONE, {"keep": 0.5}, {"keep": 0.6, "audio_keep": 0.45}, {"keep": 1, "audio_keep": 0.5}]


def picture(width, height, seed=0):
    noise = torch.randint(256, (height // 8, width // 8, 3), generator=torch.Generator().manual_seed(seed))
    return Image.fromarray(noise.byte().numpy()).resize((width, height))


def user(**content):
    return [{"role": "user", "content": content}]


TEXT, SEEN = user(text="a b c"), user(image=picture(160, 320), text="d e f a")
HEARD = user(audio=[babble(1.3), babble(0.5, 1)], text="g")
BOTH = user(image=[picture(200, 120, 1), picture(64, 64, 2)], audio=babble(1.62, 2), text="h a b")
MIXED = [TEXT, SEEN, HEARD, BOTH]
AUDIO_FIRST = [*HEARD, {"role": "assistant", "content": "c"}, *BOTH, *SEEN]


@pytest.fixture(scope="module")
def model(converted_megrez):
    model = AutoModelForCausalLM.from_pretrained(converted_megrez)
    model.generation_config.eos_token_id = None
    return model


@pytest.fixture(scope="module")
def processor(converted_megrez):
    return AutoProcessor.from_pretrained(converted_megrez)


@pytest.mark.parametrize("messages", [*MIXED, AUDIO_FIRST], ids=["text", "image", "audio", "both", "several turns"])
def test_unpruned_logits_equal_the_plain_version(model, processor, megrez_weights, messages):
    batch, embeddings = (
        processor(messages),
        plain_embeddings(megrez_weights, processor(messages, apply_data_collator=False)),
    )
    assert_close(model.compose_embeddings(batch), (batch["input_ids"], embeddings[None], batch["position_ids"]))
    expected = plain_llama(megrez_weights)(inputs_embeds=embeddings[None]).logits
    for outputs in (model(data=batch, pruning=NONE), model(batch, pruning=NONE), model(**batch, pruning=NONE)):
        assert_close(outputs.logits, expected)


@pytest.mark.parametrize("messages", [BOTH, AUDIO_FIRST], ids=["one turn", "interleaved"])
@pytest.mark.parametrize("audio_keep", [None, 0.5])
def test_pruned_logits_equal_the_plain_version(model, processor, megrez_weights, messages, audio_keep):
    sample, llama = processor(messages, apply_data_collator=False), plain_llama(megrez_weights)
    settings = model.config.pruning_settings({"keep": 0.6, "audio_keep": audio_keep})
    tokens = [Token(at, at, state, None) for at, state in enumerate(plain_embeddings(megrez_weights, sample))]
    spans = {0: sample["image_encoding"]["image_bounds"]}
    if audio_keep:
        spans[1] = sample["audio_encoding"]["audio_bounds"] + torch.tensor([2, -1])
    for pool, bounds in spans.items():
        for token in (token for start, end in bounds for token in tokens[start:end]):
            token.turn = pool
    question, stages = tokens[max(int(bounds.max()) for bounds in spans.values()) :], []
    for pool, own in zip(spans, (settings, settings.for_audio), strict=False):
        members = [token for token in tokens if token.turn == pool]
        raters = {token.column for token in find_raters(members, question)}
        stages += [(step.layer, pool, step.kept, raters) for step in own.plan(len(members), 4)]
    for depth, layer in enumerate(llama.model.layers):
        attention, columns = run_layer(llama.model, layer, tokens), [token.column for token in tokens]
        for _, pool, count, raters in (stage for stage in stages if stage[0] == depth):
            scores = attention[[columns.index(rater) for rater in raters]].mean(0).tolist()
            tokens = prune(tokens, pool, dict(zip(columns, scores, strict=True)), count, True, True)
    logits = model(processor(messages), pruning=settings).logits[0]
    live = [token for token in tokens if not token.merged]
    assert logits.any(-1).nonzero()[:, 0].tolist() == [token.column for token in live]
    assert_close(logits[logits.any(-1)], llama.lm_head(llama.model.norm(torch.stack([one.state for one in live]))))


@pytest.mark.parametrize("pruning", SETTINGS, ids=str)
def test_a_mixed_batch_gives_what_each_row_gives_alone(model, processor, side, pruning):
    batch = processor(MIXED, padding_side=side)
    for messages, logits, real in zip(
        MIXED, model(batch, pruning=pruning).logits, batch["attention_mask"], strict=True
    ):
        assert_close(logits[real], model(processor(messages), pruning=pruning).logits[0])
    if side == "left" or pruning != NONE:  # as with stock models, unpruned generation needs padding on the left
        alone = [step_logits(generate(model, processor(messages), 3, pruning=pruning)) for messages in MIXED]
        assert_close(step_logits(generate(model, batch, 3, pruning=pruning)), torch.cat(alone))


@pytest.mark.parametrize("method", CHOOSING)
@pytest.mark.parametrize("audio_keep", [None, 0.4])
def test_every_method_keeps_both_budgets_and_all_markers(model, processor, method, audio_keep):
    batch, pruning = processor(MIXED, padding_side="left"), {"method": method, "keep": 0.6, "audio_keep": audio_keep}
    outputs = model(batch, pruning=pruning, output_pruning=True)
    assert [row.keep for row in outputs.pruning] == pytest.approx([1, 0.6, 1, 0.6], abs=0.04)
    assert [row.audio.keep for row in outputs.pruning] == pytest.approx([1, 1, *[audio_keep or 1] * 2], abs=0.04)
    assert [len(row.audio.visual) for row in outputs.pruning] == [0, 0, 32 + 12, 40]
    stays = batch["attention_mask"] & (batch["input_ids"] != WORDS.index("<|unk|>"))
    for row, start, end in batch["audio_encoding"]["audio_bounds"]:
        stays[row, [start + 1, end - 1] if audio_keep else slice(start, end)] = True
    assert outputs.logits.any(-1)[stays].all()
    assert_close(outputs.logits[3, batch["attention_mask"][3]], model(processor(BOTH), pruning=pruning).logits[0])


@pytest.mark.parametrize("pruning", SETTINGS, ids=str)
def test_beams_with_and_without_a_cache(model, processor, pruning):
    options = {"pruning": pruning, "num_beams": 2, "repetition_penalty": 1.3, "output_scores": True}
    batch = processor(MIXED, padding_side="left")
    cached, uncached = (generate(model, batch, 3, use_cache=use, **options) for use in (True, False))
    assert_close(cached.sequences_scores, uncached.sequences_scores)
    assert_close(cached.sequences_scores[3:], generate(model, processor(BOTH), 3, **options).sequences_scores)


def test_a_later_turn_takes_the_whole_conversation_and_encodes_only_what_is_new(model, processor):
    first = [*BOTH, {"role": "assistant", "content": "c"}]
    whole, encoded = processor(first + HEARD), []
    cache = model(processor(first, add_generation_prompt=False), pruning=NONE).cache
    expected = step_logits(generate(model, whole, 3, pruning=NONE))
    watcher = model.model.audio_tower.register_forward_pre_hook(lambda _, args: encoded.append(args[0].shape[2]))
    assert_close(step_logits(generate(model, whole, 3, pruning=NONE, cache=copy.deepcopy(cache))), expected)
    watcher.remove()
    assert encoded == [130, 50]  # the new clips' own frames, not 3000 each
    cache.crop(-15)
    with pytest.raises(ValueError, match="within audio tokens"):
        generate(model, whole, pruning=NONE, cache=cache)


@torch.enable_grad()
def test_gradients_reach_both_towers_and_answers_do_not_rate(converted_megrez, processor):
    model = leanvlm.load(converted_megrez, {"keep": 0.6, "audio_keep": 0.5}).train()
    sample = processor(
        [*BOTH, {"role": "assistant", "content": "c d"}], add_generation_prompt=False, apply_data_collator=False
    )
    sample["labels"] = sample["input_ids"].masked_fill(
        torch.arange(len(sample["input_ids"])) < len(sample["input_ids"]) - 3, -100
    )
    model.gradient_checkpointing_enable()
    outputs = model(data=processor.data_collator([sample], collate_labels=True), use_cache=False)
    outputs.loss.backward()
    assert not [name for name, weight in model.named_parameters() if weight.requires_grad and weight.grad is None]
    assert_close(outputs.logits[:, :-3], model.eval()(processor(BOTH)).logits)


def test_chat(converted_megrez, processor):
    model = AutoModelForCausalLM.from_pretrained(converted_megrez)
    assert model.generation_config.eos_token_id == [WORDS.index("<|turn_end|>"), WORDS.index("<|eos|>")]
    options = {"max_new_tokens": 5, "suppress_tokens": [*range(16)]}
    tokens = model.generate(**processor(BOTH, max_slice_nums=1), **options)[0, -5:]
    streamer = TextIteratorStreamer(processor.tokenizer, skip_prompt=True, skip_special_tokens=True, timeout=9)
    answer = model.chat(BOTH, sampling=False, streamer=streamer, max_slice_nums=1, **options)
    assert answer == processor.decode(tokens) == "".join(streamer)
    assert model.chat(MIXED, **options) == [model.chat(input_msgs=messages, **options) for messages in MIXED]
    torch.manual_seed(0)
    assert len({model.chat(TEXT, sampling=True, temperature=5.0, **options) for _ in range(3)}) > 1
    assert model.chat(TEXT, sequence_bias=[[[WORDS.index("<|eos|>")], 99.0]]) == ""
    with pytest.raises(ValueError, match="the model reads 4096"):
        model.chat(user(text="a " * 4096))
    with pytest.raises(ValueError, match="to a MegrezOProcessor"):
        leanvlm.MegrezO(model.config.from_dict(model.config.to_dict() | {"_name_or_path": ""})).chat(TEXT)


def test_offloading_everything_changes_nothing(converted_megrez, model, processor, tmp_path):
    places = {f"model.{name}": "disk" for name, _ in model.model.named_children()} | {"lm_head": "cpu"}
    offloaded = leanvlm.load(converted_megrez, device_map=places, offload_folder=tmp_path)
    assert offloaded.model.resampler.proj.is_meta
    pruning, batch = {"method": "visionzip", "audio_keep": 0.5}, processor(MIXED)
    assert_close(offloaded(**batch, pruning=pruning).logits, model(**batch, pruning=pruning).logits)


def test_media_that_do_not_match_the_prompt(model, processor):
    batch = processor(BOTH)
    seen, heard = batch["image_encoding"], batch["audio_encoding"]
    for changes, reason in [
        ({"image_encoding": None}, "Row 0 opens an image or a clip at column 3"),
        ({"audio_encoding": None, "image_encoding": None}, "none is given"),
        ({"image_encoding": processor(BOTH, apply_data_collator=False)["image_encoding"]}, "data_collator"),
        ({"image_encoding": seen | {"pixel_values": seen["pixel_values"][1:]}}, "image encoder gives"),
        ({"image_encoding": seen | {"image_bounds": seen["image_bounds"] + torch.tensor([0, 0, 1])}}, r"hold \[9, 9"),
        ({"image_encoding": seen | {"image_bounds": seen["image_bounds"] + torch.tensor([1, 0, 0])}}, "of row 1"),
        ({"audio_encoding": heard | {"audio_bounds": heard["audio_bounds"] + torch.tensor([0, -9, -9])}}, "overlap"),
        ({"audio_encoding": heard | {"input_audios": heard["input_audios"][:, :80]}}, "80 mel bins"),
        ({"pruning": {"audio_keep": 0.01}}, "audio_keep=0.01 is out of reach"),
        ({"pruning": {"audio_keep": 2}}, "audio_keep must be a share"),
        ({"pruning": {"method": "none", "audio_keep": 0.5}}, "keeps every token"),
    ]:
        for call in (model, lambda **inputs: generate(model, inputs)):
            with pytest.raises(ValueError, match=reason):
                call(**batch | changes)


def test_a_model_that_does_not_hear_refuses_an_audio_budget(stock_toy):
    with pytest.raises(ValueError, match="takes no audio"):
        stock_toy.lean({"audio_keep": 0.5})
