import copy

import pytest
import torch

from leanvlm import SmallVLMCollator
from tests.processors.test_smallvlm_contract import TALL, WIDE
from tests.processors.test_smallvlm_faults import chat, same

IMAGES = [[WIDE], [], [TALL, WIDE]]
CHATS = [chat({}, "a", answer="b c"), chat("c", answer="a"), chat({}, {}, "b", answer="c")]


def tokenized(processor, messages):
    return processor.tokenizer.apply_chat_template(
        messages, chat_template=processor.chat_template, return_assistant_tokens_mask=True, return_dict=True
    )


def with_messages():
    return [{"messages": messages, "images": images} for messages, images in zip(CHATS, IMAGES, strict=True)]


def test_only_answers_get_labels(chatty, side):
    samples = with_messages()
    before, batch = copy.deepcopy(samples), SmallVLMCollator(chatty, padding_side=side)(samples)
    assert samples == before
    assert batch.keys() == {*chatty.model_input_names, "prompt_mask", "labels"}
    assert [row[row != -100].tolist() for row in batch["labels"]] == [[3, 4, 7], [2, 7], [4, 7]]
    assert torch.equal(batch["labels"] != -100, batch["attention_mask"] & ~batch["prompt_mask"])
    assert batch["attention_mask"].sum(1).tolist() == [24, 8, 37]
    assert batch["attention_mask"][:, 0 if side == "right" else -1].all()


def test_all_forms_of_samples_give_the_same_batch(chatty):
    collator, pairs = SmallVLMCollator(chatty), [*zip(CHATS, IMAGES, strict=True)]
    inside = [
        chat({"image": WIDE}, "a", answer="b c"),
        CHATS[1],
        chat({"image": TALL}, {"image": WIDE}, "b", answer="c"),
    ]
    for samples in (
        [{"messages": messages} for messages in inside],
        [{**tokenized(chatty, messages), "images": images} for messages, images in pairs],
        [chatty(tokenized(chatty, messages), images) for messages, images in pairs],
        [chatty(tokenized(chatty, messages), images, padding=True) for messages, images in pairs],
    ):
        same(collator(samples), collator(with_messages()))


def test_processed_samples_may_differ_in_their_patch_limit(chatty):
    samples = [chatty(tokenized(chatty, CHATS[0]), WIDE, max_num_patches=limit) for limit in (8, 16)]
    batch = SmallVLMCollator(chatty)(samples)
    assert batch["pixel_attention_mask"].tolist() == [[1] * 8 + [0] * 8, [1] * 15 + [0]]
    assert torch.equal(batch["pixel_values"].any(2), batch["pixel_attention_mask"].bool())


def test_an_image_within_an_answer_gets_no_labels(chatty):
    batch = SmallVLMCollator(chatty)([{"input_ids": [2, 3, 5, 4], "assistant_masks": [0, 1, 1, 1], "images": WIDE}])
    assert batch["labels"].tolist() == [[-100, 3, *[-100] * 15, 4]]


def test_samples_that_teach_nothing(chatty):
    with pytest.warns(UserWarning, match=r"Samples \[2\] of this batch of 3 have no answer"):
        SmallVLMCollator(chatty, truncation=True, max_length=33)(with_messages())
    for samples, reason in [
        ([{"messages": chat("a")}], "no answer token"),
        ([{"input_ids": [2]}], "do not mark their answers"),
        ([{}], "remove_unused_columns=False"),
        ([{"messages": CHATS[1]}, {"input_ids": [2]}], "Sample 1 has the keys"),
        ([{"messages": CHATS[1]}, {"messages": CHATS[2], "images": WIDE}], "Sample 1 has 2 image tokens and 1 images"),
        ([chatty(["a", "b"])], "1 samples hold 2 rows"),
        ([], "empty"),
    ]:
        with pytest.raises(ValueError, match=reason):
            SmallVLMCollator(chatty)(samples)
