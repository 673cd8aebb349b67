"""The checks of another project's record, as far as the challenge's usual JSON and log lines go.

Numbers are read as Decimal, because such a record's figures agree only to the digits that its author wrote.
"""

import re
import statistics
from collections.abc import Iterable, Iterator, Mapping
from decimal import Decimal
from pathlib import Path
from typing import Any

from eltkit.records.findings import FAIL, OK, SKIP, Finding, guarded, judge, last_digit, logged, read_log, within
from eltkit.records.submission import CHALLENGE, PACKED, TRACKS, Limits
from eltkit.runs.folder import MODEL, Submission

# The whole validation split in targets, for sp1024 and sp8192: cut to a multiple of the sequence length, and uncut.
WHOLE_SPLITS = {62_021_632, 62_021_845, 40_540_160}
TOTAL_BYTES = r"Total submission size[^:\n]*: *# bytes"
FINAL = r"^(?!\s*step)[^\n]*?\b{}[:=] *#"  # validation during training is no result
MAIN_LOG = "train.log"

Logs = Mapping[str, str]  # each under its label: "seed 42", or MAIN_LOG


def read_logs(record: Path) -> Logs:
    named = (re.fullmatch(r"train_seed_?(\d+)\.(?:log|txt)", path.name) for path in sorted(record.iterdir()))
    logs = {f"seed {match[1]}": read_log(record / match[0]) for match in named if match}
    if (record / MAIN_LOG).is_file() and (log := read_log(record / MAIN_LOG)) not in logs.values():
        logs[MAIN_LOG] = log
    return logs


def seed_claims(submission: Submission) -> dict[str, Mapping[str, Any]]:
    for key in "seed_results", "seeds":
        if isinstance(results := submission.get(key), dict):
            claims = {seed: each if isinstance(each, dict) else {"val_bpb": each} for seed, each in results.items()}
            return {"seed " + re.sub(r"^seed_?", "", seed): each for seed, each in claims.items()}
    return {}


def claimed_bytes(claim: Mapping[str, Any]) -> Any:
    return next((claim[key] for key in ("bytes_total", "artifact_bytes", "bytes") if claim.get(key)), None)


def last_of_each(pattern: str, logs: Logs) -> dict[str, Decimal]:
    return {label: found[-1] for label, log in logs.items() if (found := logged(pattern, log))}


def among(claimed: Decimal, values: Iterable[Decimal]) -> bool:
    """Authors round or truncate, so the last digit may be off."""
    for value in values:
        slack = last_digit(claimed)
        if value % 1:  # a whole number in a log is exact
            slack = max(slack, last_digit(value))
        if abs(claimed - value) < slack:
            return True
    return False


def limits_of(record: Path, submission: Submission) -> Limits:
    track = str(submission.get("track") or record.resolve().parent.name)
    unlimited = re.search(r"non.record|unlimited", track)
    return Limits(TRACKS[CHALLENGE].bytes_total) if unlimited else TRACKS[CHALLENGE]


def check_logs(record: Path, submission: Submission, logs: Logs) -> Iterator[Finding]:
    claims = seed_claims(submission) or ({MAIN_LOG: submission} if list(logs) == [MAIN_LOG] else {})
    for label, claim in claims.items():
        log = logs.get(label, "")
        if not logged(FINAL.format("val_bpb"), log):
            yield Finding(SKIP, f"{label} log", "no log with a usual name has a final val_bpb")
            continue
        stated = [key for key in ("val_bpb", "val_loss") if claim.get(key) and logged(FINAL.format(key), log)]
        if label == MAIN_LOG and isinstance(submission.get("seeds"), list) and len(submission["seeds"]) > 1:
            yield Finding(SKIP, f"{label} log", "one log stands for several seeds")
            continue
        problems = [
            f"{key} {claim[key]} is none of the log's final scores"
            for key in stated
            if not among(claim[key], logged(FINAL.format(key), log))
        ]
        size = claimed_bytes(claim)
        sizes = logged(TOTAL_BYTES, log)
        if size and sizes:
            stated.append("the size")
            if size not in sizes:
                problems.append(f"the size is {size} bytes, and {sizes[-1]} in the log")
        if stated:
            yield judge(f"{label} log", problems, f"it gives {', '.join(stated)} as submission.json does")


