"""What the server refuses. Every connection here goes to a loopback server that the test started."""

import json
import shutil
import socket
import ssl
import subprocess
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from ipaddress import ip_address
from pathlib import Path
from threading import Thread

import openai
import pytest
from PIL import Image

from leanvlm.serving.downloads import is_public
from tests.toolkit.requesting import picture
from tests.toolkit.serving.served import CHAT, JSON, about, file_of, reference, served, uri_of, with_part, with_url

LIMIT, PNG = 400_000, file_of(picture(1))
CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
HELLO = {"role": "user", "content": "Hello"}


@pytest.fixture(scope="module")
def server(speller):
    with served(speller, max_body_bytes=LIMIT) as server:
        yield server


@pytest.fixture(scope="module")
def fetching(speller):
    with served(speller, allow_urls=True, api_key="key", max_body_bytes=LIMIT) as server:
        yield server


class Site(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.seen.append((self.headers["host"], self.path))
        target = {"/moved": "/a.png", "/loop": "/loop", "/file": "file:///a.png"}.get(self.path)
        body = {"/a.png": PNG, "/half": bytes(LIMIT // 2 + 1)}.get(self.path, b"")
        self.send_response(302 if target else 200 if body else 404)
        self.send_header("location", target or "")
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def opened_site(tls=None):
    with HTTPServer(("127.0.0.1", 0), Site) as site:
        site.socket = tls.wrap_socket(site.socket, server_side=True) if tls else site.socket
        site.seen, site.url = [], f"http://127.0.0.1:{site.server_port}"
        Thread(target=site.serve_forever, args=(0.005,)).start()
        try:
            yield site
        finally:
            site.shutdown()


@pytest.fixture
def site():
    with opened_site() as site:
        yield site


@pytest.fixture
def public_loopback(monkeypatch):
    monkeypatch.setattr("leanvlm.serving.downloads.is_public", lambda address: str(address) == "127.0.0.1")


def refusal(reply, status=400):
    error = reply.json()["error"]
    assert (reply.status_code, error.keys()) == (status, {"message", "type", "param", "code"})
    return error["message"]


BAD_FIELDS = {
    "Did you mean 'temperature'": {"temprature": 1},
    "temperature must be a number": {"temperature": "hot"},
    "wrong type or size": {"temperature": 10**400},
    "A tool is like": {"tools": [{"type": "function"}]},
    "'best_of' is not supported": {"best_of": 2},
    "stores no answers": {"store": True},
    "stream: Input should be a valid boolean": {"stream": "yes"},
    "Did you mean 'include_usage'": {"stream_options": {"usage": True}},
    "max_tokens is 1000000": {"max_tokens": 10**6},
    "Did you mean 'fastv'": {"pruning": {"method": "fastvv"}},
    "over 200,000 characters": {"pruning": {"method": "x" * 200_000}},
    "cannot be followed": {"schema": {"$ref": "other.json"}},
    "of the draft is not valid text": {"draft": "\ud800"},
    "Unknown field '\\ud800": {"\ud800": 1},
    "messages: Field required": {"messages": None},
    "messages.0.role: Input should be a valid string": {"messages": [{"role": ["user"], "content": "Hello"}]},
    "Unknown role": {"messages": [{"role": "robot", "content": "Hello"}]},
    "nothing to answer": {"messages": [HELLO, {"role": "assistant", "content": "Hi"}]},
    "belong to an assistant": {"messages": [HELLO | {"tool_calls": [CALL]}]},
    "Use tool_calls": {"messages": [{"role": "function", "content": "1"}, HELLO]},
    "Unknown field of a message 'images'": {"messages": [HELLO | {"images": ["a"]}]},
    "earlier answer is not valid text": {"messages": [{"role": "assistant", "content": "\ud800"}, HELLO]},
    "at most 2048 items": {"messages": [HELLO] * 2049},
    "2049 messages and parts": {"messages": with_url("AAAA") * 683},
    "contains <image>": {"messages": about(0, "<image>")},
    "The question has 3000": {"messages": about(0, "a" * 3000)},
    "Unknown type of content 'file'": {"messages": with_part({"type": "file", "file": {"file_id": "1"}})},
    "Unknown field of a part 'fps'": {"messages": with_part({"type": "video", "video": "AAAA", "fps": 2})},
    "detail 'all'": {"messages": with_part({"type": "image_url", "image_url": {"url": "AAAA", "detail": "all"}})},
    "takes no audio": {"messages": with_part({"type": "input_audio", "input_audio": {"data": "AAAA"}})},
    "is not a string": {"messages": with_part({"type": "image", "image": [[0]]})},
    "is not valid base64": {"messages": with_url("data:image/png;base64,é")},
    "in no known format": {"messages": with_url(uri_of(b"text"))},
    "is EPS": {"messages": with_url(uri_of(file_of(picture(0), "EPS")))},
    "has 2 pages": {"messages": with_url(uri_of(file_of(picture(0), "TIFF", append_images=[picture(0)])))},
    "is damaged": {"messages": with_url(uri_of(PNG[:999]))},
    "has 65 images": {"messages": with_url("AAAA") * 65},
}


@pytest.mark.parametrize("reason", BAD_FIELDS)
def test_a_bad_request_gets_its_status_before_any_stream(server, passes, reason):
    assert reason in refusal(server.post(**{"stream": True} | BAD_FIELDS[reason]))
    assert passes == []


def test_too_many_pixels_are_refused(server, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 500)
    assert "has over 500 pixels" in refusal(server.post())


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b"\xff\xfe\xfd", b"[" * 9999], ids=range(5))
def test_a_body_that_is_no_object_is_refused(server, body):
    assert "JSON" in refusal(server.http.post(CHAT, content=body, headers=JSON))


def test_other_models_routes_methods_and_content_types_get_openais_error_body(server):
    assert "has the model 'toy'" in refusal(server.post(model="gpt-4o"), 404)
    assert "POST /v1/chat/completions" in refusal(server.http.post("/v1/completions"), 404)
    assert "Method Not Allowed" in refusal(reply := server.http.get(CHAT), 405) and reply.headers["allow"] == "POST"
    assert "Content-Type" in refusal(server.http.post(CHAT, content=json.dumps({"messages": [HELLO]})), 415)


def test_a_large_body_is_refused_before_its_end(server):
    chunk = f"{LIMIT + 1:x}\r\n".encode() + bytes(LIMIT + 1) + b"\r\n"
    for headers, start in ({"content-length": LIMIT + 1}, b""), ({"transfer-encoding": "chunked"}, chunk):
        with server.connect(headers, start) as caller:
            assert caller.recv(12) == b"HTTP/1.1 413"
    with pytest.raises(openai.APIStatusError, match=r"413.*--max-body-bytes"):
        server.create(about(0, "a" * 10 * LIMIT))


def test_a_stalled_upload_gives_up_its_place(server, monkeypatch):
    monkeypatch.setattr("leanvlm.serving.connections.UPLOAD_SECONDS", 0.01)
    with server.connect({"content-length": 9}, b"{") as caller:
        assert caller.recv(12) == b"HTTP/1.1 408"


def test_the_key_guards_all_but_health_and_metrics(fetching):
    for given in (b"", b"key", b"Basic key", b"Bearer ke", b"Bearer keys", b"Bearer \xe9"):
        for method, path in ("POST", CHAT), ("GET", "/v1/models"), ("GET", "/v1/models/toy"):
            assert "API key" in refusal(fetching.http.request(method, path, headers={b"authorization": given}), 401)
    assert [fetching.http.get(path).status_code for path in ("/health", "/metrics")] == [200, 200]
    assert fetching.create([HELLO]).usage.completion_tokens == 4


def test_no_local_file_is_read_or_revealed(server, here):
    names = ["a.png", "abcd", "iVBORw0KGgoA", "data:image/png;base64,AAAA"]
    spellings = [*names, str(here / "a.png"), (here / "a.png").as_uri()]
    parts = [{"type": "image", key: name} for key in ("image", "path", "url", "base64") for name in spellings]
    parts += [{"type": f"{kind}_url", f"{kind}_url": {"url": "a.png"}} for kind in ("image", "audio", "video")]
    requests = [{"messages": with_part(part)} for part in parts] + [{"pruning": "p.json"}, {"schema": "p.json"}]
    without = [refusal(server.post(**fields)) for fields in requests]
    Path("data:image").mkdir()
    Path("p.json").write_text("{}")
    for name in names:
        Path(name).write_bytes(PNG)
    assert [refusal(server.post(**fields)) for fields in requests] == without


@pytest.mark.usefixtures("public_loopback")
def test_no_url_is_fetched_unless_allowed(server, site):
    assert ("--allow-urls" in refusal(server.post(messages=with_url(f"{site.url}/a.png"))), site.seen) == (True, [])


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "2130706433", "127.1", "[::ffff:127.0.0.1]"])
def test_loopback_is_not_fetched(fetching, site, host):
    with pytest.raises(openai.BadRequestError, match="no public address"):
        fetching.create(with_url(f"http://{host}:{site.server_port}/a.png"))
    assert site.seen == []


