"""Tools and thoughts through OpenAI's client, on a toy with the tags and the ways of Qwen's templates."""

import json

import jsonschema
import pytest
from transformers.cli.serving.utils import _RESPONSE_TEMPLATE_FALLBACKS

from leanvlm import Engine
from leanvlm.cli import terminal
from leanvlm.evaluation.evaluator import Evaluator
from leanvlm.evaluation.questions import read_questions
from tests.toolkit.engine.test_request_options import SCHEMA
from tests.toolkit.requesting import picture, save_speller, write_lines
from tests.toolkit.serving.served import served
from tests.toolkit.watching import saying

TEMPLATE = (
    "{% if tools %}Tools: {{ tools | map(attribute='function.name') | join(',') }} {% endif %}"
    "{% for message in messages %}{{ message.role }}: {% for part in message.content %}"
    "{{ '<image>' if part.type == 'image' else part.text.split('</think>')[-1] }}{% endfor %}"
    "{% for call in message.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %} {% endfor %}"
    "{% if add_generation_prompt %}assistant: <think>"
    "{% if enable_thinking is defined and not enable_thinking %}</think>{% endif %}{% endif %}"
)
PARSING = next(template for names, template in _RESPONSE_TEMPLATE_FALLBACKS.items() if "qwen3_vl" in names)
HELLO = {"role": "user", "content": "Hello"}
PARAMETERS = {name: value for name, value in SCHEMA.items() if name != "additionalProperties"}
TOOLS = [
    {"type": "function", "function": {"name": "note", "parameters": PARAMETERS}},
    {"type": "function", "function": {"name": "wait"}},
]
CALL = '<tool_call>{"name": "note", "arguments": {"name": "x"}}</tool_call>'


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    tags = "<think>", "</think>", "<tool_call>", "</tool_call>"
    return save_speller(tmp_path_factory.mktemp("thinker"), tags, TEMPLATE, response_template=PARSING)


@pytest.fixture(scope="module")
def server(thinker):
    with served(thinker) as own:
        yield own


@pytest.fixture(scope="module")
def plain_server(speller):
    with served(speller) as own:
        yield own


def said(server, text, messages=(HELLO,), stream=False, **fields):
    """The choice that OpenAI's client makes of the response or of its chunks."""
    with saying(server.engine, text):
        if not stream:
            return server.create(messages, max_tokens=200, **fields).choices[0]
        with server.client.chat.completions.stream(model="toy", messages=messages, max_tokens=200, **fields) as chunks:
            return chunks.until_done().current_completion_snapshot.choices[0]


def calls_of(choice):
    return [(one.function.name, json.loads(one.function.arguments)) for one in choice.message.tool_calls or ()]


def prompt_of(server, messages):
    engine, options = server.engine, server.engine.added[-1].options
    dialogue, template = engine.as_written(engine.dialogue(messages, options), options)
    return engine.processor.decode(engine.inputs([dialogue], template=template)["input_ids"][0])


@pytest.mark.parametrize("stream", [False, True])
def test_a_thought_comes_apart_from_the_answer(server, stream):
    message = said(server, " Let me see. </think> Yes.", stream=stream).message
    assert (message.reasoning, message.reasoning_content, message.content) == ("Let me see.", "Let me see.", "Yes.")


@pytest.mark.parametrize(
    "fields", [{"reasoning_effort": "none"}, {"chat_template_kwargs": {"enable_thinking": False}}], ids=str
)
def test_thinking_can_be_turned_off(server, fields):
    assert said(server, "Yes.", extra_body=fields).message.content == "Yes."
    assert said(server, "Yes.").message.content == ""


def test_a_schema_and_a_stop_string_apply_to_the_answer_only(server):
    answer, named = '{"name": "x", "kind": "a", "on": true}', {"name": "thing", "schema": SCHEMA}
    fields = {"response_format": {"type": "json_schema", "json_schema": named}, "stop": "Free"}
    message = said(server, f"Free text</think>{answer}", **fields).message
    assert (message.reasoning, json.loads(message.content)) == ("Free text", json.loads(answer))


def test_a_question_may_name_the_tags_and_the_template_cuts_an_earlier_thought(server):
    earlier = {"role": "assistant", "content": "Hmm</think>Hi"}
    messages = [HELLO, earlier, {"role": "user", "content": "Use <think>"}]
    said(server, "", messages)
    assert prompt_of(server, messages) == "user: Hello assistant: Hi user: Use <think> assistant: <think>"


@pytest.mark.parametrize("stream", [False, True])
def test_calls_are_read_by_transformers_parser(server, stream):
    choice = said(server, f"Hm</think>One moment. {CALL}{CALL}", stream=stream, extra_body={"tools": TOOLS})
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", "One moment.")
    assert calls_of(choice) == [("note", {"name": "x"})] * 2
    assert len({one.id for one in choice.message.tool_calls}) == 2


@pytest.mark.parametrize("text", [CALL.replace("note", "other"), CALL[:30], "<tool_call>{no}</tool_call>"])
def test_a_broken_call_is_text(server, text):
    choice = said(server, f"</think>{text}", stream=True, extra_body={"tools": TOOLS})
    assert (choice.message.content, calls_of(choice)) == (text, [])


def test_a_call_and_its_result_go_back_through_the_template(server):
    message = said(server, f"</think>{CALL}", tools=TOOLS).message
    messages = [HELLO, message.model_dump(), {"role": "tool", "content": "7", "tool_call_id": message.tool_calls[0].id}]
    assert said(server, "</think>Seven", messages, tools=TOOLS).message.content == "Seven"
    expected = f"Tools: note,wait user: Hello assistant: {CALL} tool: 7 assistant: <think>"
    assert prompt_of(server, messages) == expected


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "note"}}], ids=["any", "one"])
def test_a_required_tool_is_enforced_on_a_model_that_knows_none(plain_server, choice):
    (reply,) = plain_server.create([HELLO], max_tokens=200, tools=TOOLS, tool_choice=choice).choices
    ((name, arguments),) = calls_of(reply)
    assert name == "note" or (choice, name, arguments) == ("required", "wait", {})
    jsonschema.validate(arguments, SCHEMA if name == "note" else {})
    result = {"role": "tool", "content": "7", "tool_call_id": reply.message.tool_calls[0].id}
    assert plain_server.create([HELLO, reply.message, result], tools=TOOLS).choices[0].message.content


def test_a_model_that_knows_no_tools_simply_answers(plain_server):
    with_tools, without = (plain_server.create([HELLO], **own).choices[0] for own in ({"tools": TOOLS}, {}))
    assert with_tools.message == without.message


@pytest.mark.parametrize(("reply", "score"), [("cat</think>dog", 0), ("dog</think>cat", 1)])
def test_eval_scores_the_answer_only(thinker, here, reply, score):
    picture(0).save("0.png")
    write_lines([{"image": "0.png", "question": "What?", "answers": ["cat"], "metric": "contains"}])
    engine, questions = Engine(thinker, {"method": "none"}), read_questions([here / "requests.jsonl"])
    evaluator = Evaluator.for_questions(engine, questions, here / "work", None, terminal)
    with saying(engine, reply):
        (stored,) = evaluator.replies([evaluator.candidate("own", engine.pruning)], questions)["own"]
    assert questions[0].score(stored["text"], "") == score
