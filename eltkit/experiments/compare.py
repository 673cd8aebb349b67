"""Compare groups of runs with the first group: means, intervals, tests and the challenge's record rule.

    elt compare flat='runs/flat-*' looped='runs/looped-*' --metric nn_bpb
    elt compare records/old records/new

A group is one setting, run once for each seed.
"""

import argparse
import glob
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from eltkit import stats
from eltkit.errors import require, user_error
from eltkit.runs import StoredRun, find_runs, read_runs
from eltkit.runs.folder import LOG, RESULT, SUBMISSION, is_run
from eltkit.tables import number, table

HEADLINE_METRICS = ("val_bpb", "val_loss")
PER_RUN_KNOBS = {"seed", "run_id", "out_dir", "artifact", "resume"}

Groups = Mapping[str, Sequence[StoredRun]]


# ---- Reading ----


def numeric_keys(result: Mapping[str, Any]) -> Iterable[str]:
    for key, value in result.items():
        if type(value) in (int, float):
            yield key
        elif isinstance(value, dict) and key != "config":
            yield from (f"{key}.{inner}" for inner in numeric_keys(value))


def figure(run: StoredRun, key: str) -> float:
    value = run.get(key)
    if not isinstance(value, int | float):
        raise user_error(f"{run} has no number {key!r}; it has {', '.join(numeric_keys(run.figures))}")
    require(math.isfinite(value), f"{run} has {key} = {value}, which cannot be averaged")
    return value


def load_runs(path: Path) -> list[StoredRun]:
    """The runs of a run's folder, a record's folder, or a folder of those.

    Skipping a run that died would flatter its group, so it is refused.
    """
    unfinished = f"has no {RESULT} or {SUBMISSION}; a run writes its result only when it finishes"
    require(path.exists(), f"{path} does not exist")
    folders = find_runs(path, depth=1)
    if not is_run(path):
        folders = sorted({*folders, *(log.parent for log in path.glob(f"*/{LOG}"))})
    require(folders, f"{path} {unfinished}")
    runs = [run for folder in folders for run in read_runs(folder)]
    for run in runs:
        require(not run.damaged_files, f"{run} has a damaged {' and '.join(run.damaged_files)}")
        require(run.record_seed is not None or (run.folder / RESULT).exists(), f"{run} {unfinished}")
        require(isinstance(run.get("config.seed"), int), f'{run.folder / RESULT} has no "config" with a "seed"')
    return runs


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


def differ(a: StoredRun, b: StoredRun, key: str) -> bool:
    """Other people's records carry no hashes and few counts, so a missing value is not a difference."""
    return None not in (a.get(key), b.get(key)) and a.get(key) != b.get(key)


def check_comparable(runs: Sequence[StoredRun], metric: str) -> None:
    for a, b in itertools.combinations(runs, 2):
        # Two tokenizers give one text different shards, which leaves its length in bytes as the only evidence.
        retokenized = differ(a, b, "hashes.tokenizer")
        evidence = ["val_bytes"] if retokenized else ["val_bytes", "hashes.val"]
        hint = "; VAL_MAX_TOKENS made a subset" if a.get("val_subset") or b.get("val_subset") else ""
        for key in evidence:
            found = f"{key} is {a.get(key)} and {b.get(key)}"
            require(not differ(a, b, key), f"{a} and {b} were scored on different text: {found}{hint}")
        if metric.endswith("loss") and (retokenized or differ(a, b, "val_tokens")):
            raise user_error(f"{a} and {b} have different tokenizers, so compare val_bpb, not {metric}")


def check_seeds(name: str, runs: Sequence[StoredRun]) -> None:
    require(runs, f"group {name!r} has no runs")
    for a, b in itertools.combinations(runs, 2):
        twice = f"group {name!r} has seed {a.get('config.seed')} twice, in {a} and {b}"
        require(differ(a, b, "config.seed"), f"{twice}; a group is one setting, run once for each seed")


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
    return [{each.get("config.seed"): scale * figure(each, metric) for each in runs} for runs in groups.values()]


def interval(mean: stats.Estimate, spec: str) -> str:
    low, high = mean.interval()
    return "-" if math.isnan(low) else f"{low:{spec}} to {high:{spec}}"


def summary_columns(samples: Sequence[stats.Sample], metric: str) -> dict[str, list[str]]:
    means = [stats.estimate(sample.values()) for sample in samples]
    spec = ",.4f" if max(abs(each.mean) for each in means) < 100 else ",.1f"
    columns = {
        "seeds": [str(len(sample)) for sample in samples],
        metric: [number(each.mean, spec) for each in means],
        "std. error": [number(each.standard_error, spec) for each in means],
        f"{stats.CONFIDENCE:.0%} interval": [interval(each, spec) for each in means],
    }
    if changes := [stats.difference(samples[0], sample) for sample in samples[1:]]:
        columns["change"] = ["", *(number(each.mean, "+" + spec) for each in changes)]
        columns["p"] = ["", *(number(each.p_nonzero(), ".2g") for each in changes)]
    return columns


def record_column(groups: Groups) -> dict[str, list[str]]:
    """The rule is in nats a token. Going through bpb puts every tokenizer in the first group's tokens."""
    counted = [each for runs in groups.values() for each in runs if each.get("val_tokens") and each.get("val_bytes")]
    if len(groups) < 2 or not counted:
        return {}
    nats_per_bpb = math.log(2) * figure(counted[0], "val_bytes") / figure(counted[0], "val_tokens")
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
    rows = zip(*columns.values(), strict=True)
    return "\n".join([table(columns, rows), "", *notes]).rstrip()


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
