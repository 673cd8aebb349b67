"""Download the challenge's FineWeb shards and tokenizer into data/datasets and data/tokenizers.

Settings are environment variables:

    VOCAB_SIZE               8192 (the default, which PRESET=golf needs) or 1024
    TRAIN_SHARDS             training shards of 200 MB each; by default 80
    MATCHED_FINEWEB_REPO_ID  the Hugging Face dataset repository; by default the one with that vocabulary

The same command goes on after an interruption, or adds shards. The validation split comes last and all at once, and
no run starts without it, so an interrupted download never passes for a whole one.
"""

from __future__ import annotations

import fcntl
import json
import os
import shutil
import struct
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import constants, get_hf_file_metadata, hf_hub_download, hf_hub_url

REPOSITORIES = {1024: "willdepueoai/parameter-golf", 8192: "kevclark/parameter-golf"}
DEFAULT_VOCAB_SIZE, DEFAULT_TRAIN_SHARDS = 8192, 80
MANIFEST = "datasets/manifest.json"
FIRST_ANSWER_SECONDS = 5
SHARD_HEADER_BYTES, SHARD_OPENING = 1024, struct.pack("<2i", 20240520, 1)  # train_elt has these, behind importing torch


class DownloadError(Exception):
    """A problem that is shown as its message, with no traceback."""


@contextmanager
def explained(task: str) -> Iterator[None]:
    """Turn a failure of huggingface_hub, whose exceptions change with its HTTP library, into a message."""
    try:
        yield
    except Exception as error:
        status = getattr(getattr(error, "response", None), "status_code", None)
        if status in (401, 403, 404):
            advice = f"HTTP {status}. Check MATCHED_FINEWEB_REPO_ID, and HF_TOKEN if the repository is private"
        else:
            cause = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
            advice = f"{cause}. Once that is mended, the same command goes on from here"
        raise DownloadError(f"cannot {task}: {advice}") from None


@dataclass(frozen=True)
class Repository:
    name: str
    commit: str | None  # every file comes from this one

    @staticmethod
    def reach(name: str) -> Repository:
        """Ask once and briefly: a download would retry for minutes before it admitted that there is no network."""
        with explained(f"reach {name} on the hub at {constants.ENDPOINT}"):
            url = hf_hub_url(name, MANIFEST, repo_type="dataset")
            return Repository(name, get_hf_file_metadata(url, timeout=FIRST_ANSWER_SECONDS).commit_hash)

    def fetch(self, remote: str, staging: Path) -> Path:
        """Download to a folder and not to the hub's cache, which would keep a second copy."""
        with explained(f"download {remote} from {self.name}"):
            return Path(
                hf_hub_download(self.name, remote, repo_type="dataset", revision=self.commit, local_dir=staging)
            )

    def read(self, remote: str) -> bytes:
        with tempfile.TemporaryDirectory() as staging:
            return self.fetch(remote, Path(staging)).read_bytes()


@dataclass(frozen=True)
class Variant:
    """What a manifest says of one dataset."""

    name: str
    tokenizer: str
    train_shards: int
    val_shards: int
    val_tokens: int

    @staticmethod
    def parse(manifest: bytes, name: str, source: object) -> Variant:
        try:
            listed: Any = json.loads(manifest)
            datasets = {dataset["name"]: dataset for dataset in listed["datasets"]}
            if name not in datasets:
                raise DownloadError(f"{source} has no {name}, only {', '.join(datasets)}: "
                                    "change VOCAB_SIZE or MATCHED_FINEWEB_REPO_ID")  # fmt: skip
            models = {tokenizer["name"]: tokenizer.get("model_path") for tokenizer in listed["tokenizers"]}
            stats, model = datasets[name]["stats"], Path(models[datasets[name]["tokenizer_name"]]).name
            return Variant(name, model, int(stats["files_train"]), int(stats["files_val"]), stats.get("tokens_val", 0))
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise DownloadError(f"the manifest of {source} cannot be understood: {error!r}") from None


def whole_number(env: Mapping[str, str], name: str) -> int | None:
    text = env.get(name, "").strip()
    if text and not text.isdecimal():
        raise DownloadError(f"{name}={text!r} cannot be read: give a whole number")
    return int(text) if text else None


def shard_tokens(path: Path) -> int | None:
    """The tokens in a shard, or None if it is missing, foreign or cut short."""
    if not path.is_file():
        return None
    with path.open("rb") as file:
        header = file.read(12)
    tokens = int.from_bytes(header[8:], "little")
    return tokens if header[:8] == SHARD_OPENING and path.stat().st_size == SHARD_HEADER_BYTES + 2 * tokens else None


