"""The checks of a record that `elt record` wrote. They read its files and run none of them."""

import json
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from eltkit.artifact import Layout, read_contents
from eltkit.records import data
from eltkit.records.findings import FAIL, Finding, guarded, judge, logged, read_bytes, read_text, rounds_to, within
from eltkit.records.pages import artifact_run, figure_lines, validation_text
from eltkit.records.submission import (
    FINEWEB_LEAST_BYTES,
    PACKED,
    README,
    REQUIREMENTS,
    SOURCE,
    TRACKS,
    configured_limits,
    headline,
    sha256,
)
from eltkit.runs.folder import LOG, MODEL, SCHEDULE, TOKENIZER, Submission, name_in_record
from train_elt import Model, OtherModel, config_from_json, layout_of, load_model, require

# Where a log prints each figure of a seed. Wherever it does, the two must agree.
LOGGED = {
    "val_bpb": [r"^final val_loss:\S+ val_bpb:#", r"^val_bpb +#"],
    "val_loss": [r"^final val_loss:#"],
    "nn_bpb": [r"^quantized_sliding_window val_loss:\S+ val_bpb:#", r"^network alone \(nn_bpb\) +#"],
    "pre_quant_bpb": [r"^pre-quantization post-ema val_loss:\S+ val_bpb:#"],
    "val_tokens": [r" val_tokens:#", r"^# targets and "],
    "val_bytes": [r" targets and # bytes"],
    "bytes_code": [r"^Code size: #", r" of model \+ # of code"],
    "bytes_model": [r" bytes = # of model"],
    "bytes_total": [r"^Total submission size \S+ #", r"^# bytes = "],
    "parameters": [r"^model_params:#"],
    "steps": [r"^step:#/", r"^# steps in "],
    "train_seconds": [r" steps in #s"],
    "eval_seconds": [r", scored in #s"],
}


def disagreements(name: str, value: float, pattern: str, log: str) -> Iterator[str]:
    printed = logged(pattern, log)
    if not printed:
        yield f"the log lacks {name}"
    elif not rounds_to(value, printed[-1]):
        yield f"{name} is {value}, and {printed[-1]} in the log"


def seed_log(record: Path, seed: str) -> str:
    return read_text(record / name_in_record(LOG, seed))


def log_problems(submission: Submission, seed: str, log: str) -> Iterator[str]:
    run = submission["seed_results"][seed]
    for name, patterns in LOGGED.items():
        for pattern in patterns:
            yield from disagreements(name, run[name], pattern, log)
    yield from disagreements("seed", int(seed), r" seed:#", log)
    yield from disagreements("ranks", run["hardware"]["ranks"], r" ranks:#", log)
    yield from disagreements("train_time", 1000 * run["train_seconds"], r"^calibration_batches:\d+ train_time:#ms", log)
    for loops, bpb in run["bpb_by_loops"].items():
        yield from disagreements(f"bpb at L={loops}", bpb, rf"^  at L={int(loops)}(?: on \S+ targets)? *\b#$", log)
    if re.findall(r"^preset:(\S+)", log, re.MULTILINE)[-1:] != [submission["preset"]]:
        yield f"the log is not of the preset {submission['preset']}"
    if re.findall(r"^model_sha256:(\S+)", log, re.MULTILINE)[-1:] != [run["model_sha256"]]:
        yield "model_sha256 is not the log's"


def check_log(record: Path, submission: Submission, seed: str) -> Iterator[Finding]:
    problems = log_problems(submission, seed, seed_log(record, seed))
    yield judge(f"seed {seed} log", dict.fromkeys(problems), "it gives the figures of submission.json")


def check_coverage(record: Path, submission: Submission, seed: str) -> Iterator[Finding]:
    run = submission["seed_results"][seed]
    log = seed_log(record, seed)
    problems = list(disagreements("the split's length", run["val_tokens"], r" val_tokens:\d+ of #", log))
    if run["val_subset"]:
        problems.append("it is marked as a subset")
    if not math.isclose(run["val_bpb"], run["val_loss"] * run["val_tokens"] / math.log(2) / run["val_bytes"]):
        problems.append("val_bpb does not follow from val_loss, val_tokens and val_bytes")
    yield judge(f"seed {seed} coverage", problems, f"all {run['val_tokens']:,} targets and {run['val_bytes']:,} bytes")


