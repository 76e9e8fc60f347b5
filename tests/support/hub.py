"""A Hugging Face Hub on localhost, with an empty cache, for this process and its children.

A test takes the fixture `hub`, and calls `hub.publish("owner/name", folder)`.
"""

import hashlib
import json
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest

_API = re.compile(r"/api/(model|dataset)s/([^/]+/[^/]+)(?:/(revision|tree)/([^/]+)(?:/(.*))?)?")
_FILE = re.compile(r"/(?:(dataset)s/)?([^/]+/[^/]+)/resolve/([^/]+)/(.+)")


@dataclass
class _Repository:
    commits: dict[str, dict[str, bytes]] = field(default_factory=dict)
    branches: dict[str, str] = field(default_factory=dict)
    gated: bool = False


class MockHub(ThreadingHTTPServer):
    lists = True
    """Whether the calls that list a repository work. Its files are served in any case."""

    def __init__(self, cache, monkeypatch):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.cache, self._monkeypatch, self.repositories = cache, monkeypatch, {}
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.downloads = []
        """The name of each file that was sent."""

    def publish(self, name, files, *, repo_type="model", branch="main", gated=False):
        """Make a folder, or a dict of names and contents, the branch's commit, and return that."""
        if not isinstance(files, dict):
            paths = filter(Path.is_file, Path(files).rglob("*"))
            files = {path.relative_to(files).as_posix(): path.read_bytes() for path in paths}
        files = {key: x.encode() if isinstance(x, str) else x for key, x in sorted(files.items())}
        commit = _hash(repr([(key, _hash(data)) for key, data in files.items()]).encode())
        repository = self.repositories.setdefault((repo_type, name), _Repository())
        repository.commits[commit], repository.branches[branch] = files, commit
        repository.gated = gated
        return commit

    def go_offline(self):
        """As HF_HUB_OFFLINE=1 does."""
        self._monkeypatch.setenv("HF_HUB_OFFLINE", "1")
        self._monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


def _hash(data):
    return hashlib.sha1(data).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = urlsplit(self.path).path
        if call := _API.fullmatch(path):
            kind, name, route, revision, file = call.groups()
        elif download := _FILE.fullmatch(path):
            kind, name, revision, file = download.groups()
        else:
            return self._refuse(404, "", "Sorry, we can't find the page you are looking for.")
        if call and not self.server.lists:
            return self._refuse(403, "", "This mirror serves only files.")
        repository = self.server.repositories.get((kind or "model", name))
        if repository is None:
            return self._refuse(401, "RepoNotFound", "Invalid username or password.")
        revision, file = unquote(revision or "main"), unquote(file or "")
        commit = repository.branches.get(revision, revision)
        if commit not in repository.commits:
            return self._refuse(404, "RevisionNotFound", f"Invalid rev id: {revision}")
        files = repository.commits[commit]
        if call:
            return self._list(name, commit, files, file if route == "tree" else None)
        if repository.gated:
            return self._refuse(401, "GatedRepo", f"Access to {name} is restricted. Please log in.")
        if file not in files:
            return self._refuse(404, "EntryNotFound", "Entry not found", commit)
        if self.command == "GET":
            self.server.downloads.append(file)
        return self._send(200, files[file], {"X-Repo-Commit": commit, "ETag": _hash(files[file])})

    do_HEAD = do_GET

    def _list(self, name, commit, files, folder):
        if folder is None:
            answer = {"id": name, "sha": commit, "siblings": [{"rfilename": key} for key in files]}
        else:
            answer = [
                {"type": "file", "path": key, "size": len(data), "oid": _hash(data)}
                for key, data in files.items()
                if Path(key).is_relative_to(folder)
            ]
        if not answer and folder:
            return self._refuse(404, "EntryNotFound", "Entry not found", commit)
        return self._send(200, json.dumps(answer).encode(), {"Content-Type": "application/json"})

    def _refuse(self, status, code, message, commit=None):
        headers = {"X-Error-Code": code, "X-Error-Message": message, "X-Repo-Commit": commit}
        headers["X-Request-Id"] = "Root=1-0a1b"
        self._send(status, json.dumps({"error": message}).encode(), headers)

    def _send(self, status, body, headers):
        self.send_response(status)
        for key, value in (headers | {"Content-Length": str(len(body))}).items():
            if value:
                self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path_factory, monkeypatch):
    from huggingface_hub import HfApi, constants, file_download, hf_api, hf_hub_url

    with MockHub(tmp_path_factory.mktemp("hub-cache"), monkeypatch) as server:
        variables = {
            "HF_ENDPOINT": server.url,
            "HF_HUB_CACHE": str(server.cache),
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
            "no_proxy": "127.0.0.1",
        }
        for key, value in variables.items():
            monkeypatch.setenv(key, value)
        # The client read those when it was imported.
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.url)
        for module in constants, file_download:  # older clients have it in both
            monkeypatch.setattr(module, "HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(server.cache))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(hf_api.api, "endpoint", server.url)
        for url in hf_hub_url("owner/name", "file"), HfApi().endpoint:
            assert url.startswith(server.url), "the client would not ask the mock"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
