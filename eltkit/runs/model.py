"""Opening the model of a run or a record with the installed script."""

from __future__ import annotations

import dataclasses
import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from eltkit.runs.folder import MODEL, TOKENIZER, folder_of, is_record, read_settings

if TYPE_CHECKING:
    from train_elt import Config, Model, Tokenizer


@dataclass(frozen=True)
class Run:
    """What every command needs of a run: config.json, tokenizer.model and model.elt."""

    folder: Path
    cfg: Config
    tokenizer: Tokenizer
    model: Model  # float32, on the CPU
    model_sha256: str


def stored_config(folder: Path) -> Config:
    """The settings of a run or a record, as the installed script spells them."""
    from train_elt import config_from_json

    return config_from_json(read_settings(folder))


def open_tokenizer(folder: Path, cfg: Config) -> Tokenizer:
    from train_elt import Tokenizer, find_tokenizer, read_file, require

    path = folder / TOKENIZER
    if is_record(folder) and not path.exists():  # a record leaves out the challenge's tokenizers
        path = find_tokenizer(dataclasses.replace(cfg, data_dir="data", data_path="", tokenizer_path=""))
        fetch = f"make data VOCAB_SIZE={cfg.vocab_size} CASEOPS_ENABLED={cfg.caseops_enabled} TRAIN_SHARDS=0"
        require(path.exists(), f"{folder} needs the challenge's tokenizer, {path}: run `{fetch}`")
    return Tokenizer(read_file(path, "the tokenizer"), str(path))


def open_run(path: Path | str) -> Run:
    """The model of a finished run, or of a record."""
    from train_elt import open_model, read_file, require

    folder = folder_of(Path(path))
    require((folder / MODEL).is_file(), f"{folder} holds no {MODEL}: name the folder of a finished run")
    blob = read_file(folder / MODEL, "the artifact")
    cfg = stored_config(folder)
    tokenizer = open_tokenizer(folder, cfg)
    model = open_model(blob, cfg, tokenizer)
    cfg = dataclasses.replace(cfg, **dataclasses.asdict(model.shape))
    return Run(folder, cfg, tokenizer, model, hashlib.sha256(blob).hexdigest())