def check_schedule(record: Path, submission: Submission, seed: str) -> Iterator[Finding]:
    run = submission["seed_results"][seed]
    schedule = json.loads(read_bytes(record / name_in_record(SCHEDULE, seed)))
    progress = schedule["progress"]
    steps = len(progress)
    figures = {"steps": steps, "train_tokens": steps * schedule["batch_tokens"], "train_seconds": schedule["seconds"]}
    problems = [f"{name} is {run[name]}, and {value} in it" for name, value in figures.items() if run[name] != value]
    log = seed_log(record, seed)
    problems += disagreements("calibration_batches", schedule["calibration_batches"], r"^calibration_batches:#", log)
    if progress != sorted(progress):
        problems.append("it goes backwards")
    if progress[-1:] != [1]:
        problems.append("it does not reach the end")
    yield judge(f"seed {seed} schedule", problems, f"{steps:,} steps")


def same(claimed: Any, derived: Any) -> bool:
    """Means differ in their last bit between versions of Python."""
    return math.isclose(claimed, derived) if isinstance(derived, float) else claimed == derived


def check_headline(record: Path, submission: Submission) -> Iterator[Finding]:
    results = submission["seed_results"]
    problems = [
        f"{name} is {submission[name]}, and the seeds give {value}"
        for name, value in headline(results).items()
        if not same(submission[name], value)
    ]
    strays = {path.name for path in record.glob("train_seed*.log")} - {name_in_record(LOG, seed) for seed in results}
    problems += [f"{name} is left out of the mean" for name in sorted(strays)]
    first, *others = results.values()
    shared = "hashes", "val_tokens", "val_bytes"
    problems += [f"the seeds differ in {key}" for key in shared if any(run[key] != first[key] for run in others)]
    if len({run["model_sha256"] for run in results.values()}) < len(results):
        problems.append("two seeds have the same artifact, so one run is counted twice")
    yield judge(
        "headline", problems, f"val_bpb {submission['val_bpb']:.6f} is the mean over seeds {', '.join(results)}"
    )


def check_text(record: Path, submission: Submission) -> Iterator[Finding]:
    """A score on FineWeb compares with other people's, so no smaller text may bear that name."""
    claim = submission["data"]
    run = artifact_run(submission)
    problems = []
    if claim["kind"] == data.FINEWEB and run["val_bytes"] < FINEWEB_LEAST_BYTES:
        problems.append(f"{run['val_bytes']:,} bytes are not the whole of FineWeb's validation split")
    sample = data.FINEWEB_SAMPLE_SHA256, data.FINEWEB_SAMPLE_DOCUMENTS, data.FINEWEB_SAMPLE_TARGETS
    scored = claim["scored_sha256"], claim["val_documents"], run["val_tokens"]
    if claim["kind"] == data.FINEWEB_SAMPLE and scored != sample:
        problems.append(f"it is not the first {data.FINEWEB_SAMPLE_DOCUMENTS} documents of FineWeb's validation split")
    yield judge("text", problems, f"it is scored on {validation_text(submission)}")


def check_script(record: Path, submission: Submission) -> Iterator[Finding]:
    size = (record / PACKED).stat().st_size
    changed = [name for name in (PACKED, SOURCE) if sha256(read_bytes(record / name)) != submission["sha256"][name]]
    problems = [f"{name} is not the recorded file" for name in changed]
    for seed, run in submission["seed_results"].items():
        if (run["bytes_code"], run["bytes_total"]) != (size, size + run["bytes_model"]):
            problems.append(f"seed {seed} does not count the {size:,} bytes on disk")
    yield judge("script", problems, f"{PACKED} and {SOURCE} are the recorded files")


def check_requirements(record: Path, submission: Submission) -> Iterator[Finding]:
    if "requirements" not in submission:  # as in a record of version 0.1.0
        return
    lines = read_text(record / REQUIREMENTS).splitlines()
    problems = (f"{REQUIREMENTS} lacks {line}" for line in submission["requirements"] if line not in lines)
    yield judge("requirements", problems, f"{REQUIREMENTS} pins the packages that ran")


