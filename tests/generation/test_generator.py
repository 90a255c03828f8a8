import inspect
import re
from dataclasses import dataclass, field

import pytest
import torch
from transformers import LogitsProcessorList, TextIteratorStreamer

from leanvlm import PromptArrayGenerator, expand, merged_decoding
from leanvlm.generation.thinking import AnswerMarker, default_marker
from tests.generation.oracles import Case, Oracles
from tests.generation.plain_arrays import (
    BOS,
    CHAT,
    PAD,
    alone,
    ids_of,
    new_text_model,
    plain_greedy,
    recorded,
    text_model,
    word_tokenizer,
    words,
)

A, B, END_OF_THOUGHT = words(1, 3), words(2, 7), 3


def generator(model=None, template=CHAT, **ids):
    return PromptArrayGenerator(model or text_model(), word_tokenizer(template), **ids)


def tokens(prompt, using=None, **options):
    return (using or generator())(prompt, **{"max_length": 8, "output_token_ids": True, **options}).tolist()


def first_inputs(using, prompt, **options):
    with recorded(using.model) as calls:
        using(prompt, max_length=1, **options)
    return calls[0].tolist()


class TestToys(Oracles):
    draws = 2000

    @pytest.fixture(params=["gpt2", "llama"])
    def case(self, request):
        return Case(generator(text_model(request.param)), A, B)


def test_the_order_of_the_arguments():
    names = [name for name, one in inspect.signature(generator()).parameters.items() if one.kind != one.KEYWORD_ONLY]
    assert " ".join(names) == (
        "prompt chat_mode chat_mode_think_first chat_mode_max_thought_length num_return_sequences max_length do_sample "
        "temperature top_k top_p repetition_penalty bad_words bad_words_ids overlap_factor output_token_ids verbose"
    )


def test_the_penalty_follows_variant_0_without_its_padding():
    def penalised(answer, scores):
        seen = list({*ids_of(A), *answer})
        return scores.index_put((torch.tensor(seen),), scores[seen] * 5)

    variants = [alone(text_model(), ids_of(text)) for text in (A, B)]
    expected = plain_greedy(variants, lambda a, b: a & b, 12, penalised)
    using = generator(pad_token_id=expected[0])
    assert (
        tokens(f"{A}&{B}", using, repetition_penalty=5, max_length=12)
        == [expected]
        != tokens(f"{A}&{B}", max_length=12)
    )


def test_bad_words_go_before_top_k_and_match_in_each_sequence():
    (free,) = tokens(f"{A}|{B}")
    sampled = {"do_sample": True, "top_k": 1, "num_return_sequences": 2}
    one, other = tokens(f"{A}|{B}", bad_words=[f"w{free[0]} w{free[1]}"], **sampled)
    assert one == other == tokens(f"{A}|{B}", bad_words_ids=[free[:2]])[0]
    assert one[0] == free[0]
    assert one[1] != free[1]


def test_a_ban_on_all_that_is_plausible_leaves_the_next_best():
    best, second = alone(text_model(), ids_of(A))([]).topk(2).indices.tolist()
    assert tokens(f"{A}~{B}", plausibility=1, bad_words_ids=[[best]], max_length=1) == [[second]]


def test_sequences_end_at_any_eos_and_are_padded():
    model, options = new_text_model(), {"do_sample": True, "num_return_sequences": 6, "max_length": 40}
    model.generation_config.eos_token_id = ends = list(range(6, 24))
    using = generator(model, pad_token_id=30)
    torch.manual_seed(0)
    rows = tokens(f"{A}|{B}", using, **options)
    lengths = [next(index for index, token in enumerate(row) if token in ends) for row in rows]
    assert len(set(lengths)) > 1
    assert len(rows[0]) == max(lengths) + 1
    assert all(set(row[length + 1 :]) <= {30} for row, length in zip(rows, lengths, strict=True))
    torch.manual_seed(0)
    said = [using.tokenizer.decode(row[:end], skip_special_tokens=True) for row, end in zip(rows, lengths, strict=True)]
    assert using(f"{A}|{B}", **options) == said


