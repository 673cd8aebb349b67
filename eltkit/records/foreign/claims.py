"""What a record's submission.json claims, under the various keys that authors use."""

import json
import re
from collections.abc import Mapping
from decimal import Decimal
from pathlib import Path
from typing import Any, NamedTuple

from eltkit.errors import require, user_error
from eltkit.records.findings import NUMBER, read_text
from eltkit.runs.folder import SUBMISSION

WRITTEN_NUMBER = re.compile(NUMBER + r"(?:[eE][-+]?\d\d?)?")


class Claim(NamedTuple):
    """The figures of the headline, or of one seed. None stands for one that is not stated."""

    val_bpb: Decimal | None
    val_loss: Decimal | None
    bytes_total: Decimal | None
    train_seconds: Decimal | None
    eval_seconds: Decimal | None


class Claims(NamedTuple):
    headline: Claim
    seeds: dict[str, Claim]  # those that state a val_bpb
    spread: Decimal | None
    bytes_code: Decimal | None
    track: str


def claims_file(record: Path) -> Path:
    """submission.json, or the only file that is named much like it."""
    similar = list(record.glob("submission*.json"))
    return similar[0] if len(similar) == 1 else record / SUBMISSION


def number(figures: Mapping[str, Any], *keys: str) -> Decimal | None:
    """The first of these figures that is stated, in quotes or not. An unknown one is null, 0 or a word like "TBD"."""
    for key in keys:
        text = str(figures.get(key)).strip()
        if WRITTEN_NUMBER.fullmatch(text) and (value := Decimal(text.replace(",", ""))):
            return value
    return None


def seconds(figures: Mapping[str, Any], phase: str) -> Decimal | None:
    if milliseconds := number(figures, f"{phase}_time_ms"):
        return milliseconds / 1000
    return number(figures, f"{phase}_time_seconds", f"{phase}_time_s")


def claim_in(figures: Mapping[str, Any]) -> Claim:
    return Claim(
        val_bpb=number(figures, "val_bpb", "mean_val_bpb", "val_bpb_mean", "mean_bpb"),
        val_loss=number(figures, "val_loss"),
        bytes_total=number(figures, "bytes_total", "artifact_bytes", "artifact_size_bytes", "bytes"),
        train_seconds=seconds(figures, "train"),
        eval_seconds=seconds(figures, "eval"),
    )


def figures_by_seed(results: Any) -> dict[str, Mapping[str, Any]]:
    """From a table of figures or of bare scores, or from a list of figures that name their seed."""
    if isinstance(results, list):
        return {str(each["seed"]): each for each in results if isinstance(each, dict) and "seed" in each}
    if not isinstance(results, dict):
        return {}
    scored = {seed: each if isinstance(each, dict) else {"val_bpb": each} for seed, each in results.items()}
    # Beside the seeds, such a table may hold their mean or a remark.
    return {re.sub(r"^seed[_ -]?", "", seed): each for seed, each in scored.items() if seed[-1:].isdigit()}


def read_claims(record: Path) -> Claims:
    path = claims_file(record)
    try:
        submission = json.loads(read_text(path), parse_float=str, parse_int=str)
    except (ValueError, RecursionError) as error:
        raise user_error(f"{path} is no JSON: {error}") from None
    require(isinstance(submission, dict), f"{path} holds no JSON object")
    by_seed = figures_by_seed(submission.get("seed_results")) or figures_by_seed(submission.get("seeds"))
    seeds = {seed: claim_in(figures) for seed, figures in by_seed.items()}
    return Claims(
        headline=claim_in(submission),
        seeds={seed: claim for seed, claim in seeds.items() if claim.val_bpb},
        spread=number(submission, "val_bpb_std", "std_bpb"),
        bytes_code=number(submission, "bytes_code", "code_bytes"),
        track=str(submission.get("track") or record.resolve().parent.name),
    )
