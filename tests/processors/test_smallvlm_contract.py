"""The reference processor's contract and values, and a plain version of its steps."""

import json

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image
from transformers import AutoProcessor, CLIPImageProcessorPil, ProcessorMixin

from leanvlm import SmallVLMProcessor

TOKEN = "<|image_pad|>"
WIDE, TALL = Image.new("RGB", (64, 32), "red"), Image.new("RGB", (30, 100), "blue")  # 15 and 14 tokens
EXPANDED = [2, *[5] * 15, 3, *[5] * 14, 4, 4]


def training_sample():
    return {"input_ids": [2, 5, 3, 5, 4, 4], "assistant_masks": [0, 0, 0, 0, 1, 1]}


def layout(batch):
    return {key: (tuple(value.shape), value.dtype) for key, value in batch.items()}


def test_attributes(processor):
    assert isinstance(processor, ProcessorMixin)
    assert (SmallVLMProcessor.image_token, processor.image_token_id, processor.pad_token_id) == (TOKEN, 5, 0)
    assert processor.special_tokens == ["<pad>", "<unk>", TOKEN]


def test_the_constructor_keeps_special_tokens_and_ignores_other_keywords(processor):
    tokenizer = processor.tokenizer
    tokenizer.add_special_tokens({"extra_special_tokens": ["<mine>"]})
    again = SmallVLMProcessor(tokenizer, processor.image_processor, "template", anything=1)
    assert {"<mine>", TOKEN} <= set(tokenizer.all_special_tokens)
    assert (again.chat_template, again.image_token_id) == ("template", 5)
    with pytest.raises(ValueError, match="got a CLIPImageProcessorPil"):
        SmallVLMProcessor(tokenizer, CLIPImageProcessorPil())


@pytest.mark.parametrize(
    ("size", "grid", "tokens"),
    [
        ((640, 480), [14, 18], 252),
        ((224, 224), [16, 16], 256),
        ((1920, 1080), [12, 21], 252),
        ((30, 100), [28, 9], 252),
        ((1, 1), [7, 7], 49),
        ((5000, 10), [1, 256], 256),
    ],
)
def test_grids(make_processor, size, grid, tokens):
    batch = make_processor(256)(text=TOKEN, images=[Image.new("RGB", size)])
    assert (batch["spatial_shapes"].tolist(), batch["input_ids"].tolist()) == ([grid], [[5] * tokens])


def test_one_image(processor):
    batch = processor(text=f"a {TOKEN} b", images=[WIDE])
    assert layout(batch) == {
        "input_ids": ((1, 17), torch.int64),
        "attention_mask": ((1, 17), torch.bool),
        "pixel_values": ((1, 16, 768), torch.float32),
        "pixel_attention_mask": ((1, 16), torch.int32),
        "spatial_shapes": ((1, 2), torch.int64),
    }
    assert (batch["spatial_shapes"].tolist(), batch["input_ids"].tolist()) == ([[3, 5]], [[2, *[5] * 15, 3]])
    assert batch["pixel_values"][0].tolist() == [[1, -1, -1] * 256] * 15 + [[0] * 768]
    assert batch["pixel_attention_mask"].tolist() == [[1] * 15 + [0]]


def test_truncation_never_cuts_an_image(processor):
    def ids(text, length, images=(WIDE,), **options):
        return processor(text=text, images=images, max_length=length, **options)["input_ids"].tolist()

    assert ids(f"a {TOKEN} b", 16, truncation=True) == [[2, *[5] * 15]]
    assert len(ids(f"a {TOKEN} b", 3)[0]) == len(ids(f"a {TOKEN} b", 3, truncation="do_not_truncate")[0]) == 17
    with pytest.raises(ValueError, match=r"Sample 0 has 17 tokens.* to 15 would cut 1 image.* to 16 or more"):
        ids(f"a {TOKEN} b", 15, truncation=True)
    with pytest.raises(ValueError, match=r"Sample 1 has 31 tokens.* to 17 would cut 14 image"):  # a whole image
        ids(["a", f"{TOKEN} a b {TOKEN}"], 17, [WIDE, TALL], truncation="longest_first")
    assert len(ids("a " * 1100, None, [], truncation=True)[0]) == 1024


def test_a_training_sample(processor):
    batch = processor({**training_sample(), "other": 1}, [WIDE, TALL], "ignored", padding=True, max_length=36)
    assert batch.keys() == {*processor.model_input_names, "prompt_mask"}
    assert batch["spatial_shapes"].tolist() == [[3, 5], [7, 2]]
    assert batch["input_ids"].tolist() == [[*EXPANDED, 0, 0, 0]]
    assert batch["attention_mask"].tolist() == [[True] * 33 + [False] * 3]
    assert batch["prompt_mask"].tolist() == [[True] * 31 + [False] * 5]
    assert batch["prompt_mask"].dtype == torch.bool


