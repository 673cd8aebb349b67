"""The proof of causality that a run makes, made again on a record's artifact."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

import train_elt
from eltkit.artifact import is_fingerprinted
from eltkit.records.findings import OK, Finding
from eltkit.records.pages import artifact_run
from eltkit.records.submission import PACKED, SOURCE
from eltkit.runs import released
from eltkit.runs.folder import MODEL, Submission
from eltkit.scripts import Script, load_script
from train_elt import Config, Log, Model, OtherModel, UserError, config_from_json, prove_scoring, require


def was_never_proved(record: Path) -> bool:
    """A run proves its artifact before scoring it. Version 0.1.0 did not, so only its own model is known to hold."""
    return not is_fingerprinted((record / MODEL).read_bytes()) and released.is_edited(record / SOURCE)


def installed_model(record: Path) -> Model:
    """Raises OtherModel unless the installed script computes the record's model."""
    blob = (record / MODEL).read_bytes()
    if not is_fingerprinted(blob) and (sign := released.sign_in_scripts(record / SOURCE)):
        raise OtherModel(sign)
    return train_elt.load_model(blob)


def why_not_installed(record: Path) -> str:
    """Empty if the installed script computes the record's model."""
    try:
        installed_model(record)
    except OtherModel as error:
        advice = f"If you trust the record, add --run-script, which runs the code in {record}"
        return f"not checked: the record holds another model than the installed script's, as {error.sign}. {advice}"
    return ""


def own_model(script: Script, record: Path) -> Any:
    """In version 0.1.0, `logits` took no tokens. The proof needs nothing else that it lacked."""
    model = script.load_model((record / MODEL).read_bytes())
    if len(inspect.signature(model.logits).parameters) == 1:

        class TakingTokens(type(model)):  # type: ignore[misc]
            def logits(self, hidden: torch.Tensor, tokens: object = None) -> torch.Tensor:
                return super().logits(hidden)

        model.__class__ = TakingTokens
    return model


def prove(script: Script, model: Model, cfg: Config, targets: int) -> None:
    """Canonical pairs read only the present token, so any table may stand for the tokenizer's."""
    vocab = model.shape.vocab_size
    model.forbidden = (torch.arange(vocab) % 2 == 0).expand(vocab, vocab)
    cfg = dataclasses.replace(cfg, compile=False)
    if script is not train_elt:  # its own proof may be missing, or cut out. Only its own can follow its scorer, though
        prove_scoring(model, dataclasses.replace(cfg, ttt_enabled=False), targets, Log())
    if hasattr(script, "prove_scoring"):
        script.prove_scoring(model, cfg, targets, Log())


def check_causality(record: Path, submission: Submission, run_script: bool) -> Iterator[Finding]:
    if run_script:
        is_released = not is_fingerprinted((record / MODEL).read_bytes())  # whose packing renamed every function
        script = load_script(record / (SOURCE if is_released else PACKED))
        model = own_model(script, record)
    else:
        reason = why_not_installed(record)
        require(not reason, reason)
        script = train_elt
        model = installed_model(record)
    is_recent = hasattr(script, "prove_scoring")
    cfg = (script.config_from_json if is_recent else config_from_json)(submission["config"])
    try:
        prove(script, model, cfg, artifact_run(submission)["val_tokens"])
    except (RuntimeError, IndexError) as error:
        raise UserError(f"not checked: the model fails on this CPU with {type(error).__name__}: {error}") from None
    yield Finding(OK, "causality", "changing later tokens moves no earlier prediction of the artifact")
