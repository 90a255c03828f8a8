"""The server as OpenAI's client sees it."""

import json
import re
from base64 import b64encode
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jsonschema
import openai
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from tests.sounds import babble, wav
from tests.toolkit.engine.test_request_options import SCHEMA
from tests.toolkit.launching import PATIENCE
from tests.toolkit.requesting import picture
from tests.toolkit.serving.served import about, file_of, reference, served, until, uri_of, with_part, with_url

HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def shared_server(speller):
    with served(speller, batch_size=8, max_queue=8) as server:
        yield server


@pytest.fixture
def server(shared_server):
    yield shared_server
    until(lambda: shared_server.metric("requests_accepted") == 0)
    shared_server.engine.on_step = None
    until(lambda: not shared_server.engine.scheduler.has_work)
    shared_server.engine.added.clear()
    shared_server.engine.sizes.clear()


@pytest.fixture
def alone(speller):
    return lambda messages, **options: reference(speller).answer({"messages": messages, **options})


def text_of(answer):
    if isinstance(answer, ChatCompletion):
        return answer.choices[0].message.content
    return "".join(chunk.choices[0].delta.content or "" for chunk in answer if chunk.choices)


def together(server, pool, *requests):
    """All of them wait, in their order, before the first one starts."""
    futures = []
    with server.held():
        for fields in requests:
            futures.append(pool.submit(lambda own: text_of(server.client.chat.completions.create(**own)), fields))
            until(lambda: server.metric("requests_waiting") == len(futures))
    return futures


def request(messages, **fields):
    return {"model": "toy", "messages": messages, **fields}


def test_an_answer_has_openais_shape_and_the_engines_text(server, alone):
    earlier = {"role": "assistant", "content": "Yes", "refusal": None, "tool_calls": None, "annotations": []}
    messages = [{"role": "system", "content": "Be brief"}, *about(1), earlier, *about(2, "And this?")]
    answer, expected = server.create(messages, user="me", metadata={"a": "b"}, n=1, store=False), alone(messages)
    ChatCompletion.model_validate(answer.to_dict())
    assert (text_of(answer), answer.choices[0].finish_reason, answer.model) == (expected.text, "length", "toy")
    counts = answer.usage.prompt_tokens, answer.usage.completion_tokens, answer.usage.total_tokens
    assert counts == (expected.prompt_tokens, 4, expected.prompt_tokens + 4)


@pytest.mark.parametrize("usage", [False, True])
def test_a_stream_has_openais_chunks(server, alone, usage):
    expected, options = alone(about(1)), {"stream": True, "stream_options": {"include_usage": usage}}
    chunks = [ChatCompletionChunk.model_validate(one.to_dict()) for one in server.create(about(1), **options)]
    if usage:
        assert (chunks[-1].choices, chunks.pop().usage.total_tokens) == ([], expected.prompt_tokens + 4)
    assert (text_of(chunks), chunks[0].choices[0].delta.role) == (expected.text, "assistant")
    assert [one.choices[0].finish_reason for one in chunks] == [None] * (len(chunks) - 1) + ["length"]
    assert (len({one.id for one in chunks}), any(one.usage for one in chunks), len(chunks) > 3) == (1, False, True)
    raw = server.post(**options)
    assert raw.headers["content-type"].startswith("text/event-stream") and raw.text.endswith("}\n\ndata: [DONE]\n\n")


def test_concurrent_callers_are_batched_and_get_what_each_gets_alone(server, alone):
    named = {"type": "json_schema", "json_schema": {"name": "thing", "schema": SCHEMA}}
    asked = [
        (about(0), {"max_tokens": 2}),
        (about(1, "A longer question"), {"temperature": 1.5, "seed": 7}),
        (about(2), {"pruning": {"method": "fastv"}}),
        (about(3), {"response_format": named, "max_completion_tokens": 90}),
        (about(4), {"stop": alone(about(4)).text[2]}),
        (HELLO, {}),
        (about(5), {"pruning": {"method": "fastv"}}),
    ]
    requests = [request(one, extra_body=own, stream=bool(row % 2)) for row, (one, own) in enumerate(asked)]
    with ThreadPoolExecutor(8) as pool:
        texts = [one.result() for one in together(server, pool, *requests)]
    assert texts == [alone(messages, **options).text for messages, options in asked]
    assert max(server.engine.sizes) >= 3
    assert texts[2] != alone(about(2)).text
    jsonschema.validate(json.loads(texts[3]), SCHEMA)


def test_a_short_request_overtakes_a_long_one(server, alone):
    with ThreadPoolExecutor(2) as pool:
        with server.held(tokens=5) as gate:
            long = pool.submit(server.create, HELLO, max_tokens=40)
            until(lambda: server.engine.added and len(server.engine.added[0].token_ids) == 5)
            short = pool.submit(server.create, about(1))
            until(lambda: server.metric("requests_waiting") == 1)
            gate.release(3)  # its prefill, and a step for each further token
            assert (text_of(short.result(PATIENCE)), long.done()) == (alone(about(1)).text, False)
        assert text_of(long.result()) == alone(HELLO, max_tokens=40).text


def test_a_repeated_image_is_not_encoded_again(server, alone, monkeypatch):
    expected = alone(about(9, "Why?")).text
    server.create(about(9))
    monkeypatch.setattr(type(server.engine.model.model), "encode_batch", None)
    assert (text_of(server.create(about(9, "Why?"))), server.metric("cache_bytes") > 0) == (expected, True)


def test_a_full_queue_refuses_while_health_answers(server):
    with server.held():
        callers = [server.call() for _ in range(8)]
        until(lambda: server.metric("requests_accepted") == 8)
        with pytest.raises(openai.RateLimitError) as refusal:
            server.create(HELLO)
        assert (refusal.value.code, refusal.value.response.headers["retry-after"]) == ("queue_full", "1")
        assert server.http.get("/health").json() == {"status": "ok"}
    for caller in callers:
        with caller:
            assert caller.recv(12) == b"HTTP/1.1 200"