def sizes_in(layout: Layout) -> list[Any]:
    """Without the matrices' names, which a later script may change."""
    return [*layout["matrices"].values(), layout["small_parameters"]]


def model_problems(submission: Submission, model: Model) -> Iterator[str]:
    config = submission["config"]
    stated = artifact_run(submission)["parameters"]
    if stated != (parameters := sum(parameter.numel() for parameter in model.parameters())):
        yield f"parameters is {stated}, and {parameters} on disk"
    if "layout" in submission and sizes_in(submission["layout"]) != sizes_in(layout_of(model)):
        yield "its layout is not that of the model on disk"
    claimed = vars(config_from_json(config))
    for name, value in vars(model.shape).items():
        if name in config and claimed[name] != value:  # a knob may be newer than the record
            yield f"{name.upper()} is {config[name]}, and {value} on disk"


def layout_problems(submission: Submission, blob: bytes) -> Iterator[str]:
    """What can be held against a model that only the record's own script builds."""
    if layout := submission.get("layout"):
        read_contents(blob, layout)
        stated = artifact_run(submission)["parameters"]
        if stated != (parameters := sum(map(math.prod, layout["matrices"].values())) + layout["small_parameters"]):
            yield f"parameters is {stated}, and {parameters} on disk"


def check_artifact(record: Path, submission: Submission) -> Iterator[Finding]:
    seed = submission["artifact_seed"]
    run = artifact_run(submission)
    tokenizer = run["hashes"]["tokenizer"]
    size = (record / MODEL).stat().st_size
    require(size == run["bytes_model"], f"bytes_model is {run['bytes_model']}, and {size} on disk")
    blob = (record / MODEL).read_bytes()
    try:
        problems = list(model_problems(submission, load_model(blob, tokenizer)))
        state = "loads"
    except OtherModel:
        problems = list(layout_problems(submission, blob))
        state = "intact; its model is not the installed script's"
    if run["model_sha256"] != sha256(blob):
        problems.append(f"model_sha256 is {run['model_sha256']}, and {sha256(blob)} on disk")
    if not tokenizer.startswith(data.CHALLENGE_TOKENIZERS) and sha256(read_bytes(record / TOKENIZER)) != tokenizer:
        problems.append(f"{TOKENIZER} is not the recorded file")
    yield judge("artifact", problems, f"{MODEL} is seed {seed}'s, {len(blob):,} bytes, and {state}")


def check_limits(record: Path, submission: Submission) -> Iterator[Finding]:
    track = TRACKS[submission["track"]]
    for key, *limits in zip(track._fields, track, configured_limits(submission["config"]), strict=True):
        values = {f"seed {seed}": run[key] for seed, run in submission["seed_results"].items()}
        yield within(key, values, min(limits), "bytes" if key.startswith("bytes") else "s")


def check_readme(record: Path, submission: Submission) -> Iterator[Finding]:
    lines = read_text(record / README).splitlines()
    problems = (f"it lacks the line {line!r}" for line in figure_lines(submission) if line not in lines)
    yield judge("README", problems, "it gives the figures of submission.json")


RECORD_CHECKS = {
    "headline": check_headline,
    "text": check_text,
    "script": check_script,
    "requirements": check_requirements,
    "artifact": check_artifact,
    "limits": check_limits,
    "readme": check_readme,
}
SEED_CHECKS = {"log": check_log, "coverage": check_coverage, "schedule": check_schedule}


def audit(record: Path, submission: Submission) -> Iterator[Finding]:
    for name, check in RECORD_CHECKS.items():
        yield from guarded(name, check, record, submission)
    results = submission.get("seed_results")
    if not isinstance(results, dict):  # the headline has failed
        return
    for seed in results:
        for name, seed_check in SEED_CHECKS.items():
            yield from guarded(f"seed {seed} {name}", seed_check, record, submission, seed)


def failures(record: Path, submission: Submission) -> str:
    """What the audit holds against a record; empty if nothing."""
    return "; ".join(f"{each.name}: {each.detail}" for each in audit(record, submission) if each.status == FAIL)
