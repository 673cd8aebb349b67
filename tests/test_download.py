"""The downloader runs in a process of its own, against a stand-in hub on loopback."""

import hashlib
import json
import os
import shutil
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from support import tiny_config, write_shard

import train_elt as elt

pytest.importorskip("huggingface_hub")

ROOT = Path(__file__).parent.parent
REAL_MANIFEST = ROOT.parent / "shared/data/manifest.json"
REPOSITORIES = {1024: "willdepueoai/parameter-golf", 8192: "kevclark/parameter-golf"}
CASEOPS_REPOSITORY = "romeerp/parameter-golf-caseops-v1"
TOKENS = 500  # in each shard


def manifest(vocab_size, train, val):
    name, tokenizer = f"fineweb10B_sp{vocab_size}", f"sp_bpe_{vocab_size}"
    stats = {"files_train": train, "files_val": val, "tokens_train": train * TOKENS, "tokens_val": val * TOKENS}
    listed = {
        "version": "10B",
        "tokenizers": [{"name": tokenizer, "model_path": f"tokenizers/fineweb_{vocab_size}_bpe.model"}],
        "datasets": [{"name": name, "tokenizer_name": tokenizer, "path": f"datasets/{name}", "stats": stats}],
    }
    return json.dumps(listed).encode()


