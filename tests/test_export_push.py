"""`elt export --push`, through the real client to a stand-in for the Hub on this machine."""

import base64
import hashlib
import json
import re
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

constants = pytest.importorskip("huggingface_hub.constants")
pytest.importorskip("transformers")

from eltkit.cli import dispatch  # noqa: E402
from eltkit.export.hub import push  # noqa: E402

TOKEN = "hf_stand_in"
COMMIT = "0" * 40


class Handler(BaseHTTPRequestHandler):
    """The requests of an upload. Weights go by LFS, as they do on the Hub."""

    def respond(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, answer = self.answer(self.path.partition("?")[0])
        data = json.dumps(answer).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        if status == 404:
            self.send_header("X-Error-Code", "RepoNotFound")
        self.end_headers()
        self.wfile.write(data)

    do_GET = do_POST = do_PUT = respond

    def answer(self, path):
        hub = self.server
        if path == "/blob":
            hub.blobs[hashlib.sha256(self.body).hexdigest()] = self.body
            return 200, {}
        if self.headers["Authorization"] != f"Bearer {TOKEN}":
            return 401, {"error": "Invalid credentials"}
        if path in ("/api/whoami-v2", "/api/validate-yaml"):
            return 200, {"name": "me"}
        if path == "/api/repos/create":
            return self.create(json.loads(self.body))
        if path.endswith("/lfs/objects/batch"):
            actions = {"actions": {"upload": {"href": f"{hub.address}/blob"}}}
            return 200, {"objects": [blob | actions for blob in json.loads(self.body)["objects"]]}
        name, action = re.match(r"/api/models/(\w+/\w+)/?(\w*)", path).groups()
        if name not in hub.repositories:
            return 404, {}
        return getattr(self, action or "info")(name, hub.repositories[name])

    def create(self, request):
        name = f"{request['organization']}/{request['name']}"
        is_new = name not in self.server.repositories
        private = request.get("private") or request.get("visibility") == "private"
        self.server.repositories.setdefault(name, SimpleNamespace(private=private, files={}))
        return 200 if is_new else 409, {"url": f"{self.server.address}/{name}"}

    def info(self, name, repository):
        return 200, {"id": name, "private": repository.private, "sha": COMMIT}

    def tree(self, name, repository):
        return 200, [{"type": "file", "path": path, "size": 1, "oid": COMMIT} for path in repository.files]

    def preupload(self, name, repository):
        paths = [file["path"] for file in json.loads(self.body)["files"]]
        modes = {path: "lfs" if path.endswith((".safetensors", ".gguf")) else "regular" for path in paths}
        return 200, {"files": [{"path": path, "uploadMode": modes[path], "shouldIgnore": False} for path in paths]}

    def commit(self, name, repository):
        if self.server.is_full:
            return 403, {"error": "Storage limit reached"}
        for line in map(json.loads, self.body.splitlines()):
            value = line["value"]
            if line["key"] == "file":
                repository.files[value["path"]] = base64.b64decode(value["content"])
            elif line["key"] == "lfsFile":
                repository.files[value["path"]] = self.server.blobs[value["oid"]]
            elif line["key"] == "deletedFile":
                del repository.files[value["path"]]
        return 200, {"commitUrl": f"{self.server.address}/{name}/commit/{COMMIT}", "commitOid": COMMIT}

    def log_message(self, *_):
        pass


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.address = f"http://127.0.0.1:{self.server_port}"
        self.repositories = {}
        self.blobs = {}
        self.is_full = False


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The client knows no other endpoint and no other token, and can look up no other address."""
    look_up = socket.getaddrinfo

    def stand_in_only(host, port, *others, **named):
        assert f"http://{host}:{port}" == server.address
        return look_up(host, port, *others, **named)

    with Hub() as server:
        monkeypatch.setattr(socket, "getaddrinfo", stand_in_only)
        monkeypatch.setattr(constants, "ENDPOINT", server.address)
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "no token"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        monkeypatch.setenv("no_proxy", "*")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def export(run, out, *options):
    return dispatch(["export", str(run), str(out), *options])


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_folder_arrives_whole_and_private(hub, tiny_run, tmp_path, capsys):
    assert export(tiny_run, tmp_path / "out", "--push", "me/model") == 0
    assert hub.repositories["me/model"] == SimpleNamespace(private=True, files=files_of(tmp_path / "out"))
    assert "me/model, which is private" in capsys.readouterr().out


def test_a_new_repository_is_public_only_on_request_and_an_old_one_stays_private(hub, tmp_path):
    (tmp_path / "a.gguf").write_bytes(b"GGUF")
    hub.repositories["me/old"] = SimpleNamespace(private=True, files={})
    assert push(tmp_path / "a.gguf", "me/new", may_be_public=True).endswith("public")
    assert push(tmp_path / "a.gguf", "me/old", may_be_public=True).endswith("private")
    assert hub.repositories["me/new"] == SimpleNamespace(private=False, files={"a.gguf": b"GGUF"})
    assert hub.repositories["me/old"] == SimpleNamespace(private=True, files={"a.gguf": b"GGUF"})


def test_new_weights_replace_the_old_and_other_files_stay(hub, tmp_path):
    (tmp_path / "model-00001-of-00002.safetensors").write_bytes(b"new")
    others = dict.fromkeys(["a.gguf", "model_ema.safetensors", "model-L1/model.safetensors"], b"mine")
    old = dict.fromkeys(["model.safetensors", "model-00003-of-00003.safetensors", "adapter_config.json"], b"old")
    hub.repositories["me/model"] = SimpleNamespace(private=True, files=old | others)
    push(tmp_path, "me/model", may_be_public=False)
    assert hub.repositories["me/model"].files == files_of(tmp_path) | others


def test_an_adapter_removes_no_model(hub, tmp_path):
    (tmp_path / "adapter_config.json").write_text("{}")
    hub.repositories["me/base"] = SimpleNamespace(private=True, files={"model.safetensors": b"base"})
    push(tmp_path, "me/base", may_be_public=False)
    assert hub.repositories["me/base"].files == files_of(tmp_path) | {"model.safetensors": b"base"}


@pytest.mark.parametrize(
    ("repository", "token", "message"),
    [
        ("me/open", TOKEN, "exists and is public: add --public"),
        ("model", TOKEN, "OWNER/NAME"),
        ("", TOKEN, "OWNER/NAME"),
        ("me/a model", TOKEN, "cannot be used"),
        ("me/model", "hf_wrong", "token"),
        ("me/model", "", "hf auth login"),
    ],
)
def test_a_bad_destination_is_refused_before_any_work(repository, token, message, hub, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("HF_TOKEN", token)
    hub.repositories["me/open"] = SimpleNamespace(private=False, files={})
    assert export(tmp_path / "no run", tmp_path / "out", "--push", repository) == 1
    assert message in capsys.readouterr().err
    assert hub.repositories == {"me/open": SimpleNamespace(private=False, files={})}


def test_a_failed_upload_keeps_the_export(hub, tiny_run, tmp_path, capsys):
    hub.is_full = True
    assert export(tiny_run, tmp_path / "out", "--push", "me/model") == 1
    error = capsys.readouterr().err
    assert "Storage limit reached" in error and f"hf upload me/model {tmp_path / 'out'} --private" in error
    assert "model.safetensors" in files_of(tmp_path / "out")
