"""Each fault of the reference processor, put right; and bad input."""

import copy
from base64 import b64encode
from io import BytesIO

import numpy as np
import pytest
import torch
from PIL import Image
from transformers import BatchEncoding
from transformers.utils import PaddingStrategy

from tests.processors.test_smallvlm_contract import TALL, TOKEN, WIDE, training_sample

TEXTS = [f"a {TOKEN} b", "c", f"{TOKEN} {TOKEN} a"]
ROWS = [[2, *[5] * 15, 3], [4], [*[5] * 29, 2]]


def same(one, other):
    torch.testing.assert_close(dict(one), dict(other), atol=0, rtol=0)


def encoded(image, **options):
    file = BytesIO()
    image.save(file, "PNG", **options)
    return file.getvalue()


def chat(*parts, answer=None):
    content = [{"type": "text", "text": part} if isinstance(part, str) else {"type": "image", **part} for part in parts]
    return [{"role": "user", "content": content}, *([{"role": "assistant", "content": answer}] if answer else [])]


def test_the_constructor_works_without_a_chat_template(processor):
    assert processor.chat_template is None
    assert processor.tokenizer.encode(f"a{TOKEN}b") == [2, 5, 3]


@pytest.mark.parametrize(
    "images",
    [[WIDE, TALL, WIDE], [[WIDE], [], [TALL, WIDE]], (WIDE, None, (TALL, WIDE))],
    ids=["flat", "nested", "mixed"],
)
@pytest.mark.parametrize("options", [{}, {"padding": "longest"}], ids=str)
def test_a_list_of_texts_is_a_batch(processor, images, options):
    batch = processor(text=TEXTS, images=images, **options)
    assert batch["input_ids"].tolist() == [row + [0] * (30 - len(row)) for row in ROWS]
    assert batch["attention_mask"].sum(1).tolist() == [17, 1, 30]
    assert batch["spatial_shapes"].tolist() == [[3, 5], [7, 2], [3, 5]]


def test_tensors_by_default(processor):
    for options in ({}, {"return_tensors": None}, {"return_tensors": "pt"}):
        assert torch.equal(processor(text="a b", **options)["input_ids"], torch.tensor([[2, 3]]))
    assert all(isinstance(value, np.ndarray) for value in processor(TOKEN, WIDE, return_tensors="np").values())


def test_no_image_and_one_bare_image(processor):
    same(processor(text="a", images=None), processor(text="a", images=[]))
    for bare in (WIDE, np.asarray(WIDE), encoded(WIDE), np.asarray(WIDE)[None]):
        same(processor(text=TOKEN, images=bare), processor(text=TOKEN, images=[WIDE]))


def test_text_as_the_first_argument(processor):
    same(processor(TEXTS[0], [WIDE]), processor(text=TEXTS[0], images=[WIDE]))
    same(processor(TEXTS[:2], [WIDE]), processor(text=TEXTS[:2], images=[WIDE]))


def test_the_arguments_are_left_alone(processor):
    file, clear = BytesIO(encoded(WIDE)), np.zeros((100, 30, 4), np.uint8)
    file.seek(3)
    inputs, images, nested = training_sample(), [file, clear], {"padding": True, "max_length": 40}
    first, second = (processor(inputs, images, text_kwargs=nested) for _ in range(2))
    same(first, second)
    assert (inputs, nested) == (training_sample(), {"padding": True, "max_length": 40})
    assert (images[0].tell(), images[1] is clear, clear.any()) == (3, True, False)
    assert first["input_ids"].shape == (1, 40)


@pytest.mark.parametrize("kind", [torch.tensor, np.array, tuple, lambda row: torch.tensor([row]), lambda row: [row]])
def test_tensors_in_inputs(processor, kind):
    inputs = BatchEncoding({key: kind(values) for key, values in training_sample().items()})
    same(processor(inputs, [WIDE, TALL]), processor(training_sample(), [WIDE, TALL]))


@pytest.mark.parametrize("came_padded", ["left", "right"])
def test_batches_in_inputs_are_padded_anew(processor, side, came_padded):
    images, expected = [WIDE, TALL, WIDE], processor(TEXTS, [WIDE, TALL, WIDE], padding_side=side)
    padded = processor.tokenizer(TEXTS, padding=True, padding_side=came_padded, return_tensors="pt")
    for inputs in (padded, processor.tokenizer(TEXTS), [*map(processor.tokenizer, TEXTS)]):
        same(processor(inputs, images, padding_side=side), expected)


