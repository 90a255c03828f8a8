"""As much of the Hub's HTTP interface as pushing and loading a repository need, in memory and on localhost."""

import base64
import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

TOKEN, USER, COMMIT = "hf_standin", "tester", "c" * 40


class StandInHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories, self.private, self.large_files, self.is_full = {}, {}, {}, False


class Handler(BaseHTTPRequestHandler):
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
                return action(self, **found.groupdict())
        return self.not_found()

    do_GET = do_HEAD = do_POST = do_PUT = answer

    def send(self, content, status=200, headers=None):
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for key, value in {"Content-Length": len(data), "X-Repo-Commit": COMMIT, **(headers or {})}.items():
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
        self.send(
            {"id": name, "sha": COMMIT, "siblings": [{"rfilename": one} for one in self.server.repositories[name]]}
        )

    def list_files(self, name):
        files = self.server.repositories[name].items()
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
        data = self.server.repositories[name].get(path)
        return self.not_found() if data is None else self.send(data, headers={"ETag": f'"{digest(data)}"'})


def digest(data):
    return hashlib.sha256(data).hexdigest()


NAME = r"(?P<name>[^/]+/[^/]+)"
ROUTES = [
    ("/api/whoami-v2", lambda request: request.send({"name": USER})),
    ("/api/validate-yaml", lambda request: request.send({})),
    ("/api/repos/create", Handler.create),
    (rf"/api/models/{NAME}(?:/revision/\w+)?", Handler.describe),
    (rf"/api/models/{NAME}/tree/\w+", Handler.list_files),
    (rf"/api/models/{NAME}/preupload/main", Handler.choose_modes),
    (rf"/api/models/{NAME}/commit/main", Handler.commit),
    (rf"/{NAME}\.git/info/lfs/objects/batch", Handler.offer_uploads),
    (r"/large/(?P<oid>\w+)", Handler.store_large),
    (rf"/{NAME}/resolve/\w+/(?P<path>.+)", Handler.download),
]