def test_the_length_falls_back_to_the_generation_config_and_then_a_default():
    using = generator(new_text_model("llama"))
    assert len(tokens(A, using, max_length=None)[0]) == 64
    using.model.generation_config.max_length = 9
    assert len(tokens(A, using, max_length=None)[0]) == 5
    using.model.generation_config.max_new_tokens = 3
    assert len(tokens(A, using, max_length=None)[0]) == 3
    assert using(A, max_length=0) == [""]


def test_decoding_stops_where_the_context_is_full():
    with pytest.warns(UserWarning, match="full after 3 new tokens"):
        assert len(tokens(f"{A}~{words(0, 61)}")[0]) == 3


def test_id_0_is_an_id():
    model = new_text_model(pad_token_id=5)
    assert first_inputs(generator(model, bos_token_id=0), "w6") == [[0, 6]]
    assert first_inputs(generator(model, pad_token_id=0), "w6~") == [[BOS, 6], [0, BOS]]
    only_zero = [[token] for token in range(1, model.config.vocab_size)]
    assert tokens(A, generator(model, eos_token_id=0), bad_words_ids=only_zero) == [[0]]


@pytest.mark.parametrize("template", [CHAT, CHAT.replace("{{ bos_token }}", "")])
def test_each_variant_is_a_turn_with_one_bos(template):
    assert first_inputs(generator(template=template), "w6~", chat_mode=True) == [[BOS, 4, 6, 5], [PAD, BOS, 4, 5]]


def test_a_chat_gets_no_bos_that_its_tokenizer_does_not_use():
    assert first_inputs(generator(new_text_model(bos_token_id=9)), "w6", chat_mode=True) == [[BOS, 4, 6, 5]]
    using = generator(template=CHAT.replace("{{ bos_token }}", ""))
    using.tokenizer.bos_token = None
    assert first_inputs(using, "w6", chat_mode=True) == [[4, 6, 5]]


def thought_of(text, length):
    ids = torch.tensor([ids_of(f"w4 {text} w5")])
    return text_model().generate(ids, max_new_tokens=length)[0].tolist()


def test_each_variant_thinks_alone_and_an_open_thought_is_closed(capsys):
    variants = [alone(text_model(), [*thought_of(text, 4), END_OF_THOUGHT]) for text in (A, B)]
    expected = plain_greedy(variants, lambda a, b: a >> b, 8)
    options = {"chat_mode": True, "chat_mode_think_first": True, "chat_mode_max_thought_length": 4}
    assert tokens(f"{A}~{B}", num_return_sequences=2, verbose=True, **options) == [expected, expected]
    assert re.fullmatch(
        rf"0: '{A}'\n1: '{B}'\nformula: 0~1\n0 ~= 1\n(thought [01]: '(\S+ ){{4}}</think>'\n){{2}}",
        capsys.readouterr().out,
    )


@pytest.mark.parametrize("ended_by", ["marker", "eos"])
def test_a_thought_ends_at_the_marker_or_at_eos(ended_by):
    model, (*prompt, first) = new_text_model(), thought_of(A, 1)
    marker = first if ended_by == "marker" else END_OF_THOUGHT
    model.generation_config.eos_token_id = first if ended_by == "eos" else None
    with recorded(model) as calls:
        generator(model)(A, True, True, max_length=1, chat_mode_answer_marker=word_tokenizer().decode([marker]))
    assert [ids.tolist() for ids in calls] == [[prompt], [[*prompt, marker]]]


def test_a_long_thought_leaves_room_for_the_answer():
    assert len(tokens(A, chat_mode=True, chat_mode_think_first=True, chat_mode_answer_marker="w6 w7 w8")[0]) == 8


def test_markers():
    tokenizer = word_tokenizer()
    assert default_marker(tokenizer) == "</think>"
    assert not AnswerMarker(tokenizer, "</think>", 1)(torch.tensor([[END_OF_THOUGHT, 7]]), None)
    tokenizer.add_tokens(["<|channel|>"])
    assert default_marker(tokenizer) == "<|channel|>final<|message|>"


@pytest.mark.parametrize("skip_prompt", [True, False])
def test_a_streamer_gets_the_merged_tokens_only(skip_prompt):
    streamer = TextIteratorStreamer(word_tokenizer(), skip_prompt, timeout=1, skip_special_tokens=True)
    (text,) = generator()(f"{A}~{B}", True, True, 2, max_length=5, streamer=streamer)
    assert "".join(streamer) == text != ""