def test_the_prompt_mask_is_false_on_padding_that_was_given(processor):
    batch = processor({"input_ids": [2, 3, 0], "attention_mask": [1, 1, 0], "assistant_masks": [0, 1, 0]})
    assert batch["prompt_mask"].tolist() == [[True, False, False]]


def test_padding_obeys_the_side(processor):
    expected = [[0] * (30 - len(row)) + row for row in ROWS]
    assert processor(TEXTS, [WIDE, TALL, WIDE], padding_side="left")["input_ids"].tolist() == expected
    processor.tokenizer.padding_side = "left"
    assert processor(TEXTS, [WIDE, TALL, WIDE])["input_ids"].tolist() == expected
    assert processor.padding({"input_ids": [2], "prompt_mask": [1]}, 2) == {"input_ids": [0, 2], "prompt_mask": [0, 1]}


@pytest.mark.parametrize(
    ("options", "length"),
    [
        ({"padding": "do_not_pad", "max_length": 8}, 3),
        ({"padding": "longest", "max_length": 8}, 3),
        ({"padding": PaddingStrategy.LONGEST}, 3),
        ({"padding": "max_length", "max_length": 8}, 8),
        ({"padding": True, "max_length": 8}, 8),
        ({"padding": True, "max_length": 2}, 3),
        ({"padding": True}, 1024),
        ({"padding": True, "max_length": None}, 1024),
        ({"padding": "longest", "pad_to_multiple_of": 4}, 4),
    ],
    ids=str,
)
def test_padding_strategies(processor, options, length):
    assert processor("a b c", **options)["input_ids"].tolist() == [[2, 3, 4] + [0] * (length - 3)]


@pytest.mark.parametrize("options", [{"max_num_patches": 8}, {"images_kwargs": {"max_num_patches": 8}}], ids=str)
def test_image_options_are_passed_on(processor, options):
    batch = processor(TOKEN, WIDE, **options)
    assert (batch["spatial_shapes"].tolist(), batch["input_ids"].shape) == ([[2, 4]], (1, 8))
    assert processor.image_processor.max_num_patches == 16


@pytest.mark.parametrize("mode", ["RGBA", "L", "P"])
def test_other_modes_become_rgb(processor, mode):
    grey = Image.new("RGB", (64, 32), (102, 102, 102))
    same(processor(TOKEN, grey.convert(mode)), processor(TOKEN, grey))