def check_headline(record: Path, submission: Submission, logs: Logs) -> Iterator[Finding]:
    scores = {label: Decimal(each["val_bpb"]) for label, each in seed_claims(submission).items() if "val_bpb" in each}
    if not scores and len(logs) > 1:
        scores = last_of_each(FINAL.format("val_bpb"), logs)
    if not scores or not submission.get("val_bpb"):
        yield Finding(SKIP, "headline", "there is no val_bpb, or no score for each seed")
        return
    values = list(scores.values())
    claimed = Decimal(submission["val_bpb"])
    mean = statistics.mean(values).quantize(Decimal(f"{max(map(last_digit, values)):.0e}"))
    if among(claimed, [mean]):
        yield Finding(OK, "headline", f"val_bpb {claimed} is the mean of {len(values)} seeds")
    elif single := [label for label, score in scores.items() if among(claimed, [score])]:
        yield Finding(OK, "headline", f"val_bpb {claimed} is that of {single[0]} alone; the mean is {mean}")
    elif any(among(claimed, logged(FINAL.format("val_bpb"), log)) for log in logs.values()):
        yield Finding(OK, "headline", f"val_bpb {claimed} is one log's earlier score; their last ones average {mean}")
    else:
        yield Finding(FAIL, "headline", f"val_bpb is {claimed}, and the mean of {len(values)} seeds is {mean}")
    if len(values) > 1 and (spread := submission.get("val_bpb_std") or submission.get("std_bpb")):
        slack = max(last_digit(spread), *map(last_digit, values))
        fits = any(abs(spread - each(values)) < slack for each in (statistics.stdev, statistics.pstdev))
        problems = [] if fits else [f"it is {spread}, and the seeds give {statistics.stdev(values):.8f}"]
        yield judge("spread", problems, f"{spread} is the seeds' standard deviation")


def check_script(record: Path, submission: Submission, logs: Logs) -> Iterator[Finding]:
    size = (record / PACKED).stat().st_size
    counted = last_of_each(r"Code size: *# bytes", logs)
    if submission.get("bytes_code"):
        counted["submission.json"] = submission["bytes_code"]
    problems = (
        f"{label} counts {each:,} bytes, and {size:,} are on disk" for label, each in counted.items() if each != size
    )
    found = judge("script", problems, f"{PACKED} has the {size:,} bytes that were counted")
    yield found if counted else Finding(SKIP, "script", "its size is not logged")


def check_limits(record: Path, submission: Submission, logs: Logs) -> Iterator[Finding]:
    limits = limits_of(record, submission)
    sizes = last_of_each(TOTAL_BYTES, logs)
    claims = {"the headline": submission, **seed_claims(submission)}
    sizes |= {f"{label} in submission.json": size for label, claim in claims.items() if (size := claimed_bytes(claim))}
    yield within("bytes_total", sizes, limits.bytes_total, "bytes")
    # The challenge's own script stops after the step that crosses the limit, and the challenge accepts that.
    step = float(max(last_of_each(r"step_avg: *#ms", logs).values(), default=0)) / 1000
    training = {label: ms / 1000 for label, ms in last_of_each(r"train_time: *#ms", logs).items()}
    yield within("train_seconds, with two steps' grace", training, limits.train_seconds + 2 * step, "s")
    scoring = {label: max(ms) / 1000 for label, log in logs.items() if (ms := logged(r"eval_time: *#ms", log))}
    yield within("eval_seconds of the longest pass", scoring, limits.eval_seconds, "s")


def check_coverage(record: Path, submission: Submission, logs: Logs) -> Iterator[Finding]:
    counts = set(last_of_each(r"(?:val_tokens[:=]|scored_tokens=|val_loader:.* tokens:) *#", logs).values())
    shown = " and ".join(f"{count:,}" for count in sorted(counts))
    if not counts:
        yield Finding(SKIP, "coverage", "the targets are not logged")
    elif counts <= WHOLE_SPLITS:
        yield Finding(OK, "coverage", f"{shown} targets are the whole split")
    else:
        yield Finding(SKIP, "coverage", f"{shown} targets are a subset, or the split under another tokenizer")


def audit(record: Path, submission: Submission) -> Iterator[Finding]:
    if (record / MODEL).exists():
        yield Finding(FAIL, "format", f"the folder holds a {MODEL}, but `elt record` did not write its submission.json")
    logs = read_logs(record)
    for check in check_headline, check_script, check_limits, check_coverage, check_logs:
        yield from guarded(check.__name__.removeprefix("check_"), check, record, submission, logs)
    yield Finding(SKIP, "score", "another project's record is read, and never run")
