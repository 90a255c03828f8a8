"""The reference processor's contract and values."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from transformers import AutoImageProcessor, AutoProcessor, WhisperFeatureExtractor

import leanvlm
from leanvlm import MegrezOImageProcessor, MegrezOProcessor
from tests.plain_megrezo import WORDS, tokenizer
from tests.sounds import tone, wav

IMAGE, AUDIO = "(<image>./</image>)", "(<audio>./</audio>)"
PHOTO, SQUARE = Image.new("RGB", (640, 480), (9, 99, 255)), Image.new("RGB", (448, 448))


def user(**content):
    return [{"role": "user", "content": content}]


def layout(values):
    return {key: (tuple(value.shape), value.dtype) for key, value in values.items() if torch.is_tensor(value)}


@pytest.mark.parametrize(
    ("size", "grid", "whole", "slices", "fillers"),
    [
        ((448, 448), None, [32, 32], [], 64),
        ((100, 50), None, [23, 45], [], 64),
        ((449, 449), (1, 2), [32, 32], [[23, 45]] * 2, 192),
        ((640, 480), (2, 1), [28, 37], [[39, 26]] * 2, 192),
        ((720, 1480), (2, 3), [46, 22], [[37, 27]] * 6, 448),
        ((1920, 1080), (4, 2), [24, 43], [[34, 30]] * 8, 576),
    ],
)
def test_slices(size, grid, whole, slices, fillers):
    slicer = MegrezOImageProcessor()
    outputs = slicer([Image.new("RGB", size)])
    assert (outputs["image_sizes"], slicer.get_sliced_grid(size)) == ([[size]], grid)
    assert [sizes.tolist() for sizes in outputs["tgt_sizes"]] == [[whole, *slices]]
    assert [strip.shape for strip in outputs["pixel_values"][0]] == [(3, 14, 14 * r * c) for r, c in [whole, *slices]]
    assert slicer.get_slice_image_placeholder(size).count("<|unk|>") == fillers


def test_strips_hold_the_patches_of_bicubic_slices_from_0_to_255():
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (1480, 720, 3), np.uint8))
    (strips,) = MegrezOImageProcessor()(image)["pixel_values"]
    large = image.resize((2 * 27 * 14, 3 * 37 * 14), Image.BICUBIC)
    pieces = [image.resize((22 * 14, 46 * 14), Image.BICUBIC)]
    pieces += [large.crop((x, y, x + 378, y + 518)) for y in (0, 518, 1036) for x in (0, 378)]
    for strip, piece in zip(strips, map(np.asarray, pieces), strict=True):
        patches = [piece[y : y + 14, x : x + 14] for y in range(0, len(piece), 14) for x in range(0, len(piece[0]), 14)]
        assert np.array_equal(strip, np.concatenate(patches, 1).transpose(2, 0, 1))


def test_the_placeholder():
    slicer = MegrezOImageProcessor(image_feature_size=2, unk="?")
    row = "<slice>??</slice>" * 2
    assert slicer.get_slice_image_placeholder((720, 1480)) == f"<image>??</image>{row}\n{row}\n{row}"
    assert slicer.get_slice_image_placeholder((9, 9), 3, use_image_id=True) == "<image_id>3</image_id><image>??</image>"
    assert MegrezOImageProcessor(slice_mode=False).get_sliced_grid((720, 1480)) is None


@settings(max_examples=20)
@given(st.integers(1, 1500), st.integers(1, 1500), st.integers(1, 12))
def test_text_and_pixels_agree_for_any_image(width, height, most):
    processor = MegrezOProcessor(MegrezOImageProcessor(scale_resolution=112), tokenizer=tokenizer())
    batch = processor(user(image=Image.new("L", (width, height))), max_slice_nums=most)
    seen = batch["image_encoding"]
    assert len(seen["pixel_values"]) == len(seen["image_bounds"]) <= most + 1
    assert all(set(batch["input_ids"][0, start:end].tolist()) == {1} for _, start, end in seen["image_bounds"])


@pytest.mark.parametrize(
    ("samples", "lengths", "span"),
    [
        (480, [2, 1], 3),
        (16000, [50, 25], 27),
        (16321, [51, 25], 27),
        (40000, [125, 62], 64),
        (480000, [1500, 750], 752),
    ],
)
@pytest.mark.filterwarnings("error")
def test_audio_lengths(megrez, samples, lengths, span):
    heard = megrez.process_audio(wav(tone(samples / 16000)))
    assert isinstance(heard, leanvlm.AudioBatchFeature)
    assert (heard["input_audio_lengths"].tolist(), heard["audio_span_tokens"]) == ([lengths], [span])


def test_a_prompt_with_an_image(megrez):
    batch = megrez(text=f"a{IMAGE}b", images=PHOTO)
    assert (isinstance(batch, dict), batch["audio_encoding"]) == (True, None)
    assert layout(batch) == {
        "input_ids": ((1, 200), torch.int32),
        "attention_mask": ((1, 200), torch.bool),
        "position_ids": ((1, 200), torch.int64),
    }
    seen = batch["image_encoding"]
    assert layout(seen) == {
        "pixel_values": ((3, 3, 14, 14504), torch.float32),
        "tgt_sizes": ((3, 2), torch.int64),
        "patch_attention_mask": ((3, 1, 1036), torch.bool),
        "image_bounds": ((3, 3), torch.int64),
    }
    assert seen["image_bounds"].tolist() == [[0, 2, 66], [0, 68, 132], [0, 134, 198]]
    assert seen["patch_attention_mask"].sum((1, 2)).tolist() == [1036, 1014, 1014]
    assert seen["pixel_values"][1, :, 0, 14 * 1014 - 1 : 14 * 1014 + 1].tolist() == [[9, 0], [99, 0], [255, 0]]
    assert batch["position_ids"].tolist() == [[*range(200)]]


def test_a_prompt_with_a_clip(megrez):
    batch = megrez(text=f"a{AUDIO}b", audio=tone())
    heard = batch["audio_encoding"]
    assert megrez.decode(batch["input_ids"][0]).split() == ["a", "<audio>", *["<|unk|>"] * 27, "</audio>", "b"]
    assert layout(heard) == {
        "input_audios": ((1, 128, 3000), torch.float32),
        "input_audio_lengths": ((1, 2), torch.int64),
        "audio_bounds": ((1, 3), torch.int64),
    }
    assert (heard["audio_bounds"].tolist(), heard["audio_span_tokens"]) == ([[0, 1, 29]], [27])
    stock = WhisperFeatureExtractor(feature_size=128)(tone(), sampling_rate=16000, return_tensors="pt")
    assert torch.equal(heard["input_audios"], stock["input_features"])


def test_the_template_and_the_order_of_content(megrez):
    messages = [*user(text="a", audio=[tone(), tone()], image=[PHOTO, PHOTO]), {"role": "assistant", "content": "b"}]
    assert megrez.apply_chat_template(messages, add_generation_prompt=True) == (
        f"<|role_start|>user<|role_end|>{IMAGE}\n{IMAGE}\nAudio 1: {AUDIO}\nAudio 2: {AUDIO}\na<|turn_end|>"
        "<|role_start|>assistant<|role_end|>b<|turn_end|><|role_start|>assistant<|role_end|>"
    )
    assert megrez.decode(megrez(user(text="a"))["input_ids"][0]).endswith("assistant <|role_end|>")
    assert megrez.decode(megrez(user(text="a"), add_generation_prompt=False)["input_ids"][0]).endswith("<|turn_end|>")


@pytest.mark.parametrize(
    ("template", "prompt"),
    [
        (
            "{% for m in messages %}{{ m.content.text }}{{ '(<image>./</image>)' if m.content.image }}{% endfor %}",
            f"a{IMAGE}",
        ),
        ("{% for m in messages %}{{ 'b ' + m.content }}{% endfor %}", f"b {IMAGE}\na"),
    ],
    ids=["it writes tags", "it takes strings only"],
)
def test_the_tokenizers_template_is_taken(template, prompt):
    words = tokenizer()
    words.chat_template = template
    processor = MegrezOProcessor(tokenizer=words)
    assert (processor.chat_template, processor.apply_chat_template(user(text="a", image=PHOTO))) == (template, prompt)


def test_the_helpers_add_up_to_a_call(megrez):
    content = leanvlm.ConvContent(text="a", image=[PHOTO, SQUARE], audio=wav(tone()))
    messages = [leanvlm.Conversation(role="user", content=content)]
    prompt = megrez.apply_chat_template(messages, add_generation_prompt=True)
    seen, heard = megrez.process_image([PHOTO, SQUARE]), megrez.process_audio([wav(tone())])
    assert isinstance(seen, leanvlm.ImageBatchFeature)
    assert seen.keys() == {"pixel_values", "tgt_sizes", "patch_attention_mask", "image_sizes"}
    text = megrez.insert_audio_feature_placeholders(megrez.insert_image_feature_placeholders(prompt, seen), heard)
    expanded, encodings = megrez.process_multimodal_inputs(prompt, [PHOTO, SQUARE], [wav(tone())])
    assert expanded == text
    ids = megrez.tokenizer(text, return_tensors="pt")["input_ids"]
    sample = megrez.merge_encodings({"input_ids": ids}, encodings)
    assert "image_bounds" not in encodings["image_encoding"]
    torch.testing.assert_close(sample, megrez(messages, apply_data_collator=False))
    torch.testing.assert_close(megrez.data_collator([sample]), megrez(messages))
    assert (sample["input_ids"].ndim, sample["image_encoding"]["image_sizes"].tolist()) == (1, [[640, 480], [448, 448]])
    assert megrez.compute_bounds_image(ids[0]).tolist() == [[4, 68], [70, 134], [136, 200], [203, 267]]
    assert megrez.compute_bounds_audio(ids[0]).tolist() == [[271, 299]]
    assert megrez.compute_bounds_audio(ids[0, :9]).shape == (0, 2)
    assert leanvlm.load_image(PHOTO).size == (640, 480)


def test_the_collator_pads_labels_on_request(megrez):
    samples = megrez(text=["a b c", "a"], apply_data_collator=False)
    for sample in samples:
        sample["labels"] = sample["input_ids"]
    assert "labels" not in megrez.data_collator(samples)
    labels = megrez.data_collator(samples, collate_labels=True)["labels"]
    assert (labels.dtype, labels[1].tolist()) == (torch.int64, [WORDS.index("a"), -100, -100])


def test_a_batch_moves_with_its_encodings(megrez):
    batch = megrez(user(image=SQUARE, audio=tone())).to("meta", torch.bfloat16)
    assert (batch.input_ids.dtype, batch.input_ids.is_meta) == (torch.int32, True)
    assert batch["audio_encoding"]["input_audios"].dtype == batch.image_encoding.pixel_values.dtype == torch.bfloat16


def test_markers_are_settings_and_are_saved(tmp_path):
    words = tokenizer(
        [{"<audio>": "<hear>", "<image>": "<see>", "<slice>": "<|slice_start|>"}.get(w, w) for w in WORDS]
    )
    with pytest.raises(ValueError, match=r"no token for the marker im_start.*<see>"):
        MegrezOProcessor(tokenizer=words)
    words.im_start_id = WORDS.index("<image>")  # as the original's tokenizer has them
    processor = MegrezOProcessor(MegrezOImageProcessor(4), tokenizer=words, markers={"audio_start": "<hear>"})
    processor.save_pretrained(tmp_path)
    loaded, messages = AutoProcessor.from_pretrained(tmp_path), user(image=PHOTO, audio=tone())
    assert (type(loaded), loaded.image_processor.max_slice_nums) == (MegrezOProcessor, 4)
    assert type(AutoImageProcessor.from_pretrained(tmp_path)) is MegrezOImageProcessor
    for one in (processor, loaded):
        torch.testing.assert_close(one(messages), MegrezOProcessor(tokenizer=tokenizer())(messages))
    assert "MegrezOImageProcessor" in repr(loaded)
    assert (loaded.tokenizer.audio_start, loaded.tokenizer.slice_end_id) == ("<hear>", WORDS.index("</slice>"))
    for markers, reason in [({"start": "a"}, "some of the keys"), ({"audio_start": "<see>"}, "a token of its own")]:
        with pytest.raises(ValueError, match=reason):
            MegrezOProcessor(tokenizer=words, markers=markers)
