"""Download the challenge's FineWeb shards and tokenizer into data/datasets and data/tokenizers.

Settings are environment variables:

    VOCAB_SIZE               8192 (the default) or 1024
    CASEOPS_ENABLED          1: the CaseOps variant, which is best for PRESET=golf; 0: the plain one. By default 1,
                             unless you name a VOCAB_SIZE or another repository
    TRAIN_SHARDS             training shards of 200 MB each; by default 80
    MATCHED_FINEWEB_REPO_ID  the Hugging Face dataset repository; by default the one with that variant
    DATA_DIR                 where datasets/ and tokenizers/ go; by default data

The same command goes on after an interruption, or adds shards. The validation split comes last and all at once, and
no run starts without it, so an interrupted download never passes for a whole one.
"""

from __future__ import annotations

import bisect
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
CASEOPS_REPOSITORIES = {8192: "romeerp/parameter-golf-caseops-v1"}
CASEOPS_SUFFIX = "_lossless_caps_caseops_v1_reserved"
DEFAULT_VOCAB_SIZE = 8192
DEFAULT_TRAIN_SHARDS = 80
MOST_SHARDS = 4096
BYTE_COUNTS = "val_bytes"  # named like a split; they give each validation token's bytes before normalisation
MANIFEST = "datasets/manifest.json"
FIRST_ANSWER_SECONDS = 5
SHARD_HEADER_BYTES = 1024  # train_elt has this and the next, behind importing torch
SHARD_OPENING = struct.pack("<2i", 20240520, 1)


class DownloadError(Exception):
    """A problem that is shown as its message, with no traceback."""


def http_status(error: Exception) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


@contextmanager
def explained(task: str) -> Iterator[None]:
    """Turn a failure of huggingface_hub, whose exceptions change with its HTTP library, into a message."""
    try:
        yield
    except Exception as error:
        status = http_status(error)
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
    def reach(name: str, remote: str) -> Repository:
        """Ask once and briefly: a download would retry for minutes before it admitted that there is no network."""
        with explained(f"reach {name} on the hub at {constants.ENDPOINT}"):
            url = hf_hub_url(name, remote, repo_type="dataset")
            return Repository(name, get_hf_file_metadata(url, timeout=FIRST_ANSWER_SECONDS).commit_hash)

    def size(self, remote: str) -> int | None:
        """A file's bytes, or None if it is not there."""
        url = hf_hub_url(self.name, remote, repo_type="dataset", revision=self.commit)
        with explained(f"look for {remote} in {self.name}"):
            try:
                return get_hf_file_metadata(url).size
            except Exception as error:
                if http_status(error) != 404:
                    raise
                return None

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
    val_tokens: int  # it tells two exports apart
    byte_count_files: int

    @staticmethod
    def parse(manifest: bytes, name: str, source: object) -> Variant:
        try:
            listed: Any = json.loads(manifest)
            datasets = {dataset["name"]: dataset for dataset in listed["datasets"]}
            if name not in datasets:
                advice = "change VOCAB_SIZE or MATCHED_FINEWEB_REPO_ID"
                raise DownloadError(f"{source} has no {name}, only {', '.join(datasets)}: {advice}")
            models = {tokenizer["name"]: tokenizer.get("model_path") for tokenizer in listed["tokenizers"]}
            stats = datasets[name]["stats"]
            return Variant(
                name,
                tokenizer=Path(models[datasets[name]["tokenizer_name"]]).name,
                train_shards=int(stats["files_train"]),
                val_shards=int(stats["files_val"]),
                val_tokens=stats.get("tokens_val", 0),
                byte_count_files=int(stats.get(f"files_{BYTE_COUNTS}", 0)),
            )
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise DownloadError(f"the manifest of {source} cannot be understood: {error!r}") from None


def shard_name(split: str, number: int) -> str:
    return f"fineweb_{split}_{number:06d}.bin"


def count_shards(repository: Repository, dataset: str, split: str) -> int:
    """Shards are numbered from 0 without a gap."""

    def is_absent(number: int) -> bool:
        return repository.size(f"datasets/datasets/{dataset}/{shard_name(split, number)}") is None

    return bisect.bisect_left(range(MOST_SHARDS), True, key=is_absent)


def counted_manifest(repository: Repository, dataset: str, tokenizer: str) -> bytes:
    """A manifest made from the files that are there, since that of a CaseOps repository need not list them."""
    stats = {f"files_{split}": count_shards(repository, dataset, split) for split in ("train", "val", BYTE_COUNTS)}
    if not stats["files_val"]:
        raise DownloadError(f"{repository.name} has no validation split of {dataset}: check MATCHED_FINEWEB_REPO_ID")
    manifest = {
        "tokenizers": [{"name": tokenizer, "model_path": f"tokenizers/{tokenizer}"}],
        "datasets": [{"name": dataset, "tokenizer_name": tokenizer, "stats": stats}],
    }
    return json.dumps(manifest, indent=1).encode()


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


def shards_in(folder: Path, split: str) -> list[Path]:
    return sorted(folder.glob(f"*_{split}_[0-9]*.bin"))


def write_whole(path: Path, data: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".elt-", dir=path.parent) as staging:
        written = Path(staging, path.name)
        written.write_bytes(data)
        written.replace(path)