class Handler(BaseHTTPRequestHandler):
    """Serves /datasets/OWNER/NAME/resolve/REVISION/PATH, which is all of the hub that a download needs."""

    def do_HEAD(self):
        repository, _, rest = self.path.removeprefix("/datasets/").partition("/resolve/")
        path = self.server.root / repository / rest.partition("/")[2]
        found = rest and path.is_file()
        data = path.read_bytes() if found else b""
        start = int(self.headers.get("Range", "bytes=0-").removeprefix("bytes=").partition("-")[0])
        self.send_response(404 if not found else 206 if start else 200)
        if not found:
            self.send_header("X-Error-Code", "EntryNotFound")
        self.send_header("X-Repo-Commit", "c" * 40)
        self.send_header("ETag", f'"{hashlib.sha256(data).hexdigest()}"')
        self.send_header("Content-Length", str(len(data) - start))
        self.end_headers()
        return path.name, data[start:]

    def do_GET(self):
        name, data = self.do_HEAD()
        self.server.sent.append(name)
        if action := self.server.halfway.pop(name, None):
            self.wfile.write(data[: len(data) // 2])
            action()
        else:
            self.wfile.write(data)

    def log_message(self, *_):
        pass


class Hub(ThreadingHTTPServer):
    def __init__(self, root, tokenizer):
        super().__init__(("127.0.0.1", 0), Handler)
        self.root, self.tokenizer = root, tokenizer
        self.sent, self.halfway = [], {}  # halfway: what to do, once, in place of sending a file's second half

    def stock(self, vocab_size, train=3, val=2):
        top = self.root / REPOSITORIES[vocab_size] / "datasets"
        (shards := top / f"datasets/fineweb10B_sp{vocab_size}").mkdir(parents=True)
        (top / "tokenizers").mkdir()
        (top / f"tokenizers/fineweb_{vocab_size}_bpe.model").write_bytes(self.tokenizer)
        (top / "manifest.json").write_bytes(manifest(vocab_size, train, val))
        for split, count, token in ("train", train, 10), ("val", val, 200):
            for number in range(count):
                write_shard(shards / f"fineweb_{split}_{number:06d}.bin", [token + number] * TOKENS)
        return top

    def stock_caseops(self, train=3):
        """It has no manifest."""
        top = self.root / CASEOPS_REPOSITORY / "datasets"
        (shards := top / f"datasets/fineweb10B_sp8192_{elt.CASEOPS_VARIANT}").mkdir(parents=True)
        (top / "tokenizers").mkdir()
        tokenizer = elt.train_tokenizer(["The Cat"], 300, caseops=True)
        (top / f"tokenizers/fineweb_8192_bpe_{elt.CASEOPS_VARIANT}.model").write_bytes(tokenizer.proto)
        for split, count, token in ("train", train, 10), ("val", 2, 200), ("val_bytes", 2, 3):
            for number in range(count):
                write_shard(shards / f"fineweb_{split}_{number:06d}.bin", [token + number] * TOKENS)
        return shards

    def shards_sent(self):
        names, self.sent = self.sent, []
        return [name.removeprefix("fineweb_").removesuffix(".bin") for name in names if name.endswith(".bin")]


@pytest.fixture
def hub(tmp_path, data, monkeypatch):
    """The stand-in, with a checkout that holds only the downloader as the working directory."""
    (tmp_path / "checkout/data").mkdir(parents=True)
    shutil.copy(ROOT / "data/download_fineweb.py", tmp_path / "checkout/data")
    monkeypatch.chdir(tmp_path / "checkout")
    with Hub(tmp_path / "hub", (data / "tokenizer.model").read_bytes()) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def start(port, **settings):
    """No proxy, token or setting of the shell reaches the downloader. By default it fetches the plain sp8192."""
    settings = {"VOCAB_SIZE": 8192} | settings
    env = {name: os.environ[name] for name in ("PATH", "LD_LIBRARY_PATH", "PYTHONPATH") if name in os.environ}
    env |= {"HF_ENDPOINT": f"http://127.0.0.1:{port}", "HF_HOME": str(Path("../hf").resolve()), "no_proxy": "*"}
    env |= {"HF_HUB_DISABLE_TELEMETRY": "1", **{name: str(value) for name, value in settings.items()}}
    command = [sys.executable, "data/download_fineweb.py"]
    return subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def finish(process, status=0):
    output = process.communicate()[0]
    assert process.returncode == status and "Traceback" not in output, output
    return output


def download(hub, status=0, **settings):
    return finish(start(hub.server_port, **settings), status)


def corpus(vocab_size):
    """The dataset as a run finds it. The stand-in's tokenizer is smaller than its name says."""
    return elt.load_corpus(tiny_config(data_path=f"data/datasets/fineweb10B_sp{vocab_size}", vocab_size=0))


def tokens(stream):
    return stream.read(0, len(stream))[::TOKENS].tolist()


def corpus_of_golf(**knobs):
    folder = elt.data_folder(elt.load_config({"PRESET": "golf", **knobs}))
    return elt.load_corpus(tiny_config(data_path=str(folder), vocab_size=0))


def test_the_default_is_80_shards_of_caseops_where_golf_looks_for_them(hub):
    hub.stock_caseops(train=81)
    output = download(hub, VOCAB_SIZE="", CASEOPS_ENABLED="", TRAIN_SHARDS="", MATCHED_FINEWEB_REPO_ID="")
    found = corpus_of_golf()
    assert (tokens(found.train), tokens(found.val)) == (list(range(10, 90)), [200, 201])
    assert found.tokenizer.folds_case and tokens(found.listed_bytes) == [3, 4]
    assert "[84/84]" in output and "40,000 training and 1,000 validation tokens" in output and "warning" not in output
    assert len(list(Path("..").glob("[ch]*/**/*.bin"))) == 85 + 84  # the hub's and ours: no cache holds a third copy


@pytest.mark.parametrize("settings", [{"VOCAB_SIZE": 8192}, {"VOCAB_SIZE": "", "CASEOPS_ENABLED": 0}])
def test_a_named_vocabulary_or_no_caseops_gives_the_plain_variant(hub, settings):
    hub.stock(8192)
    download(hub, **settings)
    assert corpus_of_golf().tokenizer.proto == hub.tokenizer


def test_caseops_needs_neither_a_sound_manifest_nor_byte_counts_and_follows_data_dir(hub):
    shards = hub.stock_caseops()
    (shards.parents[1] / "manifest.json").write_text("<html>")
    for path in shards.glob("*_bytes_*"):
        path.unlink()
    assert f"{CASEOPS_REPOSITORY} has 3" in download(hub, 1, CASEOPS_ENABLED=1, TRAIN_SHARDS=4)
    download(hub, CASEOPS_ENABLED=1, DATA_DIR="disk")
    found = corpus_of_golf(DATA_DIR="disk")
    assert (tokens(found.train), tokens(found.val), found.listed_bytes) == ([10, 11, 12], [200, 201], None)
    assert os.listdir("data") == ["download_fineweb.py"]


def test_a_second_download_fetches_only_what_is_missing_or_damaged(hub):
    hub.stock(1024)
    download(hub, VOCAB_SIZE=1024, TRAIN_SHARDS=2)
    assert hub.shards_sent() == ["train_000000", "train_000001", "val_000000", "val_000001"]
    os.truncate("data/datasets/fineweb10B_sp1024/fineweb_val_000000.bin", 1100)
    download(hub, VOCAB_SIZE=1024)
    assert hub.shards_sent() == ["train_000002", "val_000000"]
    assert tokens(corpus(1024).val) == [200, 201]


def test_a_download_killed_in_the_validation_split_shows_none_of_it_and_resumes(hub):
    hub.stock(8192)
    hub.halfway["fineweb_val_000001.bin"] = lambda: process.kill()
    finish(process := start(hub.server_port), -9)
    with pytest.raises(elt.UserError, match=r"holds no \*_val_\*.bin.*make data"):
        corpus(8192)
    hub.shards_sent()
    download(hub)
    assert hub.shards_sent() == ["val_000001"]
    assert tokens(corpus(8192).val) == [200, 201]
    assert not list(Path("data").rglob("*.incomplete"))


def test_a_split_that_is_half_moved_into_place_stops_a_run(hub, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "data")
    from download_fineweb import publish

    shards = hub.stock(8192) / "datasets/fineweb10B_sp8192"
    download(hub)
    for path in (folder := Path("data/datasets/fineweb10B_sp8192")).glob("*_val_*"):
        path.unlink()
    with pytest.raises(FileNotFoundError):
        publish([shards / "fineweb_val_000000.bin", Path("lost/fineweb_val_000001.bin")], folder)
    with pytest.raises(elt.UserError, match="val_000001"):
        corpus(8192)


def test_a_dropped_connection_is_taken_up_again(hub):
    hub.stock(8192)
    hub.halfway["fineweb_train_000001.bin"] = lambda: None
    download(hub)
    assert tokens(corpus(8192).train) == [10, 11, 12]


def test_two_downloads_at_once_fetch_each_shard_once(hub):
    hub.stock(8192)
    for process in [start(hub.server_port), start(hub.server_port)]:
        finish(process)
    assert len(hub.shards_sent()) == 5


@pytest.mark.parametrize(("content", "message"), [(None, "HTTP 404"), (b"<html>", "no whole token shard")])
def test_a_missing_or_foreign_validation_shard_leaves_no_split(hub, content, message):
    shard = hub.stock(8192) / "datasets/fineweb10B_sp8192/fineweb_val_000001.bin"
    shard.write_bytes(content) if content else shard.unlink()
    error = download(hub, 1).splitlines()[-1]
    assert shard.name in error and message in error
    assert not list(Path("data/datasets").glob("*/*_val_*.bin"))


@pytest.mark.parametrize("file", ["tokenizers/fineweb_8192_bpe.model", "manifest.json"])
def test_shards_of_another_export_are_not_mixed_in(hub, file):
    other = shutil.copytree(hub.stock(8192), hub.root / "some/other/datasets")
    (other / file).write_bytes(manifest(8192, 4, 2))
    download(hub, TRAIN_SHARDS=1)
    assert f"{Path(file).name} differs from that of some/other" in download(
        hub, 1, MATCHED_FINEWEB_REPO_ID="some/other"
    )
    assert tokens(corpus(8192).train) == [10] and corpus(8192).tokenizer.proto == hub.tokenizer


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"VOCAB_SIZE": 4096}, "VOCAB_SIZE=4096: choose 1024 or 8192"),
        ({"VOCAB_SIZE": 1024, "CASEOPS_ENABLED": 1}, "VOCAB_SIZE=1024 with CASEOPS_ENABLED=1: choose 8192"),
        ({"CASEOPS_ENABLED": "yes"}, "give 0 or 1"),
        ({"TRAIN_SHARDS": -1}, "TRAIN_SHARDS='-1' cannot be read"),
        ({"TRAIN_SHARDS": 4}, "TRAIN_SHARDS=4, but kevclark/parameter-golf has 3"),
        ({"MATCHED_FINEWEB_REPO_ID": "no/such"}, "HTTP 404. Check MATCHED_FINEWEB_REPO_ID"),
        ({"MATCHED_FINEWEB_REPO_ID": REPOSITORIES[8192], "VOCAB_SIZE": 1024}, "only fineweb10B_sp8192"),
    ],
)
def test_a_wrong_setting_is_named_and_nothing_is_written(hub, settings, message):
    hub.stock(8192)
    assert message in download(hub, 1, **settings)
    assert os.listdir("data") == ["download_fineweb.py"]