def test_only_public_addresses_pass():
    private = """10.0.0.1 172.16.0.1 192.168.0.1 100.64.0.1 169.254.0.1 127.0.0.2 0.0.0.0 224.0.0.1 240.0.0.1 192.0.0.99
        :: ::1 fe80::1 fd00::1 fec0::1 ff0e::1 ::ffff:10.0.0.1 ::10.0.0.1 64:ff9b::10.0.0.1 2002:a00:1:: 2001::1"""
    public = ["1.2.3.4", "2600::1", "::ffff:1.2.3.4", "64:ff9b::1.2.3.4"]
    assert [one for one in [*private.split(), *public] if is_public(ip_address(one))] == public


@pytest.mark.usefixtures("public_loopback")
def test_the_address_that_was_checked_is_the_one_connected_to(fetching, site, speller, monkeypatch):
    asked, look_up = [], socket.getaddrinfo

    def to_loopback(host, *rest, **options):
        asked.append(host)
        return look_up("127.0.0.1", *rest, **options)

    monkeypatch.setattr(socket, "getaddrinfo", to_loopback)
    answer = fetching.create(with_url(f"http://localhost:{site.server_port}/moved"))
    assert answer.choices[0].message.content == reference(speller).answer(about(1)).text
    assert site.seen == [(f"localhost:{site.server_port}", path) for path in ("/moved", "/a.png")]
    assert [host for host in asked if host not in ("127.0.0.1", b"127.0.0.1")] == ["localhost"] * 2


