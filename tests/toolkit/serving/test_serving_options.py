"""Each option through OpenAI's client. The truth is transformers' own model."""

import json
from math import exp

import openai
import pytest
import torch
import transformers
from openai.types.chat import ParsedChatCompletionMessage

from leanvlm import Engine
from tests.toolkit.engine.test_request_options import SCHEMA
from tests.toolkit.requesting import asking, batch_command, picture, read_lines, write_lines
from tests.toolkit.serving.served import about, reference, served
from tests.toolkit.watching import saying

HELLO, END = {"role": "user", "content": "Hello"}, 2


@pytest.fixture(scope="module")
def server(speller):
    with served(speller) as own:
        yield own


@pytest.fixture(scope="module")
def stock(speller):
    """The new tokens' text, the tokens, and their log-probabilities."""
    model, processor = transformers.LlavaForConditionalGeneration.from_pretrained(speller), reference(speller).processor

    def generate(messages=None, template=None, **options):
        inputs = processor.apply_chat_template(
            messages or asking(0, "What?"),
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
            **template or {"add_generation_prompt": True},
        )
        output = model.generate(**inputs, output_logits=True, return_dict_in_generate=True, **options)
        ids = output.sequences[0, inputs["input_ids"].shape[1] :].tolist()
        text = processor.decode([one for one in ids if one not in (0, END)]).strip()
        return text, ids, torch.cat(output.logits).log_softmax(1)

    return generate


def text_of(response):
    return response.choices[0].message.content


@pytest.mark.parametrize("stream", [False, True])
def test_log_probabilities_are_the_stock_models(server, stock, stream):
    _, ids, expected = stock(max_new_tokens=6)
    response = server.create(about(0), max_tokens=6, logprobs=True, top_logprobs=3, stream=stream)
    listed = [one for part in (response if stream else [response]) for one in part.choices[0].logprobs.content]
    assert [one.token for one in listed] == [server.engine.processor.decode([one]) for one in ids]
    assert [one.logprob for one in listed] == pytest.approx(expected[range(6), ids].tolist(), abs=1e-4)
    top = torch.tensor([[other.logprob for other in one.top_logprobs] for one in listed])
    torch.testing.assert_close(top, expected.topk(3).values, atol=1e-4, rtol=0)


def test_a_bias_changes_the_choice_and_not_its_log_probability(server, stock):
    expected, token = stock(max_new_tokens=1)[2], server.engine.processor.tokenizer.get_vocab()["Z"]
    (choice,) = server.create(about(0), max_tokens=3, logit_bias={str(token): 100}, logprobs=True).choices
    assert choice.message.content == "ZZZ"
    assert choice.logprobs.content[0].logprob == pytest.approx(float(expected[0, token]), abs=1e-4)


def test_each_of_n_answers_is_that_of_the_next_seed(server):
    alone = [text_of(server.create(about(0), temperature=2, seed=seed)) for seed in (5, 6, 7)]
    response, streamed = server.create(about(0), temperature=2, seed=5, n=3), ["", "", ""]
    for chunk in server.create(about(0), temperature=2, seed=5, n=3, stream=True):
        streamed[chunk.choices[0].index] += chunk.choices[0].delta.content or ""
    assert [one.message.content for one in response.choices] == streamed == alone
    assert (len({*alone}), response.usage.completion_tokens) == (3, 12)


def test_min_p_of_one_leaves_the_likeliest_token(server, stock):
    response = server.create(about(0), temperature=5, extra_body={"min_p": 1})
    assert text_of(response) == stock(max_new_tokens=4)[0]


def test_repetition_penalty(server, stock):
    response = server.create(about(0), max_tokens=12, extra_body={"repetition_penalty": 0.2, "allow_repetition": True})
    assert text_of(response) == stock(max_new_tokens=12, repetition_penalty=0.2)[0] != stock(max_new_tokens=12)[0]


@pytest.mark.parametrize(("fields", "count"), [({}, 1), ({"min_tokens": 3}, 4), ({"ignore_eos": True}, 9)], ids=str)
def test_an_end_that_comes_early(server, fields, count):
    response = server.create(about(0), max_tokens=9, logit_bias={str(END): 100}, extra_body=fields)
    assert response.usage.completion_tokens == count


@pytest.mark.parametrize(("skips", "text"), [(False, "a<global-img>b"), (True, "ab")])
def test_skip_special_tokens(server, skips, text):
    with saying(server.engine, "a<global-img>b"):
        assert text_of(server.create([HELLO], extra_body={"skip_special_tokens": skips})) == text


def test_a_prediction_saves_steps_and_changes_nothing(server, stock, passes):
    text = stock(max_new_tokens=24)[0]
    passes.clear()
    prediction = {"type": "content", "content": text}
    assert text_of(server.create(about(0), max_tokens=24, prediction=prediction)) == text
    assert len(passes) < 20


def test_an_assistants_message_is_continued(server, stock):
    begun = {"role": "assistant", "content": [{"type": "text", "text": "It is"}]}
    expected = stock([*asking(0, "What?"), begun], {"continue_final_message": True}, max_new_tokens=4)[0]
    fields = {"continue_final_message": True, "add_generation_prompt": False}
    assert text_of(server.create([*about(0), begun], extra_body=fields)).strip() == expected


def test_a_fields_confidence_is_the_probability_of_its_value(server, stock):
    schema = {"type": "object", "properties": {"k": {"enum": ["a", "b"]}}, "required": ["k"]}
    reply = server.engine.answer(
        asking(0), schema=schema | {"additionalProperties": False}, max_new_tokens=40, logprobs=True, top_logprobs=20
    )
    value, vocabulary = json.loads(reply.text)["k"], server.engine.processor.tokenizer.get_vocab()
    place = reply.token_ids.index(vocabulary[value])
    forced = {"prefix_allowed_tokens_fn": lambda _, ids: [reply.token_ids[len(ids) - reply.prompt_tokens]]}
    scores = stock(asking(0), max_new_tokens=place + 1, **forced)[2][place]
    own, other = (exp(scores[vocabulary[one]]) for one in (value, "ab".replace(value, "")))
    assert reply.confidence["k"] <= own / (own + other) + 1e-4
    assert reply.confidence["k"] > 0.5 * own / (own + other)


def test_a_parsed_reply_can_be_sent_back_and_a_long_prompt_has_openais_code(server):
    earlier = ParsedChatCompletionMessage(role="assistant", content="Hi", refusal=None, parsed={"answer": 1})
    plain = [HELLO, {"role": "assistant", "content": "Hi"}, HELLO]
    assert text_of(server.create([HELLO, earlier, HELLO], reasoning_effort="none")) == text_of(server.create(plain))
    with pytest.raises(openai.BadRequestError) as refusal:
        server.create([{"role": "user", "content": "a" * 3000}])
    assert refusal.value.code == "context_length_exceeded"


def test_a_line_of_a_batch_has_the_same_options(cli, speller, here):
    fields = [{"n": 2, "temperature": 2, "seed": 1}, {"logprobs": True}, {"schema": SCHEMA, "max_tokens": 90}]
    picture(0).save("0.png")
    write_lines({"image": "0.png", "question": "What?", **own} for own in fields)
    assert cli(*batch_command(speller, "--method", "none"))[0] == 0
    engine = Engine(speller, {"method": "none"}, max_new_tokens=4)
    for line, own, name in zip(read_lines(), fields, ("others", "logprobs", "confidence"), strict=True):
        expected = engine.answer({"messages": asking(0, "What?"), **own}).to_dict()
        assert (line["answer"], len(line[name])) == (expected["answer"], len(expected[name]))