@pytest.mark.parametrize("stream", [False, True])
def test_a_caller_who_hangs_up_frees_its_work(server, stream):
    hang_ups = server.metric("requests_total", status="499")
    with server.held(tokens=2):
        with server.call(max_tokens=500, stream=stream):
            until(lambda: server.engine.added and len(server.engine.added[0].token_ids) == 2)
            with server.call(stream=stream), server.connect({"content-length": 9}, b"{"):
                until(lambda: (server.metric("requests_waiting"), server.metric("requests_accepted")) == (1, 2))
            until(lambda: server.metric("requests_accepted") == 1)
        until(lambda: server.metric("requests_total", status="499") == hang_ups + 3)
    server.create(HELLO)
    assert [len(one.token_ids) for one in server.engine.added] == [2, 0, 4]


def in_cudas_words(text):
    return RuntimeError(f"CUDA error: out of memory\n{text}")


@pytest.mark.parametrize(
    ("fault", "code"),
    [(MemoryError, "out_of_memory"), (in_cudas_words, "out_of_memory"), (ValueError, "internal_error")],
)
def test_a_fault_fails_its_request_alone(server, alone, passes, fault, code):
    def fail(_, width):
        if width == 1 and any(one.completion.options.seed == 13 for one in server.engine.scheduler.running):
            raise fault("/a/secret/path")

    passes.on_pass = fail
    requests = request(about(1), stream=True), request(about(2), seed=13, stream=fault is ValueError), request(about(3))
    with ThreadPoolExecutor(4) as pool:
        first, bad, last = together(server, pool, *requests)
    assert [first.result(), last.result()] == [alone(about(seed)).text for seed in (1, 3)]
    assert (bad.exception().code, "secret" in bad.exception().message) == (code, False)
    assert fault is ValueError or bad.exception().response.headers["x-should-retry"] == "false"


def test_a_prompt_that_is_too_long_fails_alone_and_before_its_stream(server, alone):
    long = about(1, "a" * (server.engine.context - 9))  # only the image's tokens take it over the limit
    with ThreadPoolExecutor(3) as pool:
        bad, good = together(server, pool, request(long, stream=True), request(about(2)))
    assert (bad.exception().status_code, "The prompt has" in bad.exception().message) == (400, True)
    assert good.result() == alone(about(2)).text


def test_an_answer_ends_with_the_context(server, monkeypatch):
    monkeypatch.setattr(server.engine.config.text_config, "max_position_embeddings", 56)
    answer = server.create(about(1), max_tokens=56)
    assert (answer.usage.total_tokens, answer.choices[0].finish_reason) == (56, "length")


def test_after_a_fault_of_the_device_health_says_so(speller):
    def on_step():
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    with served(speller) as server:
        server.engine.on_step = on_step
        replies = server.post(), server.http.get("/health"), server.post()
    assert {(one.status_code, one.json()["error"]["code"]) for one in replies} == {(503, "worker_stopped")}


def test_on_a_cpu_a_short_answer_does_not_wait_for_later_prefills(server):
    requests = [request(about(seed, "a" * 300)) for seed in range(3)]
    with ThreadPoolExecutor(3) as pool:
        assert [one.exception() for one in together(server, pool, *requests)] == [None] * 3
    assert max(server.engine.sizes) == 1


def test_models_and_metrics(server):
    assert [one.id for one in server.client.models.list()] == [server.client.models.retrieve("toy").id] == ["toy"]
    with pytest.raises(openai.NotFoundError, match="has the model 'toy', not 'a/b'"):
        server.client.models.retrieve("a/b")
    names = "prompt_tokens_total", "completion_tokens_total", "request_duration_seconds_count", "batch_size_count"
    before, usage = [*map(server.metric, names)], server.post().json()["usage"]
    assert [server.metric(name) - one for name, one in zip(names, before, strict=True)] == [
        *(usage["prompt_tokens"], 4, 1, 2)
    ]


def test_every_spelling_of_an_image_is_read(server):
    uri = uri_of(file_of(picture(1)))
    bare = uri.partition(",")[2]
    parts = [
        {"type": "image_url", "image_url": uri},
        {"type": "image_url", "image_url": {"url": uri, "detail": "auto"}},
        {"type": "image", "base64": f"{bare[:76]}\n{bare[76:]}"},
    ]
    assert {text_of(server.create(with_part(part))) for part in parts} == {text_of(server.create(with_url(uri)))}


def test_the_manuals_example(server, alone, here, capsys):
    picture(1).save("photo.jpg")
    page = (Path(__file__).parents[3] / "docs/serving.md").read_text()
    code = "".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)).replace("http://127.0.0.1:8000", server.url)
    exec(code, names := {})
    assert capsys.readouterr().out.startswith(alone(names["messages"], max_tokens=16).text + "\n")


@pytest.mark.slow
def test_audio_is_served(converted_megrez):
    clip = {"data": b64encode(wav(babble(1))).decode(), "format": "wav"}
    messages = with_part({"type": "input_audio", "input_audio": clip})
    with served(converted_megrez) as server:
        answer, expected = server.create(messages), reference(converted_megrez).answer(messages)
    assert (text_of(answer), answer.usage.prompt_tokens) == (expected.text, expected.prompt_tokens)


@pytest.mark.slow(cases=1)
def test_every_family_is_served(checkpoint):
    with served(checkpoint) as server:
        messages = about(1, "w20 w21")
        assert text_of(server.create(messages)) == reference(checkpoint).answer(messages).text
