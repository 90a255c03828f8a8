"""Where an answer ends, and its text. The truth is the tokenizer's own `decode`, and the plain `generate`."""

import json
import shutil
from random import Random

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import leanvlm
from leanvlm import Completion, Engine, RequestOptions
from leanvlm.engine.answer_text import LoopWatch, TextStream
from tests.toolkit.requesting import asking, batch_command, read_lines, write_lines


def by_bytes(kind):
    """A tokenizer of single bytes, as GPT-2 or as Llama spells them."""
    if kind == "byte level":
        letters = sorted(pre_tokenizers.ByteLevel.alphabet())
        tokenizer = Tokenizer(models.BPE({letter: index for index, letter in enumerate(letters)}, []))
        tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
        return tokenizer
    words = {f"<0x{byte:02X}>": byte for byte in range(256)} | {"a": 256, "b": 257}
    tokenizer = Tokenizer(models.BPE(words, [], byte_fallback=True))
    tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    return tokenizer


def streamed(tokenizer, ids, limit):
    completion = Completion(RequestOptions(), (pieces := []).append)
    completion.start(TextStream(tokenizer), (), limit, 0)
    completion.extend(ids)
    assert "".join(pieces) == completion.text
    return completion.text


@pytest.mark.parametrize("kind", ["byte level", "byte fallback"])
def test_pieces_join_to_the_text_wherever_a_limit_falls(kind):
    tokenizer, text, random = by_bytes(kind), "a中文\U0001f600é\ufffdb", Random(0)
    ids = tokenizer.encode(text).ids
    for limit in range(1, len(ids) + 1):
        whole = text.encode()[:limit].decode(errors="ignore")
        assert streamed(tokenizer, ids, limit).rstrip("\ufffd") == whole.rstrip("\ufffd")
    for _ in range(50):  # stray bytes lose none of the text after them
        assert streamed(tokenizer, [*random.choices(ids, k=12), *tokenizer.encode("ab").ids], 14).endswith("ab")


@pytest.mark.parametrize(("period", "length"), [(1, 384), (7, 384), (100, 500), (800, 4000)])
def test_a_loop_is_seen_after_so_many_tokens(period, length):
    watch, tokens = LoopWatch(), [*range(1000, 1050), *(step % period for step in range(5000))]
    assert next(count for count, token in enumerate(tokens, 1) if watch.closes_loop(token)) == 50 + length


def test_a_table_whose_rows_differ_in_one_cell_is_no_loop():
    watch = LoopWatch()
    assert not any(watch.closes_loop(token) for row in range(200) for token in (100 + row, *[1] * 19, 2))


def test_a_looping_answer_ends_says_so_and_is_not_asked_again(cli, llava, here):
    model = leanvlm.load(llava, {"method": "none"})
    model.generation_config.sequence_bias = [[[20], 100.0]]
    model.save_pretrained("stuck")
    leanvlm.load_processor(llava).save_pretrained("stuck")
    write_lines(
        [{"question": "w21", "images": [], **more} for more in ({}, {"allow_repetition": True, "max_tokens": 390})]
    )
    command = [word for word in batch_command("stuck") if word not in ("--max-new-tokens", 4)]
    assert "fallen into a loop" in cli(*command)[2]
    found = [(one["new_tokens"], one["finish_reason"], one.get("stop_reason")) for one in read_lines()]
    assert found == [(384, "length", "repetition"), (390, "length", None)]
    assert json.loads(cli(*command)[1])["earlier"] == 2


def test_the_default_limit_is_the_context(llava):
    engine = Engine(llava, dtype="float32")
    engine.config.text_config.max_position_embeddings = 300
    reply = engine.answer([{"role": "user", "content": "w20 w21"}])
    assert (reply.prompt_tokens + reply.new_tokens, reply.stop_reason) == (300, "context")


def test_the_tokenizers_end_token_ends_an_answer_and_is_stored_by_convert(llava, tmp_path):
    engine = Engine(llava, dtype="float32", max_new_tokens=8)
    ids = engine.answer(asking(0)).token_ids
    place = next(place for place in range(2, 8) if ids[place] not in ids[:place] and 21 < ids[place] < 80)
    folder = shutil.copytree(llava, tmp_path / "turns")
    engine.processor.tokenizer.eos_token = f"w{ids[place]}"
    engine.processor.save_pretrained(folder)
    reply = Engine(folder, dtype="float32", max_new_tokens=8).answer(asking(0))
    assert (reply.token_ids, reply.finish_reason) == (ids[: place + 1], "stop")
    assert leanvlm.load(leanvlm.convert(folder, tmp_path / "out")).generation_config.eos_token_id == [ids[place]]


@pytest.mark.parametrize(
    ("stored", "field"),
    [
        ({"repetition_penalty": 50.0}, {"repetition_penalty": 1}),
        ({"no_repeat_ngram_size": 1}, {"no_repeat_ngram_size": 0}),
        ({"bad_words_ids": [[token] for token in range(10, 90)]}, {"bad_words": []}),
    ],
    ids=["penalty", "n-grams", "words"],
)
def test_a_request_turns_the_checkpoints_option_off_for_itself_alone(llava, stored, field):
    engine = Engine(llava, dtype="float32", max_new_tokens=24)
    plain = engine.answer(asking(0)).text
    engine.model.generation_config.update(**stored)
    off, usual = engine.answer_batch([{"messages": asking(0), **field}, asking(0)])
    assert off.text == plain != usual.text
