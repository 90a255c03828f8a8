"""No caller holds the server up, or learns of another. Every connection goes to the test's own server."""

import socket

import httpx
import pytest

from tests.toolkit.serving.served import CHAT, JSON, PATIENCE, served


@pytest.fixture(scope="module")
def server(speller):
    with served(speller, max_queue=2) as server:
        yield server


def test_a_foreign_host_is_refused_unless_there_is_a_key(server, speller):
    def statuses(server, *hosts, **headers):
        return {server.http.get("/health", headers={"host": host, **headers}).status_code for host in hosts}

    assert statuses(server, "localhost:80", "LOCALHOST", "app.localhost", "127.0.0.1:1", "[::1]:80", "replicas") == {
        200
    }
    foreign = "page.example:80", "localhost.page.example", "127.0.0.1.page.example", "192.0.2.1", "[2001:db8::1]"
    assert statuses(server, *foreign) == statuses(server, "intranet", origin="http://intranet") == {403}
    with served(speller, api_key="key") as locked:
        assert statuses(locked, *foreign) == {200}


@pytest.mark.parametrize("field", ["cache_salt", "prompt_cache_key", "user"])
def test_callers_share_no_cache(server, field):
    def adds_to_it(name):
        before = server.metric("cache_bytes")
        assert server.post(**{field: name}).status_code == 200
        return server.metric("cache_bytes") > before

    assert [*map(adds_to_it, "aab")] == [True, False, True]


def test_a_body_of_very_many_values_is_refused_before_it_is_parsed(server):
    answer = server.http.post(CHAT, content=b'{"metadata": [' + b"[]," * 200_000, headers=JSON)
    assert (answer.status_code, "commas and opening brackets" in answer.text) == (400, True)


def test_stalled_bodies_hold_no_place_and_are_ended(server, monkeypatch):
    callers = [server.connect({"content-length": 100}, b"{") for _ in range(3)]
    assert server.post().status_code == 200
    monkeypatch.setattr("leanvlm.serving.connections.STALL_SECONDS", 0.05)
    for caller in callers:
        with caller:
            caller.sendall(b" ")
            assert caller.recv(4096).startswith(b"HTTP/1.1 408")


@pytest.mark.parametrize("before", [b"", b"GET /health HTTP/1.1\r\nhost: localhost\r\n\r\n"], ids=["first", "later"])
def test_unfinished_headers_lose_their_connection(server, monkeypatch, before):
    monkeypatch.setattr("leanvlm.serving.protocol.HEADER_SECONDS", 0.3)
    with socket.create_connection(("127.0.0.1", httpx.URL(server.url).port), PATIENCE) as caller:
        caller.sendall(before)
        received = b""
        while before and not received.endswith(b"}"):
            received += caller.recv(4096)
        caller.sendall(b"GET /health HTTP/1.1\r\nhost: loc")
        assert caller.recv(4096) == b""
