"""Opening the model of a run or a record with a script that computes it: the installed one, or on request its own."""

from __future__ import annotations

import dataclasses
import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from eltkit.artifact import is_fingerprinted
from eltkit.errors import require, user_error
from eltkit.runs import released
from eltkit.runs.folder import CONFIG, MODEL, TOKENIZER, folder_of, is_adapter, is_record, read_figures, read_settings
from eltkit.scripts import Script, load_script, require_drivable, script_of

if TYPE_CHECKING:
    from train_elt import Config, Model, Tokenizer

RUN_SCRIPT = "run_script.py"
RECORD_SCRIPT = "train_elt.py"


@dataclass(frozen=True)
class Run:
    """What every command needs of a run: config.json, tokenizer.model and model.elt."""

    folder: Path
    cfg: Config
    tokenizer: Tokenizer
    model: Model  # float32, on the CPU
    model_sha256: str

    @property
    def script(self) -> Script:
        return script_of(self.model)


def add_run_script(parser: Any) -> None:
    text = "run the code in the folder, which you trust: an edited model needs its own script"
    parser.add_argument("--run-script", action="store_true", help=text)


def kept_script(folder: Path) -> Path:
    return folder / (RECORD_SCRIPT if is_record(folder) else RUN_SCRIPT)


def is_drivable(folder: Path) -> bool:
    """Whether the folder keeps a script that the kit can use. A record of version 0.1.0 keeps one that it cannot."""
    is_old_record = is_record(folder) and not is_fingerprinted((folder / MODEL).read_bytes())
    return kept_script(folder).is_file() and not is_old_record


def script_for(folder: Path, run_script: bool) -> Script:
    import train_elt

    if not (run_script and is_drivable(folder)):
        return train_elt
    script = load_script(kept_script(folder))
    require_drivable(script, kept_script(folder))
    return script


def other_model(folder: Path, sign: str, run_script: bool) -> Exception:
    """The refusal of an intact model, with the way to get it."""
    kept = kept_script(folder)
    if not is_drivable(folder):
        advice = (
            "The folder keeps no script that this version can drive. Give a copy of today's train_elt.py the same "
            f"model, score it into a new folder with ARTIFACT={folder / MODEL}, and open that with --run-script"
        )
    elif run_script:
        return user_error(f"{kept} does not compute the model beside it, as {sign}: restore the script that trained it")
    else:
        advice = f"If you trust the folder, add --run-script (run_script=True in Python), which runs the code in {kept}"
    return user_error(f"{folder} holds another model than the installed script's, as {sign}. {advice}")


def sign_in_config(script: Script, folder: Path, cfg: Config) -> str | None:
    """What shows that a run began with another model than a script's. None if it noted no fingerprint."""
    stored = (read_figures(folder / CONFIG) or {}).get("fingerprint")
    if stored is None:
        return None
    return "" if script.has_fingerprint(cfg.alone(), str(stored)) else "its fingerprint differs"


def sign_without_fingerprint(folder: Path, cfg: Config, model: Model) -> str:
    """What shows that an artifact of version 0.1.0 holds another model than the one that it was loaded into."""
    if (sign := sign_in_config(script_of(model), folder, cfg)) is not None:  # a later version scored it
        return sign
    return released.sign_in_scripts(kept_script(folder)) or released.sign_in_scores(folder, cfg, model)


def stored_config(folder: Path) -> Config:
    """The settings of a run or a record, as the installed script spells them."""
    from train_elt import config_from_json

    return config_from_json(read_settings(folder))


def open_tokenizer(script: Script, folder: Path, cfg: Config) -> Tokenizer:
    from train_elt import find_tokenizer, read_file

    path = folder / TOKENIZER
    if is_record(folder) and not path.exists():  # a record leaves out the challenge's tokenizers
        path = find_tokenizer(dataclasses.replace(cfg, data_dir="data", data_path="", tokenizer_path=""))
        fetch = f"make data VOCAB_SIZE={cfg.vocab_size} CASEOPS_ENABLED={cfg.caseops_enabled} TRAIN_SHARDS=0"
        require(path.exists(), f"{folder} needs the challenge's tokenizer, {path}: run `{fetch}`")
    return script.Tokenizer(read_file(path, "the tokenizer"), str(path))


def open_run(path: Path | str, run_script: bool = False) -> Run:
    """The model of a finished run, or of a record. `run_script` RUNS the script that the folder keeps."""
    from train_elt import read_file, read_prefix

    folder = folder_of(Path(path))
    takers = "`elt finetune`, `elt sample` and `elt export` take those, and this command does not"
    require(not is_adapter(folder), f"{folder} holds adapters for a Hugging Face model, and no {MODEL}: {takers}")
    require((folder / MODEL).is_file(), f"{folder} holds no {MODEL}: name the folder of a finished run")
    blob = read_file(folder / MODEL, "the artifact")
    read_prefix(blob)  # damage is named before any script is chosen
    script = script_for(folder, run_script)
    cfg = script.config_from_json(read_settings(folder))
    tokenizer = open_tokenizer(script, folder, cfg)
    try:
        model = script.open_model(blob, cfg, tokenizer)
    except script.OtherModel as error:
        raise other_model(folder, error.sign, run_script) from None
    cfg = dataclasses.replace(cfg, **dataclasses.asdict(model.shape))
    if not is_fingerprinted(blob) and (sign := sign_without_fingerprint(folder, cfg, model)):
        raise other_model(folder, sign, run_script)
    return Run(folder, cfg, tokenizer, model, hashlib.sha256(blob).hexdigest())
