"""Compare groups of runs with the first group: means, intervals, tests and the challenge's record rule.

    elt compare flat='runs/flat-*' looped='runs/looped-*' --metric nn_bpb
    elt compare records/old records/new

A group is one setting, run once for each seed.
"""

import argparse
import glob
import itertools
import json
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from eltkit import stats
from train_elt import UserError

RESULT, SUBMISSION = "result.json", "submission.json"
HEADLINE_METRICS = ("val_bpb", "val_loss")
PER_RUN_KNOBS = {"seed", "run_id", "out_dir", "artifact", "resume"}


@dataclass(frozen=True)
class Result:
    source: str
    seed: int
    values: dict[str, Any]

    def get(self, key: str) -> Any:
        """The value at a dotted key such as `hashes.val`, or None."""
        value: Any = self.values
        for part in key.split("."):
            value = value.get(part) if isinstance(value, dict) else None
        return value

    def number(self, key: str) -> float:
        value = self.get(key)
        if not isinstance(value, int | float):
            raise UserError(f"{self.source} has no number {key!r}; it has {', '.join(numeric_keys(self.values))}")
        if not math.isfinite(value):
            raise UserError(f"{self.source} has {key} = {value}, which cannot be averaged")
        return value


Groups = Mapping[str, Sequence[Result]]


def numeric_keys(result: Mapping[str, Any]) -> Iterable[str]:
    for key, value in result.items():
        if type(value) in (int, float):
            yield key
        elif isinstance(value, dict) and key != "config":
            yield from (f"{key}.{inner}" for inner in numeric_keys(value))


# ---- Reading ----


def read_runs(file: Path) -> list[Result]:
    """The run of a result.json, or every seed of a submission.json."""
    try:
        data = json.loads(file.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"cannot read {file} as JSON: {error}") from error
    is_record = file.name == SUBMISSION
    try:
        if not is_record:
            return [Result(str(file.parent), int(data["config"]["seed"]), data)]
        return [
            Result(f"{file.parent} (seed {seed})", int(seed), {**each}) for seed, each in data["seed_results"].items()
        ]
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        wanted = '"seed_results" with a result for each seed' if is_record else '"config" with a "seed"'
        raise UserError(f"{file} has no {wanted}") from error


def load_runs(path: Path) -> list[Result]:
    """The runs of a run's folder, a record's folder, or a folder of runs' folders."""
    if not path.exists():
        raise UserError(f"{path} does not exist")
    if path.name in (RESULT, SUBMISSION):
        return read_runs(path)
    for name in (SUBMISSION, RESULT):
        if (path / name).exists():
            return read_runs(path / name)
    # A folder with only a log is a run that died. Skipping it would flatter its group, so it is read, and fails.
    folders = sorted({file.parent for name in (RESULT, "train.log") for file in path.glob(f"*/{name}")})
    if not folders:
        raise UserError(f"{path} has no {RESULT} or {SUBMISSION}; a run writes its result only when it finishes")
    return [each for folder in folders for each in load_runs(folder)]


def parse_groups(arguments: Sequence[str]) -> dict[str, list[Path]]:
    """Each argument is [NAME=]PATH, where PATH may be a pattern. Arguments with one name form one group."""
    groups: dict[str, list[Path]] = {}
    for argument in arguments:
        name, _, pattern = argument.partition("=")
        if not pattern or glob.glob(argument) or Path(argument).exists():  # a folder may be called lr=0.02
            name = pattern = argument
        path = Path(pattern).expanduser()
        matches = [] if path.exists() else [Path(match) for match in sorted(glob.glob(str(path)))]
        folders = [match for match in matches if match.is_dir()]
        files = [match for match in matches if match.name in (RESULT, SUBMISSION)]
        groups.setdefault(name, []).extend(folders or files or [path])
    return groups


# ---- Checks ----


def differ(a: Result, b: Result, key: str) -> bool:
    """Records carry no hashes, and other people's carry no counts, so a missing value is not a difference."""
    return None not in (a.get(key), b.get(key)) and a.get(key) != b.get(key)


def check_comparable(runs: Sequence[Result], metric: str) -> None:
    for a, b in itertools.combinations(runs, 2):
        # Two tokenizers give one text different shards, which leaves its length in bytes as the only evidence.
        retokenized = differ(a, b, "hashes.tokenizer")
        for key in ("val_bytes",) if retokenized else ("val_bytes", "hashes.val"):
            if differ(a, b, key):
                hint = "; VAL_MAX_TOKENS made a subset" if a.get("val_subset") or b.get("val_subset") else ""
                raise UserError(
                    f"{a.source} and {b.source} were scored on different text: "
                    f"{key} is {a.get(key)} and {b.get(key)}{hint}"
                )
        if metric.endswith("loss") and (retokenized or differ(a, b, "val_tokens")):
            raise UserError(f"{a.source} and {b.source} have different tokenizers, so compare val_bpb, not {metric}")


def check_seeds(name: str, runs: Sequence[Result]) -> None:
    if not runs:
        raise UserError(f"group {name!r} has no runs")
    for a, b in itertools.combinations(runs, 2):
        if a.seed == b.seed:
            raise UserError(
                f"group {name!r} has seed {a.seed} twice, in {a.source} and {b.source}; "
                "a group is one setting, run once for each seed"
            )