@pytest.mark.skipif(not shutil.which("openssl"), reason="no openssl to make a certificate")
@pytest.mark.usefixtures("public_loopback", "here")
def test_a_certificate_must_name_the_host_and_not_its_address(speller, monkeypatch):
    making = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key -out cert -subj /CN=a"
    subprocess.run([*making.split(), "-addext", "subjectAltName=DNS:localhost"], check=True, capture_output=True)
    tls, look_up = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), socket.getaddrinfo
    tls.load_cert_chain("cert", "key")
    monkeypatch.setenv("SSL_CERT_FILE", "cert")
    monkeypatch.setattr(socket, "getaddrinfo", lambda _, *rest, **options: look_up("127.0.0.1", *rest, **options))
    with opened_site(tls) as site, served(speller, allow_urls=True) as server:
        urls = (f"https://{host}:{site.server_port}/a.png" for host in ("localhost", "127.0.0.1"))
        named, other = (server.post(messages=with_url(url)) for url in urls)
    assert (named.status_code, "no valid certificate" in refusal(other), len(site.seen)) == (200, True, 1)


def test_a_redirect_is_checked_too(fetching, site, monkeypatch):
    monkeypatch.setattr("leanvlm.serving.downloads.is_public", lambda _: not site.seen)
    with pytest.raises(openai.BadRequestError, match="no public address"):
        fetching.create(with_url(f"{site.url}/moved"))
    assert [path for _, path in site.seen] == ["/moved"]


@pytest.mark.usefixtures("public_loopback")
@pytest.mark.parametrize(
    ("path", "reason"),
    [("loop", "redirects over 5"), ("file", "only http"), ("gone", "status 404"), ("half", "413.*downloads have over")],
)
def test_a_download_is_bounded(fetching, site, path, reason):
    with pytest.raises(openai.APIStatusError, match=reason):
        fetching.create(with_url(f"{site.url}/{path}") * 2)
