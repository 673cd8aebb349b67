"""Opening a run's folder, and starting a run in a process of its own."""

from __future__ import annotations

import dataclasses
import json
import os
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import train_elt
from eltkit.records.submission import SUBMISSION, read_submission
from train_elt import (
    DATASETS,
    KNOBS,
    Config,
    Model,
    Tokenizer,
    UserError,
    config_from_json,
    load_model,
    read_config,
    read_file,
    require,
    sha256,
)

SCRIPT = Path(train_elt.__file__)


@dataclass(frozen=True)
class Run:
    """What every command needs of a run: config.json, tokenizer.model and model.elt."""

    folder: Path
    cfg: Config
    tokenizer: Tokenizer
    model: Model  # float32, on the CPU
    model_sha256: str


def is_record(folder: Path) -> bool:
    return (folder / SUBMISSION).exists()


def stored_config(folder: Path) -> Config:
    return config_from_json(read_submission(folder).get("config", {})) if is_record(folder) else read_config(folder)


def open_run(path: Path | str) -> Run:
    """The model of a finished run, or of a record."""
    folder = Path(path).parent if Path(path).name == "model.elt" else Path(path)
    require((folder / "model.elt").is_file(), f"{folder} holds no model.elt: name the folder of a finished run")
    blob = read_file(folder / "model.elt", "the artifact")
    cfg, path = stored_config(folder), folder / "tokenizer.model"
    if is_record(folder) and not path.exists():  # a record leaves out the challenge's tokenizers
        path = DATASETS.parent / "tokenizers" / f"fineweb_{cfg.vocab_size}_bpe.model"
        fetch = f"make data VOCAB_SIZE={cfg.vocab_size} TRAIN_SHARDS=0"
        require(path.exists(), f"{folder} needs the challenge's tokenizer, {path}: run `{fetch}`")
    tokenizer = Tokenizer(read_file(path, "the tokenizer"), str(path))
    model = load_model(blob, tokenizer.sha256)
    cfg = dataclasses.replace(cfg, **dataclasses.asdict(model.shape))
    return Run(folder, cfg, tokenizer, model, sha256(blob))


def clean_environment(knobs: Mapping[str, object]) -> dict[str, str]:
    """This process's environment with exactly these knobs set, so that none leaks in from the shell."""
    ours = {name.upper() for name in KNOBS}
    kept = {name: value for name, value in os.environ.items() if name not in ours}
    return kept | {name.upper(): train_elt.show(value) for name, value in knobs.items()}


def launch_command(script: Path = SCRIPT, ranks: int = 1) -> list[str]:
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc_per_node={ranks}"]
    return [sys.executable, *(torchrun if ranks > 1 else []), str(script)]


def launch(
    folder: Path, knobs: Mapping[str, object], script: Path = SCRIPT, ranks: int = 1, quiet: bool = False
) -> Any:
    """Run the script into a folder, or go on with the run that is there, and return its result.json."""
    env = clean_environment({**knobs, "OUT_DIR": folder, "RESUME": 1})
    status = subprocess.run(launch_command(script, ranks), env=env, stdout=subprocess.DEVNULL if quiet else None)
    if status.returncode:
        raise UserError(f"the run in {folder} ended with status {status.returncode}; the same command resumes it")
    return json.loads((folder / "result.json").read_bytes())


def parse_settings(settings: list[str]) -> dict[str, str]:
    """KNOB=VALUE words from a command line."""
    pairs = [setting.partition("=") for setting in settings]
    for name, equals, _ in pairs:
        require(equals and name.lower() in KNOBS, f"{name} is no KNOB=VALUE: `python -m train_elt --help` lists them")
    return {name.upper(): value for name, _, value in pairs}