def caveats(groups: Groups) -> Iterable[str]:
    for name, runs in groups.items():
        knobs = {knob for each in runs for knob in each.get("config") or ()} - PER_RUN_KNOBS
        mixed = [knob.upper() for knob in knobs if any(differ(runs[0], each, f"config.{knob}") for each in runs)]
        if mixed:
            yield f"The runs of {name} differ in more than the seed: {', '.join(sorted(mixed))}."
        if any(each.get("val_subset") for each in runs):
            yield f"{name} was scored on a subset of the validation split."
        if any(each.get("val_bytes") is None for each in runs):
            yield f"{name} does not give val_bytes, so it may have been scored on other text."
    if any(len(runs) == 1 for runs in groups.values()):
        yield "A group needs two or more seeds for an error or a test."


# ---- The table ----


def samples_of(groups: Groups, metric: str, scale: float = 1.0) -> list[stats.Sample]:
    return [{each.seed: scale * each.number(metric) for each in runs} for runs in groups.values()]


def show(value: float, spec: str) -> str:
    return "-" if math.isnan(value) else format(value, spec)


def summary_columns(samples: Sequence[stats.Sample], metric: str) -> dict[str, list[str]]:
    means = [stats.estimate(sample.values()) for sample in samples]
    spec = ",.4f" if max(abs(each.mean) for each in means) < 100 else ",.1f"
    columns = {
        "seeds": [str(len(sample)) for sample in samples],
        metric: [show(each.mean, spec) for each in means],
        "std. error": [show(each.standard_error, spec) for each in means],
        f"{stats.CONFIDENCE:.0%} interval": [
            "-" if math.isnan(low) else f"{low:{spec}} to {high:{spec}}" for low, high in (m.interval() for m in means)
        ],
    }
    if changes := [stats.difference(samples[0], sample) for sample in samples[1:]]:
        columns["change"] = ["", *(show(each.mean, "+" + spec) for each in changes)]
        columns["p"] = ["", *(show(each.p_nonzero(), ".2g") for each in changes)]
    return columns


def record_column(groups: Groups) -> dict[str, list[str]]:
    """The rule is in nats a token. Going through bpb puts every tokenizer in the first group's tokens."""
    counted = [each for runs in groups.values() for each in runs if each.get("val_tokens") and each.get("val_bytes")]
    if len(groups) < 2 or not counted:
        return {}
    nats_per_bpb = math.log(2) * counted[0].number("val_bytes") / counted[0].number("val_tokens")
    baseline, *candidates = samples_of(groups, "val_bpb", nats_per_bpb)
    tests = [stats.record_test(baseline, candidate) for candidate in candidates]
    verdicts = ["-" if math.isnan(p) else f"{'yes' if passed else 'no'} (p = {p:.2g})" for passed, p in tests]
    return {f"wins by {stats.RECORD_MARGIN_NATS} nats at p < {stats.RECORD_ALPHA}": ["", *verdicts]}


def method_notes(samples: Mapping[str, stats.Sample]) -> Iterable[str]:
    (first, baseline), *others = samples.items()
    if not others or len(baseline) < 2:
        return
    unpaired = [name for name, sample in others if not stats.is_paired(baseline, sample)]
    if len(unpaired) < len(others):
        yield f"p is from a two-sided t-test against {first}, paired by seed."
    if unpaired:
        yield f"The seeds of {', '.join(unpaired)} are not those of {first}: Welch's unpaired test is used."
    elif len(others) > 1:
        yield f"Friedman test over all {len(samples)} groups: p = {stats.friedman(list(samples.values())):.2g}."


def markdown(columns: Mapping[str, Sequence[str]]) -> str:
    """Padded, so that it also reads well in a terminal."""
    padded = []
    for header, cells in columns.items():
        texts = [text.replace("|", r"\|") for text in (header, *cells)]
        width = max(3, *map(len, texts))
        padded.append([text.ljust(width) for text in (texts[0], "-" * width, *texts[1:])])
    return "\n".join(f"| {' | '.join(row)} |" for row in zip(*padded, strict=True))


def comparison_table(folders: Mapping[str, Iterable[Path]], metric: str = "val_bpb") -> str:
    """A Markdown table with a row for each named group of folders, then its notes. The first is the baseline."""
    groups = {name: [each for path in paths for each in load_runs(path)] for name, paths in folders.items()}
    for name, runs in groups.items():
        check_seeds(name, runs)
    check_comparable([each for runs in groups.values() for each in runs], metric)
    samples = samples_of(groups, metric)
    columns = {"group": list(groups), **summary_columns(samples, metric)}
    if metric in HEADLINE_METRICS:
        columns |= record_column(groups)
    notes = [*method_notes(dict(zip(groups, samples, strict=True))), *caveats(groups)]
    return "\n".join([markdown(columns), "", *notes]).rstrip()


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.add_argument(
        "groups",
        nargs="+",
        metavar="[NAME=]PATH",
        help="a group: a run, a record, a folder of runs, or a quoted pattern such as 'runs/flat-*'. "
        "Repeat a NAME to add to its group. The first group is the baseline",
    )
    parser.add_argument(
        "--metric",
        default="val_bpb",
        help="a number in result.json, such as nn_bpb, steps or bpb_by_loops.2 (default: %(default)s)",
    )


def run(args: argparse.Namespace) -> None:
    print(comparison_table(parse_groups(args.groups), args.metric))
