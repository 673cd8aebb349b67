"""The figures in a record's logs, wherever in its folder they lie and whatever they are called."""

import re
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple

from eltkit.records.findings import logged, read_text

LOG_SUFFIXES = {".log", ".txt", ".out"}
# Validation during training and a score of the float weights are no results of the artifact.
NO_RESULT = re.compile(r"^\W*step|\d/\d|running|pre.?quant|diagnostic:? post", re.IGNORECASE)
TIMESTAMP = re.compile(r"^[-\d\s:.,TZ\[\]]+\s")


class Result(NamedTuple):
    """A final score."""

    name: str  # the words before the figures, which tell one way of scoring from another
    val_bpb: Decimal
    val_loss: Decimal | None


class Log(NamedTuple):
    """None stands for a figure that the log does not give."""

    path: str  # within the record
    seed: str | None  # that the path names
    results: list[Result]
    bytes_total: Decimal | None
    bytes_code: Decimal | None  # of the script as it lay on disk
    counts_packed_code: bool  # bytes_total holds a compressed copy of that script
    train_seconds: Decimal | None
    step_seconds: Decimal | None
    eval_seconds: Decimal | None  # of the longest pass
    targets: Decimal | None


def last(pattern: str, text: str) -> Decimal | None:
    return next(reversed(logged(pattern, text)), None)


def in_seconds(milliseconds: Decimal | None) -> Decimal | None:
    return None if milliseconds is None else milliseconds / 1000


def results_in(line: str) -> list[Result]:
    """A scorer of the author's own often has a key of its own, such as mix_bpb."""
    opening = re.split(r"_(?:loss|bpb)[:=]", line)[0]
    val_loss = last(r"val_loss[:=] *#", line)
    return [
        Result(f"{TIMESTAMP.sub('', opening)} {key}", Decimal(score), val_loss)
        for key, score in re.findall(r"\b(\w*_bpb)[:=] *(\d+\.\d+)", line)
        if not NO_RESULT.search(f"{opening} {key}")
    ]


def longest_pass(text: str, scored_lines: list[str]) -> Decimal | None:
    milliseconds = logged(r"eval_time[:=] *# ?ms", text) + logged(r" time[:=] *# ?ms", "\n".join(scored_lines))
    seconds = logged(r"eval_time[:=] *# ?s\b", text)
    return max([*seconds, *(each / 1000 for each in milliseconds)], default=None)


def read_log(record: Path, path: Path) -> Log:
    text = read_text(path)
    name = path.relative_to(record).as_posix()
    seed = re.search(r"seed[_-]?(\d+)", name, re.IGNORECASE)
    scored = {line: results for line in text.splitlines() if "_bpb" in line and (results := results_in(line))}
    return Log(
        path=name,
        seed=seed[1] if seed else None,
        results=[result for results in scored.values() for result in results],
        bytes_total=last(r"Total submission size[^:\n]*: *# bytes", text),
        bytes_code=last(r"Code size(?: \(uncompressed\))?: *# bytes", text),
        counts_packed_code=bool(logged(r"Code size \(compressed\): *#", text)),
        train_seconds=in_seconds(last(r"train_time[:=] *# ?ms", text)),
        step_seconds=in_seconds(last(r"step_avg[:=] *# ?ms", text)),
        eval_seconds=longest_pass(text, list(scored)),
        targets=last(r"(?:\bval[_ ]tokens[:=]|scored_tokens=|val_loader:.* tokens:) *#", text),
    )


def read_logs(record: Path) -> list[Log]:
    paths = (path for path in sorted(record.rglob("*")) if path.suffix.lower() in LOG_SUFFIXES and path.is_file())
    return [read_log(record, path) for path in paths]
