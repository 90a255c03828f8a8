import codecs
import json
from types import SimpleNamespace

import jsonschema
import pytest
import torch

from leanvlm import Completion, Engine, RequestOptions
from leanvlm.engine.sampling import Sampler
from tests.toolkit.requesting import asking

SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 4}, "kind": {"enum": ["a", "b"]}, "on": {"type": "boolean"}},
    "required": ["name", "kind", "on"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def engine(speller):
    return Engine(speller, {"method": "none"}, dtype="float32", max_new_tokens=8)


def test_each_request_of_a_batch_gets_what_it_gets_alone(engine):
    requests = [
        {"messages": asking(0), "max_tokens": 3},
        {"messages": asking(1, "w3"), "temperature": 1.5, "seed": 7},
        {"messages": asking(2), "pruning": {"method": "fastv"}},
        {"messages": asking(1), "schema": SCHEMA, "max_new_tokens": 90, "top_k": 5, "seed": -1},
        {"messages": asking(0), "stop": engine.answer(asking(0)).text[3:5]},
        asking(2, "a longer question"),
    ]
    together, alone = engine.answer_batch(requests), [*map(engine.answer, requests)]
    assert [(one.token_ids, one.to_dict()) for one in together] == [(one.token_ids, one.to_dict()) for one in alone]
    assert [one.finish_reason for one in together[:5:4]] == ["length", "stop"]
    assert (together[0].new_tokens, [one.report.keep < 1 for one in together[1:3]]) == (3, [False, True])
    assert together[0].prompt_tokens == engine.inputs([engine.dialogue(asking(0))])["input_ids"].shape[1]


def test_a_seed_decides_the_sample_and_do_sample_alone_is_transformers_own(engine):
    first, again, other = (engine.answer(asking(0), temperature=2, seed=seed).token_ids for seed in (1, 1, 2))
    assert first == again != other
    assert engine.answer(asking(0), temperature=2, top_k=1).token_ids == engine.answer(asking(0)).token_ids
    inputs, options = engine.inputs([engine.dialogue(asking(0))]), {"do_sample": True, "top_p": 0.9}
    torch.manual_seed(3)
    expected = engine.model.generate(**inputs, max_new_tokens=8, **options)[0, inputs["input_ids"].shape[1] :]
    torch.manual_seed(3)
    assert engine.answer(asking(0), **options).token_ids == expected.tolist()


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({"temperature": 1}, [5, 3, 1.5, 0.5]),
        ({"temperature": 0.5}, [25, 9, 2.25, 0.25]),
        ({"top_k": 2}, [5, 3, 0, 0]),
        ({"top_p": 0.9}, [5, 3, 1.5, 0]),
        ({"min_p": 0.5}, [5, 3, 0, 0]),
        ({"temperature": 1, "logit_bias": {"3": 2}}, [5, 3, 1.5, 0.5 * torch.e**2]),
        ({"temperature": 1, "presence_penalty": 1, "frequency_penalty": 0.5}, [5 / torch.e**2, 3, 1.5, 0.5]),
    ],
)
def test_draws_follow_the_distribution(options, weights):
    sampler = Sampler(Completion(RequestOptions.read(options | {"seed": 1})), None, ())
    scores = torch.tensor([5, 3, 1.5, 0.5]).log()
    counts = torch.stack([sampler([0, 0], scores).argmax() for _ in range(2000)]).bincount(minlength=4)
    assert (counts / 2000).tolist() == pytest.approx([one / sum(weights) for one in weights], abs=0.03)


@pytest.mark.parametrize(
    ("tokens", "stop", "text", "reason", "used"),
    [
        ([" a", " b", "c ", " "], (), "a bc", "length", 4),
        (["a", "E", "N", "D", "b"], ("END",), "a", "stop", 4),
        (["a", "E", "N", "b", "E"], ("END",), "aENbE", "length", 5),
        (["\n", "a \nb", "c"], ("b", "\n"), "a", "stop", 2),
        (["a", "bEND"], ("END",), "ab", "stop", 2),
        (["a", b"\xe4", b"\xb8", b"\xad"], (), "a中", "length", 4),
    ],
)
def test_pieces_join_to_the_text_before_a_stop_string(tokens, stop, text, reason, used):
    spelled, pieces = [one if isinstance(one, bytes) else one.encode() for one in tokens], []
    completion = Completion(RequestOptions(stop=stop), pieces.append)
    decoder = codecs.getincrementaldecoder("utf-8")()
    stream = SimpleNamespace(step=lambda token: decoder.decode(spelled[token]), flush=str)
    completion.start(stream, (), len(tokens), 0)
    completion.extend(range(len(tokens)))
    assert ("".join(pieces), completion.text, completion.finish_reason) == (text, text, reason)
    assert len(completion.token_ids) == used