def keep_description(repository: Repository, variant: Variant, manifest: bytes, folder: Path, model: Path) -> None:
    """Store the manifest and the tokenizer. Shards of two exports must not mix: their names and sizes are the same."""
    tokenizer = repository.read(f"datasets/tokenizers/{variant.tokenizer}")
    kept = folder / "manifest.json"
    advice = f"set MATCHED_FINEWEB_REPO_ID to the repository that it came from, or move {folder} and {model} away"
    if model.exists() and model.read_bytes() != tokenizer:
        raise DownloadError(f"{model} differs from that of {repository.name}: {advice}")
    if kept.exists() and Variant.parse(kept.read_bytes(), variant.name, kept) != variant:
        raise DownloadError(f"{kept} differs from that of {repository.name}: {advice}")
    write_whole(model, tokenizer)
    write_whole(kept, manifest)


def check_validation(repository: Repository, variant: Variant, folder: Path) -> None:
    """A run scores every validation shard in the folder, so one that is not the repository's would change the score."""
    for path in shards_in(folder, "val"):
        is_whole = shard_tokens(path) is not None  # the others are fetched again
        if is_whole and repository.size(f"datasets/datasets/{variant.name}/{path.name}") != path.stat().st_size:
            raise DownloadError(f"{path} is not in the validation split of {repository.name}: move it away")


def missing_shards(folder: Path, split: str, count: int) -> list[str]:
    names = (shard_name(split, number) for number in range(count))
    return [name for name in names if shard_tokens(folder / name) is None]


def publish(shards: Sequence[Path], folder: Path) -> None:
    """Move shards into the dataset as one. Until the last arrives, an empty file in its place stops any run."""
    if len(shards) > 1:
        (folder / shards[-1].name).touch()
    for shard in shards:
        shard.replace(folder / shard.name)


def fetch_shards(repository: Repository, variant: Variant, train_shards: int, folder: Path) -> None:
    staging = folder / ".download"  # on the dataset's own disk, where a run's patterns do not look
    train = missing_shards(folder, "train", train_shards)
    val = missing_shards(folder, BYTE_COUNTS, variant.byte_count_files)
    val += missing_shards(folder, "val", variant.val_shards)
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


def wants_caseops(env: Mapping[str, str]) -> bool:
    text = env.get("CASEOPS_ENABLED", "").strip() or "auto"
    if text not in ("0", "1", "auto"):
        raise DownloadError(f"CASEOPS_ENABLED={text!r} cannot be read: give 0 or 1")
    if text != "auto":
        return text == "1"
    if source := env.get("MATCHED_FINEWEB_REPO_ID"):
        return source in CASEOPS_REPOSITORIES.values()
    return whole_number(env, "VOCAB_SIZE") is None


def source_of(env: Mapping[str, str], vocab_size: int, caseops: bool) -> str:
    known = CASEOPS_REPOSITORIES if caseops else REPOSITORIES
    if source := env.get("MATCHED_FINEWEB_REPO_ID") or known.get(vocab_size):
        return source
    asked = f"VOCAB_SIZE={vocab_size}" + (" with CASEOPS_ENABLED=1" if caseops else "")
    raise DownloadError(f"{asked}: choose {' or '.join(map(str, known))}, or set MATCHED_FINEWEB_REPO_ID")


def tokens_in(folder: Path, split: str) -> int:
    return sum(shard_tokens(path) or 0 for path in shards_in(folder, split))


def download(env: Mapping[str, str], root: Path) -> None:
    vocab_size = whole_number(env, "VOCAB_SIZE") or DEFAULT_VOCAB_SIZE
    asked = whole_number(env, "TRAIN_SHARDS")
    caseops = wants_caseops(env)
    source = source_of(env, vocab_size, caseops)
    suffix = CASEOPS_SUFFIX if caseops else ""
    dataset = f"fineweb10B_sp{vocab_size}{suffix}"
    tokenizer = f"fineweb_{vocab_size}_bpe{suffix}.model"

    repository = Repository.reach(source, f"datasets/tokenizers/{tokenizer}" if caseops else MANIFEST)
    manifest = counted_manifest(repository, dataset, tokenizer) if caseops else repository.read(MANIFEST)
    variant = Variant.parse(manifest, dataset, source)
    train_shards = min(DEFAULT_TRAIN_SHARDS, variant.train_shards) if asked is None else asked
    if train_shards > variant.train_shards:
        raise DownloadError(f"TRAIN_SHARDS={asked}, but {source} has {variant.train_shards}: lower it")
    folder = root / "datasets" / variant.name
    print(f"{variant.name} from {source}: {train_shards} training shards and the validation split", flush=True)
    with locked(folder):
        keep_description(repository, variant, manifest, folder, root / "tokenizers" / tokenizer)
        check_validation(repository, variant, folder)
        fetch_shards(repository, variant, train_shards, folder)
    val = tokens_in(folder, "val")
    print(f"{folder} holds {tokens_in(folder, 'train'):,} training and {val:,} validation tokens")


def main() -> None:
    if sys.argv[1:]:
        print(__doc__)
        sys.exit(0 if sys.argv[1] in ("-h", "--help") else 2)
    try:
        download(os.environ, Path(os.environ.get("DATA_DIR") or Path(__file__).absolute().parent))
    except (DownloadError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        print("interrupted; the same command goes on from here", file=sys.stderr)
        sys.exit(130)


if __name__ == "__main__":
    main()
