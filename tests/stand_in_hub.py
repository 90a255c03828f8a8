"""As much of the Hub's HTTP interface as pushing and loading a repository need, in memory and on localhost."""

import base64
import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import HfApi, constants
from transformers.utils import hub as transformers_hub

TOKEN, USER, COMMIT = "hf_standin", "tester", "c" * 40


class StandInHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories, self.private, self.large_files, self.is_full = {}, {}, {}, False
        self.tags = {}  # (repository, tag) -> files
        self.downloads = []

    def publish(self, name, folder, tag="v1"):
        """The folder under a tag. Every file on main is damaged, so whatever ignores the revision fails."""
        self.tags[name, tag] = {path.name: path.read_bytes() for path in folder.iterdir()}
        self.repositories[name] = dict.fromkeys(self.tags[name, tag], b"main")
        return name

    def at(self, name, revision):
        """The commit and its files, or None."""
        states = {tag: files for (own, tag), files in self.tags.items() if own == name}
        for label, files in (states | {"main": self.repositories[name]}).items():
            commit = digest(repr(sorted((path, digest(data)) for path, data in files.items())).encode())[:40]
            if revision in (label, commit):
                return commit, files
        return None


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Everything that talks to the Hub, here and in child processes, gets the stand-in's address and an empty cache."""
    with StandInHub() as server:
        Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        environment = {"HF_ENDPOINT": server.url, "HF_TOKEN": TOKEN, "HF_HOME": tmp_path / "home", "HF_HUB_OFFLINE": 0}
        for name, value in (environment | {"HF_HUB_DISABLE_XET": 1, "no_proxy": "127.0.0.1"}).items():
            monkeypatch.setenv(name, str(value))
        settings = {"ENDPOINT": server.url, "HF_HUB_DISABLE_XET": True, "HF_HUB_OFFLINE": False}
        settings["HUGGINGFACE_CO_URL_TEMPLATE"] = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        settings |= {"HF_HUB_CACHE": str(tmp_path / "home" / "hub"), "HF_TOKEN_PATH": str(tmp_path / "home" / "token")}
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(transformers_hub, "_hf_api", HfApi(server.url))
        monkeypatch.chdir(tmp_path)
        yield server
        server.shutdown()


class Handler(BaseHTTPRequestHandler):
    sha = COMMIT

    def log_message(self, *_):
        pass

    def answer(self):
        path = unquote(urlsplit(self.path).path)
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.headers.get("Authorization") != f"Bearer {TOKEN}" and not path.startswith("/large/"):
            return self.send({"error": "Invalid credentials"}, 401)
        for pattern, action in ROUTES:
            if found := re.fullmatch(pattern, path):
                if (name := found.groupdict().get("name")) and name not in self.server.repositories:
                    return self.send({"error": "No such repository"}, 404, {"X-Error-Code": "RepoNotFound"})
                parts = found.groupdict()
                if name and (state := self.server.at(name, parts.pop("revision", None) or "main")) is None:
                    return self.send({"error": "No such revision"}, 404, {"X-Error-Code": "RevisionNotFound"})
                self.sha, self.files = state if name else (COMMIT, {})
                return action(self, **parts)
        return self.not_found()

    do_GET = do_HEAD = do_POST = do_PUT = answer

    def send(self, content, status=200, headers=None):
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for key, value in {"Content-Length": len(data), "X-Repo-Commit": self.sha, **(headers or {})}.items():
            self.send_header(key, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)

    def not_found(self):
        self.send({"error": "No such file"}, 404, {"X-Error-Code": "EntryNotFound"})

    def create(self):
        asked = json.loads(self.body)
        name = f"{asked['organization'] or USER}/{asked['name']}"
        status = 409 if name in self.server.repositories else 200
        self.server.repositories.setdefault(name, {})
        self.server.private.setdefault(name, asked.get("visibility") == "private" or bool(asked.get("private")))
        self.send({"url": f"{self.server.url}/{name}"}, status)

    def describe(self, name):
        self.send({"id": name, "sha": self.sha, "siblings": [{"rfilename": one} for one in self.files]})

    def list_files(self, name):
        files = self.files.items()
        self.send([{"type": "file", "path": path, "size": len(data), "oid": digest(data)} for path, data in files])

    def choose_modes(self, name):
        paths = [file["path"] for file in json.loads(self.body)["files"]]
        modes = {path: "lfs" if path.endswith(".safetensors") else "regular" for path in paths}
        self.send({"files": [{"path": path, "uploadMode": modes[path], "shouldIgnore": False} for path in paths]})

    def offer_uploads(self, name):
        objects = json.loads(self.body)["objects"]
        where = f"{self.server.url}/large"
        self.send({"objects": [one | {"actions": {"upload": {"href": f"{where}/{one['oid']}"}}} for one in objects]})

    def store_large(self, oid):
        self.server.large_files[digest(self.body)] = self.body
        self.send(b"")

    def commit(self, name):
        if self.server.is_full:
            return self.send({"error": "Storage limit reached"}, 403)
        files = self.server.repositories[name]
        for kind, value in ((line["key"], line["value"]) for line in map(json.loads, self.body.splitlines())):
            if kind == "file":
                files[value["path"]] = base64.b64decode(value["content"])
            elif kind == "lfsFile":
                files[value["path"]] = self.server.large_files[value["oid"]]
            elif kind == "deletedFile":
                del files[value["path"]]
        return self.send({"commitUrl": f"{self.server.url}/{name}/commit/{COMMIT}", "commitOid": COMMIT})

    def download(self, name, path):
        data = self.files.get(path)
        self.server.downloads += [path] * (self.command == "GET")
        return self.not_found() if data is None else self.send(data, headers={"ETag": f'"{digest(data)}"'})


def digest(data):
    return hashlib.sha256(data).hexdigest()


NAME = r"(?P<name>[^/]+/[^/]+)"
ROUTES = [
    ("/api/whoami-v2", lambda request: request.send({"name": USER})),
    ("/api/validate-yaml", lambda request: request.send({})),
    ("/api/repos/create", Handler.create),
    (rf"/api/models/{NAME}(?:/revision/(?P<revision>\w+))?", Handler.describe),
    (rf"/api/models/{NAME}/tree/(?P<revision>\w+)", Handler.list_files),
    (rf"/api/models/{NAME}/preupload/main", Handler.choose_modes),
    (rf"/api/models/{NAME}/commit/main", Handler.commit),
    (rf"/{NAME}\.git/info/lfs/objects/batch", Handler.offer_uploads),
    (r"/large/(?P<oid>\w+)", Handler.store_large),
    (rf"/{NAME}/resolve/(?P<revision>\w+)/(?P<path>.+)", Handler.download),
]