def write_whole(path: Path, data: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(path.name + ".partial")
    partial.write_bytes(data)
    partial.replace(path)


def keep_description(repository: Repository, variant: Variant, manifest: bytes, folder: Path, model: Path) -> None:
    """Store the manifest and the tokenizer. Shards of two exports must not mix: their names and sizes are the same."""
    tokenizer, kept = repository.read(f"datasets/tokenizers/{variant.tokenizer}"), folder / "manifest.json"
    differs = {
        model: model.exists() and model.read_bytes() != tokenizer,
        kept: kept.exists() and Variant.parse(kept.read_bytes(), variant.name, kept) != variant,
    }
    for path in filter(differs.get, differs):
        raise DownloadError(f"{path} differs from that of {repository.name}: set MATCHED_FINEWEB_REPO_ID to the "
                            f"repository that it came from, or move {folder} and {model} away")  # fmt: skip
    write_whole(model, tokenizer)
    write_whole(kept, manifest)


def missing_shards(folder: Path, split: str, count: int) -> list[str]:
    names = (f"fineweb_{split}_{number:06d}.bin" for number in range(count))
    return [name for name in names if shard_tokens(folder / name) is None]


def publish(shards: Sequence[Path], folder: Path) -> None:
    """Move shards into the dataset as one. Until the last arrives, an empty file in its place stops any run."""
    if len(shards) > 1:
        (folder / shards[-1].name).touch()
    for shard in shards:
        shard.replace(folder / shard.name)


def fetch_shards(repository: Repository, variant: Variant, train_shards: int, folder: Path) -> None:
    staging = folder / ".download"  # on the dataset's own disk, where a run's patterns do not look
    train, val = missing_shards(folder, "train", train_shards), missing_shards(folder, "val", variant.val_shards)
    names = train + val

    def fetch(name: str) -> Path:
        print(f"[{names.index(name) + 1}/{len(names)}] {name}", flush=True)
        path = repository.fetch(f"datasets/datasets/{variant.name}/{name}", staging)
        if shard_tokens(path) is None:
            path.unlink()
            raise DownloadError(f"{name} from {repository.name} is no whole token shard")
        return path

    for name in train:
        publish([fetch(name)], folder)
    publish([fetch(name) for name in val], folder)
    shutil.rmtree(staging, ignore_errors=True)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Nodes that share a disk take turns, and the later ones find the work done."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / ".lock").open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            print(f"waiting for another download into {folder}", flush=True)
            fcntl.flock(file, fcntl.LOCK_EX)
        yield


def download(env: Mapping[str, str], root: Path) -> None:
    vocab_size, asked = whole_number(env, "VOCAB_SIZE") or DEFAULT_VOCAB_SIZE, whole_number(env, "TRAIN_SHARDS")
    if not (source := env.get("MATCHED_FINEWEB_REPO_ID") or REPOSITORIES.get(vocab_size)):
        raise DownloadError(f"VOCAB_SIZE={vocab_size}: choose 1024 or 8192, or set MATCHED_FINEWEB_REPO_ID")
    repository = Repository.reach(source)
    manifest = repository.read(MANIFEST)
    variant = Variant.parse(manifest, f"fineweb10B_sp{vocab_size}", source)
    train_shards = min(DEFAULT_TRAIN_SHARDS, variant.train_shards) if asked is None else asked
    if train_shards > variant.train_shards:
        raise DownloadError(f"TRAIN_SHARDS={asked}, but {source} has {variant.train_shards}: lower it")
    folder = root / "datasets" / variant.name
    print(f"{variant.name} from {source}: {train_shards} training shards and the validation split", flush=True)
    with locked(folder):
        keep_description(repository, variant, manifest, folder, root / "tokenizers" / f"fineweb_{vocab_size}_bpe.model")
        fetch_shards(repository, variant, train_shards, folder)
    train, val = (sum(shard_tokens(p) or 0 for p in folder.glob(f"*_{split}_*.bin")) for split in ("train", "val"))
    if variant.val_tokens not in (0, val):
        print(f"warning: the manifest lists {variant.val_tokens:,} validation tokens, not {val:,}", file=sys.stderr)
    print(f"{folder} holds {train:,} training and {val:,} validation tokens")


def main() -> None:
    if sys.argv[1:]:
        print(__doc__)
        sys.exit(0 if sys.argv[1] in ("-h", "--help") else 2)
    try:
        download(os.environ, Path(__file__).absolute().parent)
    except (DownloadError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        print("interrupted; the same command goes on from here", file=sys.stderr)
        sys.exit(130)


if __name__ == "__main__":
    main()