def test_exif_rotation_of_paths_and_pil_images(processor, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    WIDE.save(tmp_path / "turned.jpg", exif=exif)
    with Image.open(tmp_path / "turned.jpg") as opened:
        for image in (tmp_path / "turned.jpg", opened, opened):
            assert processor(TOKEN, image)["spatial_shapes"].tolist() == [[5, 3]]
        assert opened.size == (64, 32)


def test_a_chat_without_images(chatty):
    batch = chatty.apply_chat_template(chat("a b"), tokenize=True, return_dict=True, add_generation_prompt=True)
    assert (batch["input_ids"].tolist(), len(batch["pixel_values"])) == ([[6, 1, 2, 3, 7, 6, 1]], 0)
    assert chatty.apply_chat_template(chat({}, "a", answer="b"), add_generation_prompt=True) == (
        f"<|im_start|>user\n{TOKEN}a<|im_end|>\n<|im_start|>assistant\nb<|im_end|>\n<|im_start|>assistant\n"
    )


@pytest.mark.parametrize("kind", ["auto", "pt", "np"])
def test_answer_masks_of_chats(chatty, side, kind):
    chats = [chat({"image": WIDE}, "a", answer="b c") + chat("b", {"image": TALL}, answer="a"), chat("a", answer="c")]
    options = {"padding": "longest", "padding_side": side}
    before = copy.deepcopy((chats, options))
    batch = chatty.apply_chat_template(
        chats,
        tokenize=True,
        return_dict=True,
        return_assistant_tokens_mask=True,
        return_tensors=kind,
        processor_kwargs=options,
    )
    assert (chats, options) == before
    answers = batch["attention_mask"] & ~batch["prompt_mask"]
    assert [row[marks].tolist() for row, marks in zip(batch["input_ids"], answers, strict=True)] == [
        [3, 4, 7, 2, 7],
        [4, 7],
    ]
    assert (batch["assistant_masks"] == answers).all()
    by_tokenizer = chatty.tokenizer.apply_chat_template(
        chats, chat_template=chatty.chat_template, return_assistant_tokens_mask=True, return_dict=True
    )
    del batch["assistant_masks"]
    same(batch, chatty(by_tokenizer, [WIDE, TALL], **options, return_tensors=kind.replace("auto", "pt")))


def test_the_ways_to_put_an_image_in_a_chat(chatty, tmp_path, server):
    def call(block, **options):
        return chatty.apply_chat_template(chat(block), tokenize=True, return_dict=True, processor_kwargs=options)

    WIDE.save(tmp_path / "wide.png")
    expected, text, (address, asked) = call({"image": WIDE}), b64encode(encoded(WIDE)).decode(), server
    for block in (
        {"path": tmp_path / "wide.png"},
        {"url": str(tmp_path / "wide.png")},
        {"base64": text},
        {"image": BytesIO(encoded(WIDE))},
        {"image": np.asarray(WIDE)},
        {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{text}"}},
    ):
        same(call(block), expected)
    with pytest.raises(ValueError, match="allow_urls=True"):
        call({"url": f"{address}/wide.png"})
    assert not asked
    same(call({"url": f"{address}/wide.png"}, allow_urls=True), expected)


def test_the_usual_description(processor):
    assert repr(processor) == str(processor)
    assert str(processor).startswith("SmallVLMProcessor:\n- tokenizer:")


def test_all_five_inputs_are_named(processor):
    assert sorted(processor.model_input_names) == sorted(processor(TOKEN, WIDE))


@pytest.mark.parametrize(
    ("arguments", "options", "reason"),
    [
        ((TOKEN,), {}, "Sample 0 has 1 image tokens and 0 images"),
        (("a", WIDE), {}, "Sample 0 has 0 image tokens and 1 images"),
        ((TEXTS, [WIDE] * 2), {}, r"Sample 2 has 2 image tokens and 1 images \(in all, 3 tokens and 2 images"),
        ((TEXTS, [WIDE] * 4), {}, "Sample 2 has 2 image tokens and 3 images"),
        ((TEXTS, [[WIDE], [WIDE], [WIDE]]), {}, "Sample 1 has 0 image tokens and 1 images"),  # the total is right
        ((TEXTS, [[WIDE], []]), {}, "3 samples and 2 lists"),
        ((TEXTS, [WIDE, TALL, b"text"]), {}, r"Sample 2, image 1 \(it has 2\): The file given as 4 bytes is not an"),
        ((TEXTS[:2], "absent.png"), {}, "Sample 0, image 0 .* no image file absent.png"),
        ((TOKEN, 7), {}, "Sample 0, image 0 .* from a int"),
        ((TOKEN, np.ones((9, 9, 3))), {"do_rescale": False}, "Leave out do_rescale"),
        ((["a", "a b"],), {"padding": False}, r"\[1, 2\] tokens.*padding='longest'"),
        ((["a", ""],), {}, "Sample 1 has no tokens"),
        ((), {}, "Give text="),
        ((), {"text": []}, "Give text="),
        (([],), {}, "batch is empty"),
        (("a",), {"text": "b"}, "Leave one out"),
        ((WIDE, TOKEN), {}, "got a Image. Pass text as text=, images as images="),
        ((chat("a"),), {}, "apply_chat_template"),
        (({"input_ids": [2, 3], "attention_mask": [1]},), {}, "Sample 0 has ids and masks of unequal lengths"),
        (({"input_ids": [[2], [3]], "attention_mask": [[1]]},), {}, "unequal numbers of rows"),
        (([{"input_ids": [2]}, {"input_ids": [2], "prompt_mask": [1]}],), {}, "Sample 1 has .* the same masks"),
        (("a",), {"padding": "yes"}, "padding must be one of"),
        (("a",), {"padding_side": "top"}, "padding_side must be one of"),
        (("a",), {"truncation": "only_second"}, "truncation must be one of"),
        (("a",), {"max_length": -1, "truncation": True}, "max_length must be a whole number"),
        (("a",), {"return_tensors": "tf"}, "'pt' or 'np'"),
        (("a",), {"videos": ["clip.mp4"]}, "not read videos"),
    ],
)
def test_bad_input_gives_a_value_error_with_the_numbers(processor, arguments, options, reason):
    with pytest.raises(ValueError, match=reason):
        processor(*arguments, **options)


def test_padding_needs_a_pad_token(processor):
    processor.pad_token_id = processor.tokenizer.pad_token = None
    with pytest.raises(ValueError, match="no pad token"):
        processor(["a", "a b"])
    processor.tokenizer.pad_token = "<unk>"
    assert processor(["a", "a b"])["input_ids"].tolist() == [[2, 1], [2, 3]]
