"""A real server on loopback, on a thread of this process, whose engine a test can hold up or break."""

import json
import socket
from base64 import b64encode
from contextlib import contextmanager
from functools import cache
from io import BytesIO
from threading import Semaphore, Thread
from time import monotonic, sleep

import httpx
import openai
from prometheus_client.parser import text_string_to_metric_families

from leanvlm import Engine
from leanvlm.serving.app import open_server
from leanvlm.serving.settings import ServerSettings
from leanvlm.serving.sockets import bound_socket, listen
from tests.toolkit.launching import PATIENCE
from tests.toolkit.requesting import picture

CHAT, JSON = "/v1/chat/completions", {"content-type": "application/json"}


def file_of(image, kind="PNG", **options):
    image.save(file := BytesIO(), kind, **options)
    return file.getvalue()


def uri_of(content):
    return f"data:image/png;base64,{b64encode(content).decode()}"


def with_part(part, question="What?"):
    return [{"role": "user", "content": [part, {"type": "text", "text": question}]}]


def with_url(url, question="What?"):
    return with_part({"type": "image_url", "image_url": {"url": url}}, question)


def about(seed, question="What?"):
    return with_url(uri_of(file_of(picture(seed))), question)


def until(condition):
    deadline = monotonic() + PATIENCE / 5
    while not condition():
        assert monotonic() < deadline
        sleep(0.005)


class WatchedEngine(Engine):
    """`on_step` is called before each step. `added` has every request's completion, and `sizes` each step's rows."""

    on_step = None

    def add_request(self, prompt, completion, *rest):
        self.added.append(completion)
        return super().add_request(prompt, completion, *rest)

    def step(self):
        if self.on_step:
            self.on_step()
        has_more = super().step()
        self.sizes.append(len(self.scheduler.running))
        return has_more


@cache
def reference(checkpoint):
    """What a request gets alone, with no server and no cache."""
    return Engine(checkpoint, {"method": "none"}, dtype="float32", max_new_tokens=4, cache_bytes=0)


class Served:
    def __init__(self, url, engine, http):
        self.url, self.engine, self.http = url, engine, http
        self.client = openai.OpenAI(base_url=f"{url}/v1", api_key="key", max_retries=0, http_client=http)

    def create(self, messages, **fields):
        return self.client.chat.completions.create(model="toy", messages=messages, **fields)

    def post(self, **fields):
        return self.http.post(CHAT, content=json.dumps({"messages": about(0)} | fields), headers=JSON)

    def metric(self, name, **labels):
        samples = (one for own in text_string_to_metric_families(self.http.get("/metrics").text) for one in own.samples)
        return sum(one.value for one in samples if (one.name, one.labels) == (f"leanvlm_{name}", labels))

    def connect(self, headers, body=b""):
        """A caller that can stop halfway, or hang up."""
        caller = socket.create_connection(("127.0.0.1", httpx.URL(self.url).port), PATIENCE)
        lines = "".join(f"{name}: {value}\r\n" for name, value in ({"host": "here"} | JSON | headers).items())
        caller.sendall(f"POST {CHAT} HTTP/1.1\r\n{lines}\r\n".encode() + body)
        return caller

    def call(self, **fields):
        body = json.dumps({"messages": about(0)} | fields).encode()
        return self.connect({"content-length": len(body)}, body)

    @contextmanager
    def held(self, tokens=0):
        """Once the first request has so many tokens, the engine stops until the block ends or the gate is released."""
        gate, added = Semaphore(0), self.engine.added
        self.engine.on_step = lambda: len(added[0].token_ids) >= tokens and gate.acquire(timeout=PATIENCE)
        try:
            yield gate
        finally:
            self.engine.on_step = None
            gate.release()


@contextmanager
def served(checkpoint, **settings):
    engine = WatchedEngine(reference(checkpoint).model, {"method": "none"}, max_new_tokens=4)
    engine.added, engine.sizes = [], []
    with bound_socket("127.0.0.1", 0) as listener, open_server(engine, ServerSettings("toy", **settings)) as server:
        url, thread = listen(listener), Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            with httpx.Client(base_url=url, timeout=PATIENCE, trust_env=False, verify=False) as http:
                yield Served(url, engine, http)
        finally:
            server.should_exit = True
            thread.join()