def test_an_unreachable_hub_is_reported_without_a_retry(hub):
    with socket.create_server(("127.0.0.1", 0)) as closed:
        port = closed.getsockname()[1]
    [line] = finish(start(port), 1).splitlines()
    assert line.startswith(f"error: cannot reach kevclark/parameter-golf on the hub at http://127.0.0.1:{port}")
    assert os.listdir("data") == ["download_fineweb.py"]


@pytest.mark.skipif(not REAL_MANIFEST.exists(), reason="no copy of the real manifest")
def test_the_real_manifest(hub):
    shutil.copyfile(REAL_MANIFEST, hub.stock(1024) / "manifest.json")
    output = download(hub, VOCAB_SIZE=1024, TRAIN_SHARDS=2)
    assert (tokens(corpus(1024).train), tokens(corpus(1024).val)) == ([10, 11], [200])
    assert "and 500 validation tokens" in output
    assert "has 195" in download(hub, 1, VOCAB_SIZE=1024, TRAIN_SHARDS=196)


@pytest.mark.parametrize("name", ["fineweb_val_000000.bin", "fineweb_val_000002.bin"])
def test_a_validation_shard_from_elsewhere_is_refused_and_kept(hub, name):
    hub.stock(8192)
    (folder := Path("data/datasets/fineweb10B_sp8192")).mkdir(parents=True)
    write_shard(folder / name, [5] * 10)
    (folder / "manifest.json.partial").write_text("mine")
    assert f"{name} is not in the validation split" in download(hub, status=1)
    assert (folder / name).exists() and (folder / "manifest.json.partial").read_text() == "mine"
