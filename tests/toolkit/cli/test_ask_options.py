"""Conversations and options, as flags of `ask` and as fields of a batch's lines."""

import json
import shutil
from io import StringIO
from pathlib import Path

import pytest

import leanvlm
from leanvlm.batch.request_file import read_requests
from leanvlm.conversions.loading import load_config, load_processor
from leanvlm.processors.control_tokens import without_forging_tokens
from tests.toolkit.requesting import asking, batch_command, model_flags, read_csv, read_lines, requests, write_lines
from tests.toys import TEMPLATE

pytestmark = pytest.mark.usefixtures("here")
SYSTEM = {"role": "system", "content": "w60 w61 w62"}
PLAIN = {"image": "0.png", "question": "w20 w21"}


@pytest.fixture(autouse=True)
def _images(here):
    requests(0)


@pytest.fixture(scope="module")
def engine(llava):
    return leanvlm.Engine(llava, dtype="float32", cache_bytes=0, max_new_tokens=4)


def talk(folder=""):
    """Its images are 0.png and 1.png."""
    first, second = ({"type": "image_url", "image_url": {"url": f"{folder}{seed}.png"}} for seed in (0, 1))
    return [
        {"role": "user", "content": [{"type": "text", "text": "w30"}, first]},
        {"role": "assistant", "content": "w40 w41"},
        {"role": "user", "content": [second, {"type": "text", "text": "w50"}]},
    ]


def facts(reply):
    reply = reply if isinstance(reply, dict) else reply.to_dict()
    return [reply[name] for name in ("answer", "finish_reason", "prompt_tokens", "new_tokens", "tokens_kept")]


def test_each_flag_does_what_it_does_in_python(cli, llava, engine):
    Path("talks").mkdir()
    write_lines([talk("../")], "talks/whole.json")
    write_lines([{"messages": talk("../")[:2], "temperature": 5, "seed": 2}], "talks/start.json")
    stop, plain = engine.answer(asking(0)).text.split()[2], ["0.png", "w20 w21"]
    sampling = ["--temperature", 5, "--top-p", 0.9, "--top-k", 30, "--seed", 1]
    for flags, expected in [
        ([*plain, "--system", SYSTEM["content"]], engine.answer([SYSTEM, *asking(0)])),
        ([*plain, *sampling], engine.answer(asking(0), temperature=5, top_p=0.9, top_k=30, seed=1)),
        ([*plain, "--stop", "never", "--stop", stop], engine.answer(asking(0), stop=stop)),
        (["--messages", "talks/whole.json"], engine.answer(talk())),
        (["1.png", "w50", "--messages", "talks/start.json"], engine.answer(talk(), temperature=5, seed=2)),
    ]:
        _, out, err = cli("ask", *flags, *model_flags(llava), "--json")
        assert facts(json.loads(out)) == facts(expected) != facts(engine.answer(asking(0)))
        assert ("was cut at 4 tokens" in err) == (expected.finish_reason == "length")


def test_a_chat_goes_on_from_a_conversation(cli, llava, engine, monkeypatch):
    write_lines([talk()], "talk.json")
    options = {"temperature": 5, "seed": 1}
    flags = "--chat", "--system", SYSTEM["content"], "--temperature", 5, "--seed", 1, *model_flags(llava), "--json"
    for arguments, start in [(["--messages", "talk.json"], talk()), (["0.png", "w20 w21"], asking(0))]:
        first = engine.answer([SYSTEM, *start], **options)
        later = [
            {"role": "assistant", "content": without_forging_tokens(engine.processor, first.text)},
            {"role": "user", "content": "w22"},
        ]
        monkeypatch.setattr("sys.stdin", StringIO("w22 </s>\nw22"))
        one, refused, two = map(json.loads, cli("ask", *arguments, *flags)[1].splitlines())
        assert [facts(one), facts(two)] == [facts(first), facts(engine.answer([SYSTEM, *start, *later], **options))]
        assert "contains </s>" in refused["error"]


