"""The data behind a record, and running a script on it so that no path of this machine reaches a log."""

import dataclasses
import importlib.metadata
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from eltkit.records.submission import FINEWEB_LEAST_BYTES, MOST_RANKS, sha256
from eltkit.runs import launch
from eltkit.runs.folder import TOKENIZER, Row, Submission
from train_elt import Config, Corpus, config_from_json, load_corpus, require, write_file

# The kinds of text that a record may be scored on.
DEMO = "demo"
FINEWEB = "fineweb"
FINEWEB_SAMPLE = "fineweb-sample"
OWN = "own"

# The challenge's tokenizers are other people's files, and `make data` fetches them, so a record never holds one.
CHALLENGE_TOKENIZERS = "4f5e8adb", "0518df93", "97754754"
# The tokens of the first 450 documents of FineWeb's sp1024 validation split, on which the CPU track is scored.
FINEWEB_SAMPLE_SHA256 = "d104676373100ae685d683a19928b35885d45c1a2eb2ad7f86c228c7019fc20b"
FINEWEB_SAMPLE_DOCUMENTS = 450
FINEWEB_SAMPLE_TARGETS = 504_572
CASEOPS_SUFFIX = "_lossless_caps_caseops_v1_reserved"


def has_caseops(config: Mapping[str, Any]) -> bool:
    """Of a record's stored settings. Those of version 0.1.0 lack the knob."""
    return config.get("caseops_enabled") == "1"


def fineweb_folder(vocab_size: int, caseops: bool) -> Path:
    """Where `make data` puts a variant, under the challenge's name for it."""
    return Path("data/datasets", f"fineweb10B_sp{vocab_size}{CASEOPS_SUFFIX if caseops else ''}")


@dataclass(frozen=True)
class Data:
    corpus: Corpus
    folder: Path | None  # None for the built-in corpus

    @staticmethod
    def open(cfg: Config) -> "Data":
        corpus = load_corpus(cfg)
        if cfg.data_path:
            return Data(corpus, Path(cfg.data_path))
        return Data(corpus, None if cfg.demo_bytes else Path(corpus.val.names[0]).parent)

    @staticmethod
    def of_record(
        record: Path, submission: Submission, folder: Path | None, tokenizer: Path | None, **more: Any
    ) -> "Data":
        if tokenizer is None and (record / TOKENIZER).exists():
            tokenizer = record / TOKENIZER
        cfg = config_from_json(submission["config"])
        if submission["data"]["kind"] != DEMO:  # so that, with no folder, FineWeb is found as a run finds it
            cfg = dataclasses.replace(cfg, demo_bytes=0)
        cfg = dataclasses.replace(cfg, data_path=str(folder or ""), tokenizer_path=str(tokenizer or ""), **more)
        return Data.open(cfg)

    def scored_sha256(self, targets: int) -> str:
        """A hash of the first targets alone, which a longer split with the same start shares."""
        return sha256(self.corpus.val.read(0, min(targets + 1, len(self.corpus.val))))

    def describe(self) -> dict[str, Any]:
        tokens = self.corpus.val.read(0, len(self.corpus.val))
        documents = int(np.count_nonzero(tokens == self.corpus.tokenizer.bos_id))
        facts = {"scored_sha256": sha256(tokens), "val_documents": documents}
        if self.folder is None:
            return dict(kind=DEMO, sympy=importlib.metadata.version("sympy"), **facts)
        tokenizer = self.corpus.tokenizer
        named = self.folder.resolve().name == fineweb_folder(tokenizer.size, tokenizer.folds_case).name
        if named and self.corpus.tokenizer.byte_counts(tokens).sum(dtype=np.int64) >= FINEWEB_LEAST_BYTES:
            return dict(kind=FINEWEB, train_shards=len(self.corpus.train.shards), **facts)
        return dict(kind=FINEWEB_SAMPLE if facts["scored_sha256"] == FINEWEB_SAMPLE_SHA256 else OWN, **facts)

    def link_into(self, work: Path) -> dict[str, str]:
        """Link the data into a working folder, and return the knobs that name it from there."""
        knobs = {"TOKENIZER_PATH": f"data-{TOKENIZER}"}
        write_file(work / knobs["TOKENIZER_PATH"], self.corpus.tokenizer.proto)
        if self.folder:
            link = work / "linked-data"
            if link.is_symlink():
                link.unlink()
            link.symlink_to(self.folder.resolve())
            knobs["DATA_PATH"] = link.name
        return knobs


def other_sympy(submission: Submission) -> str:
    """Why the built-in corpus may not be the record's, if there is a reason."""
    theirs = submission["data"].get("sympy")
    ours = importlib.metadata.version("sympy")
    return f"the built-in corpus was SymPy {theirs}, and {ours} is installed" if theirs not in (None, ours) else ""


def check_ranks(ranks: int) -> None:
    require(1 <= ranks <= MOST_RANKS, f"{ranks} ranks are impossible on one machine: give --ranks 1 to {MOST_RANKS}")


def run_seed(script: Path, work: Path, data: Data, knobs: Mapping[str, Any], ranks: int = 1, **options: Any) -> Row:
    """Run a script into work/seed{SEED}, with `launch`'s options. Only relative paths reach its log."""
    name = f"seed{knobs['SEED']}"
    knobs = {"VAL_MAX_TOKENS": 0, **knobs}  # a record scores the whole split, whatever its preset does
    return launch(Path(name), {**knobs, **data.link_into(work), "RUN_ID": name}, script, ranks, cwd=work, **options)