def test_an_error_ends_the_stream():
    streamer = TextIteratorStreamer(word_tokenizer(), timeout=1)
    with pytest.raises(ValueError, match="never closed"):
        generator()("{", streamer=streamer)
    assert "".join(streamer) == ""


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ("{a|b}" * 7, {}, "128 variants"),
        ("w6 \udcff", {}, "not UTF-8"),
        ("{{a}}", {"max_depth": 1}, "nested more than 1"),
        (f"w6~{words(0, 64)}", {}, "65 tokens, and the model reads 64"),
        (words(0, 61), {"chat_mode": True, "chat_mode_think_first": True}, "65 tokens"),
        (A, {"chat_mode_think_first": True}, "needs chat_mode"),
        (A, {"chat_mode": True, "chat_mode_think_first": True, "chat_mode_answer_marker": ""}, "must be text"),
        (A, {"bad_words": ["w6"], "bad_words_ids": [[6]]}, "not both"),
        (A, {"bad_words": "w6"}, "list of strings"),
        (A, {"bad_words_ids": [6]}, "list of lists"),
        (A, {"bad_words_ids": [[99]]}, "from 0 to 47"),
        (A, {"do_sample": True, "temperature": 0}, "strictly positive"),
        (A, {"temperature": float("nan")}, "finite"),
        (A, {"top_k": -1}, "top_k"),
        (A, {"top_p": 1.5}, "top_p"),
        (A, {"repetition_penalty": 0}, "penalty"),
        (A, {"overlap_factor": 2}, "overlap_factor"),
        (A, {"max_length": -1}, "max_length"),
        (A, {"num_return_sequences": 0}, "num_return_sequences"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_bad_input_is_refused_before_the_model_runs(prompt, options, message):
    with recorded(text_model()) as calls, pytest.raises(ValueError, match=message):
        generator()(prompt, **options)
    assert not calls


def test_what_a_model_lacks_is_named():
    with pytest.raises(ValueError, match="needs a chat template"):
        generator(template=None)(A, chat_mode=True)
    with pytest.raises(ValueError, match="has no BOS"):
        generator(new_text_model(bos_token_id=None))("w6~")
    with pytest.raises(ValueError, match="no causal language model"):
        generator(text_model().transformer)
    with pytest.raises(ValueError, match="eos_token_id must be an id from 0 to 47"):
        generator(eos_token_id=[2, 48])(A)


@torch.enable_grad()
def test_a_call_keeps_no_gradients():
    with recorded(text_model().lm_head) as calls:
        tokens(A, max_length=1)
    assert not calls[0].requires_grad


@dataclass
class Collector:
    values: list = field(default_factory=list)

    def put(self, value):
        self.values.append(value.tolist())

    def end(self):
        self.values.append("end")


def through_generate(**options):
    inputs = word_tokenizer()([f"<s> {A}", f"<s> {B}"], padding=True, padding_side="left", return_tensors="pt")
    options = {"prompt_array": expand("A~B"), "max_new_tokens": 8, **options}
    return text_model().generate(**inputs, custom_generate=merged_decoding, **options)[:, 8:].tolist()


def test_custom_generate_samples_and_streams_as_the_generator_does():
    options = {"do_sample": True, "num_return_sequences": 3, "top_k": 5, "repetition_penalty": 1.5, "plausibility": 0.1}
    torch.manual_seed(0)
    expected, streamer = tokens(f"{A}~{B}", **options), Collector()
    torch.manual_seed(0)
    assert through_generate(merged_streamer=streamer, **options) == expected
    assert streamer.values == [[[], [], []], *torch.tensor(expected).T.tolist(), "end"]


def test_custom_generate_obeys_processors_and_criteria():
    def only_w9(ids, scores):
        return scores.index_fill(1, torch.tensor([9]), 1.0)

    def after_three(ids, scores):
        return (ids[:, -3:] == 9).all(1)

    assert through_generate(logits_processor=LogitsProcessorList([only_w9]), stopping_criteria=[after_three]) == [
        [9] * 3
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prompt_array": None}, "Pass prompt_array"),
        ({"prompt_array": expand("a")}, "2 rows"),
        ({"num_beams": 2}, "beam"),
    ],
)
def test_custom_generate_refuses(options, message):
    with pytest.raises(ValueError, match=message):
        through_generate(**options)