def test_without_images_the_image_keys_are_empty(processor):
    with_one = layout(processor(text=TOKEN, images=WIDE, max_num_patches=9, patch_size=4))
    without = layout(processor(text="a", max_num_patches=9, patch_size=4))
    for key in ("pixel_values", "pixel_attention_mask", "spatial_shapes"):
        assert without[key] == ((0, *with_one[key][0][1:]), with_one[key][1])


def test_other_keywords_go_to_the_tokenizer(processor):
    assert processor(text="a <pad>", split_special_tokens=True, return_offsets_mapping=True)[
        "offset_mapping"
    ].tolist() == [[[0, 1], [2, 7]]]


def test_the_public_steps_change_their_dict_and_add_up_to_a_call(processor):
    inputs = training_sample()
    assert processor.get_image_token_length(inputs) == []
    assert processor.process_images([WIDE, TALL], inputs) is inputs
    assert processor.get_image_token_length(inputs) == [15, 14]
    with pytest.raises(ValueError, match="has 2 image tokens, and its images have 29 patches"):
        processor.check(inputs)
    assert processor.process_inputs(inputs) is inputs
    assert inputs["input_ids"] == EXPANDED
    assert processor.truncate(inputs, 32) is inputs
    assert processor.padding(inputs, 36) is inputs
    assert processor.to_tensor(inputs) is inputs
    assert processor.check(inputs) is None
    called = processor(
        {"input_ids": [2, 5, 3, 5, 4], "prompt_mask": [1, 1, 1, 1, 0]}, [WIDE, TALL], padding=True, max_length=36
    )
    torch.testing.assert_close(inputs, dict(called))


def test_image_transform_is_the_image_processor(processor):
    image = Image.effect_noise((70, 50), 60).convert("RGB")
    stock = processor.image_processor([image, TALL], return_tensors="pt")
    expected = stock["pixel_values"], stock["spatial_shapes"], stock["pixel_attention_mask"]
    torch.testing.assert_close(processor.image_transform([image, TALL]), expected, atol=0, rtol=0)
    assert [len(value) for value in processor.process_images([], {}).values()] == [0, 0, 0]


def test_decoding_does_not_collapse_image_tokens(processor):
    expected = f"a {TOKEN} {TOKEN} b"
    assert processor.decode([2, 5, 5, 3]) == processor.decode(torch.tensor([2, 5, 5, 3])) == expected
    assert processor.batch_decode(torch.tensor([[2, 5], [3, 0]]), skip_special_tokens=True) == ["a", "b"]


def test_saving_and_loading(chatty, tmp_path):
    chatty.save_pretrained(tmp_path)
    loaded = AutoProcessor.from_pretrained(tmp_path)
    assert (type(loaded), loaded.chat_template) == (SmallVLMProcessor, chatty.chat_template)
    torch.testing.assert_close(dict(loaded(f"a {TOKEN}", WIDE)), dict(chatty(f"a {TOKEN}", WIDE)))
    stored = json.loads((tmp_path / "processor_config.json").read_text())
    assert stored["leanvlm_format"] == 1
    (tmp_path / "processor_config.json").write_text(json.dumps({**stored, "leanvlm_format": 2}))
    with pytest.raises(ValueError, match=r"format 2.*Upgrade"):
        AutoProcessor.from_pretrained(tmp_path)


@settings(max_examples=40, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.lists(
        st.lists(st.tuples(st.sampled_from([2, 3, "wide", "tall"]), st.booleans()), min_size=1, max_size=6),
        min_size=1,
        max_size=3,
    ),
    st.sampled_from(["left", "right"]),
    st.integers(1, 60),
)
def test_any_batch_equals_a_plain_version(processor, rows, side, limit):
    sizes, pictures = {"wide": 15, "tall": 14}, {"wide": WIDE, "tall": TALL}
    inputs = {
        "input_ids": [[5 if item in sizes else item for item, _ in row] for row in rows],
        "assistant_masks": [[int(answer) for _, answer in row] for row in rows],
    }
    images = [[pictures[item] for item, _ in row if item in sizes] for row in rows]
    options = {"truncation": True, "max_length": limit, "padding": "longest", "padding_side": side}
    plain = [
        [(5 if item in sizes else item, 1, int(not answer)) for item, answer in row for _ in range(sizes.get(item, 1))]
        for row in rows
    ]
    if any(token == 5 for row in plain for token, *_ in row[limit:]):
        with pytest.raises(ValueError, match="would cut"):
            processor(inputs, images, **options)
        return
    plain = [row[:limit] for row in plain]
    fillers = [[(0, 0, 0)] * (max(map(len, plain)) - len(row)) for row in plain]
    expected = [row + filler if side == "right" else filler + row for row, filler in zip(plain, fillers, strict=True)]
    batch = processor(inputs, images, **options)
    assert np.array_equal(np.stack([batch[key] for key in ("input_ids", "attention_mask", "prompt_mask")], 2), expected)
    assert batch["spatial_shapes"].prod(1).tolist() == [sizes[item] for row in rows for item, _ in row if item in sizes]