def test_an_answer_is_announced_while_its_batch_goes_on_and_cancelling_ends_the_batch(engine):
    long, seen = Completion(RequestOptions(max_new_tokens=500), lambda _: None), []

    def on_finish(completion):
        seen.append((completion.text, long.is_done))
        long.cancel()

    short, steps = Completion(RequestOptions(max_new_tokens=2), on_finish=on_finish), []
    counting = [lambda _, scores: steps.append(1) or scores]
    engine.complete([engine.dialogue(asking(0)), engine.dialogue(asking(1))], [short, long], logits_processor=counting)
    assert (seen, len(steps) <= 3) == ([(engine.answer(asking(0), max_new_tokens=2).text, False)], True)


@pytest.mark.parametrize("sampling", [{}, {"temperature": 3, "seed": 1}, {"do_sample": True}])
def test_an_answer_follows_its_schema(engine, sampling):
    named = {"type": "json_schema", "json_schema": {"name": "thing", "schema": SCHEMA}}
    for reply in engine.answer_batch([asking(0), asking(1)], response_format=named, max_new_tokens=90, **sampling):
        jsonschema.validate(json.loads(reply.text), SCHEMA)
        assert (reply.finish_reason, list(json.loads(reply.text))) == ("stop", ["name", "kind", "on"])


def test_markup_stays_and_only_the_end_and_padding_go(engine):
    tokenizer = engine.processor.tokenizer
    forced = iter(tokenizer("3<global-img>1<pad>8</s>", add_special_tokens=False).input_ids)
    forcing = [lambda _, scores: torch.eye(scores.shape[1])[[next(forced)]]]
    assert "".join(engine.stream(asking(0), logits_processor=forcing)) == "3<global-img>18"


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"best_of": 2}, "'best_of' is not supported"),
        ({"n": 17}, "n must be"),
        ({"tools": [{"type": "function"}]}, "A tool is like"),
        ({"tool_choice": "required"}, "there are no tools"),
        ({"top_logprobs": 2}, "needs logprobs"),
        ({"logit_bias": {"96": 1}}, "the ids end at 95"),
        ({"logit_bias": {"the": 1}}, "id in logit_bias"),
        ({"min_tokens": 3, "max_tokens": 2}, "over the limit"),
        ({"reasoning_effort": "high"}, "does not think"),
        ({"chat_template_kwargs": {"enable_thinking": True}}, "cannot take 'enable_thinking'"),
        ({"chat_template_kwargs": {"chat_template": ""}}, "cannot take 'chat_template'"),
        ({"mm_processor_kwargs": {"min_pixels": 4}}, "only .*max_pixels"),
        ({"continue_final_message": True}, "ends with an assistant's text"),
        ({"temprature": 1}, "Did you mean 'temperature'"),
        ({"temperature": "hot"}, "temperature must be a number"),
        ({"temperature": float("nan")}, "temperature must be a number"),
        ({"temperature": 1, "do_sample": False}, "Leave out one"),
        ({"top_p": 2}, "top_p must be a number from 0 to 1"),
        ({"max_tokens": 0}, "max_new_tokens must be a whole number"),
        ({"max_tokens": 2, "max_new_tokens": 3}, "same option"),
        ({"seed": 1.5}, "seed must be"),
        ({"stop": [""]}, "stop is a text"),
        ({"stop": 3}, "stop is a text"),
        ({"pruning": {"method": "fastvv"}}, "Did you mean 'fastv'"),
        ({"response_format": {"type": "xml"}}, "Unknown response_format"),
        ({"response_format": {"type": "json_schema"}}, "has no schema"),
        ({"schema": "object"}, "A schema is a JSON object"),
        ({"schema": {"type": "text"}}, "cannot be followed: .*text"),
        ({"schema": {"type": "array", "uniqueItems": True}}, "cannot be followed: .*uniqueItems"),
        ({"schema": {"$ref": "other.json"}}, "cannot be followed"),
    ],
)
def test_a_bad_option_is_refused_before_the_weights_are_read(speller, fields, reason, monkeypatch):
    monkeypatch.setattr("leanvlm.runtime.loader.load", None)
    with pytest.raises(ValueError, match=reason):
        Engine(speller, lazy=True).answer({"messages": asking(0), **fields})


def test_values_that_ask_for_nothing_are_accepted():
    neutral = {"n": 1, "logprobs": False, "tools": [], "stop": None, "top_k": -1, "response_format": {"type": "text"}}
    assert RequestOptions.read(neutral) == RequestOptions()