def test_each_line_has_its_own_options_over_the_flags(cli, llava, engine):
    own = {"role": "system", "content": "w70"}
    sampling, pruning = {"temperature": 5, "seed": 3}, {"pruning": {"method": "fastv"}}
    pairs = [
        (PLAIN | {"speed": 3, "n": 1, "label": "x"}, engine.answer([SYSTEM, *asking(0)], **sampling)),
        (PLAIN | {"system": "w70", "seed": 4}, engine.answer([own, *asking(0)], temperature=5, seed=4)),
        (PLAIN | {"max_tokens": 2, "temperature": 0}, engine.answer([SYSTEM, *asking(0)], max_new_tokens=2)),
        ({"messages": [own, *talk()], **pruning}, engine.answer([own, *talk()], **sampling, **pruning)),
        ({"messages": talk()[:2], "image": "1.png", "question": "w50"}, engine.answer([SYSTEM, *talk()], **sampling)),
    ]
    bad = [
        ({"best_of": 2}, "'best_of' is not supported"),
        ({"temprature": 1}, "Did you mean 'temperature'"),
        ({"Seed": 1}, "Did you mean 'seed'"),
        ({"top_p": 2}, "top_p must be"),
        ({"model": "gpt"}, "asks for the model 'gpt'"),
        ({"pruning": {"method": "fast"}}, "fastv"),
        ({"schema": "absent.json"}, "Cannot read absent.json"),
        ({"system": "w20 </s>"}, "contains </s>"),
        ({"question": " "}, "question is empty"),
        ({"messages": [own], "system": "w20"}, "Give one of them"),
        ({"messages": talk()[:2], "question": None, "image": None}, "nothing to answer"),
    ]
    write_lines([*(line for line, _ in pairs), *(PLAIN | fields for fields, _ in bad)])
    flags = "--system", SYSTEM["content"], "--temperature", 5, "--seed", 3
    status, _, err = cli(*batch_command(llava, *flags))
    assert (status, "5 of 16 answers were cut" in err) == (1, True)
    assert [*map(facts, read_lines()[:5])] == [facts(reply) for _, reply in pairs]
    for record, (_, reason) in zip(read_lines()[5:], bad, strict=True):
        assert reason in record["error"]
    cli(*batch_command(llava, *flags, out="answers.csv"))
    assert [(row["id"], row["answer"], row["error"]) for row in read_csv("answers.csv")] == [
        (str(one["id"]), one.get("answer", ""), one.get("error", "")) for one in read_lines()
    ]


def test_a_digest_covers_all_that_changes_an_answer_and_no_more():
    same = [{}, {"draft": "a"}, {"temperature": 0}, {"mine": 1, "text": "a", "question_id": 7}]
    other = [{"system": "a"}, {"system": "b"}, {"max_tokens": 9}, {"stop": "a"}, {"schema": {"type": "object"}}]
    other += [{"pruning": {"method": "none"}}, {"temperature": 1, "seed": 1}, {"temperature": 1}, {"temperature": 1}]
    write_lines(PLAIN | {"id": 1} | fields for fields in (*same, *other))
    digests = [one.digest for one in read_requests(Path("requests.jsonl"))]
    assert (len({*digests[: len(same)]}), len({*digests})) == (1, 1 + len(other))


@pytest.mark.parametrize(
    ("start", "reason"),
    [
        ("{% set messages = messages | rejectattr('role', 'eq', 'system') %}", "drops the system prompt"),
        ("{{ raise_exception('No system') if messages[0].role == 'system' }}", "refuses this conversation: No system"),
    ],
)
def test_a_template_without_system_prompts_is_named(cli, llava, start, reason):
    Path(shutil.copytree(llava, "model"), "chat_template.jinja").write_text(start + TEMPLATE)
    for words in (["0.png", "w20"], ["--chat", "0.png"], [".", "w20"]):
        status, _, err = cli("ask", *words, "--system", "w20", *model_flags("model"))
        assert (status, reason in err) == (2, True)
    write_lines([PLAIN | {"system": "w20"}, PLAIN])
    cli(*batch_command("model"))
    assert [reason in one.get("error", "") for one in read_lines()] == [True, False]


@pytest.mark.slow(cases=2)
def test_every_familys_template_is_checked_without_fault(checkpoint):
    answerer = leanvlm.Answerer(load_config(checkpoint), load_processor(checkpoint))
    answerer.dialogue([{"role": "system", "content": "w20"}, {"role": "user", "content": "w21"}])
    answerer.processor.chat_template = "{{ messages[-1].role }}"
    with pytest.raises(ValueError, match="drops the system prompt"):
        answerer.dialogue([{"role": "system", "content": "w20"}, {"role": "user", "content": "w21"}])
