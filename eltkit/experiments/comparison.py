"""A table of groups of runs against a baseline, with its verdicts. A group is one setting, run once for each seed."""

import itertools
import math
import statistics
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from eltkit import stats
from eltkit.errors import require, user_error
from eltkit.experiments.verdicts import threshold, verdicts
from eltkit.runs import StoredRun
from eltkit.runs.folder import RESULT
from eltkit.runs.settings import Setting, as_words, differing_knobs, setting_of
from eltkit.tables import counted, number, table

HEADLINE_METRICS = ("val_bpb", "val_loss")
MOST_KNOBS_SHOWN = 6

Groups = Mapping[str, Sequence[StoredRun]]
Samples = Mapping[str, stats.Sample]
Columns = dict[str, dict[str, str]]  # under each heading, the cells by group; a group without one has an empty cell


class Comparison(NamedTuple):
    header: list[str]
    rows: list[list[str]]
    notes: list[str]
    verdicts: list[str]

    def __str__(self) -> str:
        paragraphs = table(self.header, self.rows), "\n".join(self.notes), "\n".join(self.verdicts)
        return "\n\n".join(filter(None, paragraphs))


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


def scored(runs: Iterable[StoredRun]) -> list[StoredRun]:
    return [run for run in runs if run.status == "finished"]


def scored_in(groups: Groups) -> list[StoredRun]:
    return scored(itertools.chain(*groups.values()))


def samples_of(groups: Groups, metric: str, scale: float = 1.0) -> Samples:
    """For the groups that have any score."""
    return {
        name: {run.get("config.seed"): scale * figure(run, metric) for run in scored(runs)}
        for name, runs in groups.items()
        if scored(runs)
    }


def is_held_out(run: StoredRun) -> bool:
    return run.get("val_split") == "train"


# ---- Checks ----


def differ(a: StoredRun, b: StoredRun, key: str) -> bool:
    """Other people's records carry no hashes and few counts, so a missing value is not a difference."""
    return None not in (a.get(key), b.get(key)) and a.get(key) != b.get(key)


def text_difference(a: StoredRun, b: StoredRun) -> str:
    """What shows that two runs score different text, if anything does."""
    if is_held_out(a) != is_held_out(b):
        return "one has VAL_SPLIT=train, which holds text out of the training data, and the other does not"
    # Two tokenizers give one text different shards, which leaves its length in bytes as the only evidence.
    evidence = ["val_bytes"] if differ(a, b, "hashes.tokenizer") else ["val_bytes", "hashes.val"]
    hint = "; VAL_MAX_TOKENS made a subset" if a.get("val_subset") or b.get("val_subset") else ""
    return next((f"{key} is {a.get(key)} and {b.get(key)}{hint}" for key in evidence if differ(a, b, key)), "")


def token_problem(a: StoredRun, b: StoredRun, metric: str) -> bool:
    """A loss is for each token, so it compares only runs with the same tokens."""
    return metric.endswith("loss") and (differ(a, b, "hashes.tokenizer") or differ(a, b, "val_tokens"))


def check_comparable(runs: Sequence[StoredRun], metric: str) -> None:
    for a, b in itertools.combinations(runs, 2):
        difference = text_difference(a, b)
        require(not difference, f"{a} and {b} were scored on different text: {difference}")
        require(
            not token_problem(a, b, metric), f"{a} and {b} have different tokenizers, so compare val_bpb, not {metric}"
        )


def check_group(name: str, runs: Sequence[StoredRun]) -> None:
    require(runs, f"group {name!r} has no runs")
    for run in runs:
        require(not run.damaged_files, f"{run} has a damaged {' and '.join(run.damaged_files)}")
    for run in scored(runs):
        require(isinstance(run.get("config.seed"), int), f'{run.folder / RESULT} has no "config" with a "seed"')
    for a, b in itertools.combinations(scored(runs), 2):
        twice = f"group {name!r} has seed {a.get('config.seed')} twice, in {a} and {b}"
        require(differ(a, b, "config.seed"), f"{twice}; a group is one setting, run once for each seed")


# ---- The table ----


def abridged(setting: Setting) -> str:
    shown = as_words(dict(itertools.islice(setting.items(), MOST_KNOBS_SHOWN)))
    return f"{shown} and {len(setting) - MOST_KNOBS_SHOWN} more" if len(setting) > MOST_KNOBS_SHOWN else shown


def unnamed_differences(groups: Groups) -> dict[str, Setting]:
    """Where each group leaves the first, but for what its name says. The first has its own values of those knobs."""
    settings = {name: setting_of(runs[0].figures) for name, runs in groups.items()}
    knobs = differing_knobs(list(settings.values()))
    (first, baseline), *others = settings.items()

    def unnamed(name: str, knobs: Iterable[str]) -> Setting:
        named = {word.partition("=")[0] for word in name.split() if "=" in word}
        return {knob: settings[name][knob] for knob in knobs if knob in settings[name] and knob not in named}

    changes = {}
    for name, setting in others:
        changes[name] = unnamed(name, (knob for knob in knobs if setting.get(knob) != baseline.get(knob)))
    changed = {knob for change in changes.values() for knob in change}
    return {first: unnamed(first, (knob for knob in knobs if knob in changed)), **changes}


def seeds_cell(runs: Sequence[StoredRun]) -> str:
    lost = Counter(run.status for run in runs if run.status != "finished")
    others = ", ".join(f"{count} {status}" for status, count in lost.items())
    return f"{len(scored(runs))} ({others})" if lost else str(len(runs))


def group_columns(groups: Groups, metric: str) -> Columns:
    columns = {"group": {name: name for name in groups}}
    differences = unnamed_differences(groups)
    if any(differences.values()):
        columns["knobs that differ"] = {name: abridged(setting) for name, setting in differences.items()}
    columns["seeds"] = {name: seeds_cell(runs) for name, runs in groups.items()}
    steps = {run.get("steps") for run in scored_in(groups)}
    if len(steps) > 1 and None not in steps and metric != "steps":
        samples = samples_of(groups, "steps")
        columns["steps"] = {name: f"{statistics.fmean(sample.values()):,.0f}" for name, sample in samples.items()}
    return columns


def interval(mean: stats.Estimate, spec: str) -> str:
    low, high = mean.interval()
    return "-" if math.isnan(low) else f"{low:{spec}} to {high:{spec}}"


def score_columns(samples: Samples, whole: Samples, metric: str) -> Columns:
    means = {name: stats.estimate(sample.values()) for name, sample in samples.items()}
    spec = ",.4f" if all(abs(each.mean) < 100 for each in means.values()) else ",.1f"
    columns = {
        metric: {name: number(each.mean, spec) for name, each in means.items()},
        "std. error": {name: number(each.standard_error, spec) for name, each in means.items()},
        f"{stats.CONFIDENCE:.0%} interval": {name: interval(each, spec) for name, each in means.items()},
    }
    if len(whole) > 1:
        first, *others = whole
        changes = {name: stats.difference(whole[first], whole[name]) for name in others}
        columns["change"] = {name: number(each.mean, "+" + spec) for name, each in changes.items()}
        columns["its interval"] = {name: interval(each, "+" + spec) for name, each in changes.items()}
        columns["p"] = {name: number(each.p_nonzero(), ".2g") for name, each in changes.items()}
    return columns


def record_column(groups: Groups) -> Columns:
    """The rule is in nats a token. Going through bpb puts every tokenizer in the first group's tokens."""
    measured = [run for run in scored_in(groups) if run.get("val_tokens") and run.get("val_bytes")]
    if len(groups) < 2 or not measured or is_held_out(measured[0]):
        return {}
    nats_per_bpb = math.log(2) * figure(measured[0], "val_bytes") / figure(measured[0], "val_tokens")
    (_, baseline), *candidates = samples_of(groups, "val_bpb", nats_per_bpb).items()
    cells = {}
    for name, candidate in candidates:
        passed, p = stats.record_test(baseline, candidate)
        cells[name] = "-" if math.isnan(p) else f"{'yes' if passed else 'no'} (p = {p:.2g})"
    return {f"wins by {stats.RECORD_MARGIN_NATS} nats at p < {stats.RECORD_ALPHA}": cells}


# ---- The notes under it ----


def method_notes(samples: Samples) -> Iterator[str]:
    if len(samples) < 2:
        return
    (first, baseline), *others = samples.items()
    if len(baseline) < 2:
        return
    unpaired = [name for name, sample in others if not stats.is_paired(baseline, sample)]
    if len(unpaired) < len(others):
        yield f"The change, its interval and p are from a two-sided t-test against {first}, paired by seed."
    if unpaired:
        yield f"The seeds of {', '.join(unpaired)} are not those of {first}: Welch's unpaired test is used."
    elif len(others) > 1:
        yield f"Friedman test over all {len(samples)} groups: p = {stats.friedman(list(samples.values())):.2g}."
    if len(others) > 1:
        yield f"With {len(others)} comparisons, a verdict needs p < {threshold(samples):.2g}."


def caveats(groups: Groups) -> Iterator[str]:
    subsets = [name for name, runs in groups.items() if any(run.get("val_subset") for run in runs)]
    everyone = scored_in(groups)
    if any(map(is_held_out, everyone)):
        yield "The scores are on text held out from the training data, and not on the validation split."
    elif subsets:
        who = "Every group" if len(subsets) == len(groups) else ", ".join(subsets)
        yield f"{who} was scored on a subset of the validation split."
    for name, runs in groups.items():
        if mixed := differing_knobs([setting_of(run.figures) for run in scored(runs)]):
            yield f"The runs of {name} differ in more than the seed: {', '.join(sorted(mixed))}."
        if any(run.get("val_bytes") is None for run in scored(runs)):
            yield f"{name} does not give val_bytes, so it may have been scored on other text."
    timed = [run for run in everyone if run.get("config.max_wallclock_seconds") and run.get("steps")]
    if any(differ(timed[0], run, "hardware") for run in timed):
        yield "These runs had a time limit and different hardware, so their scores also compare the machines."
    if any(len(runs) == 1 for runs in groups.values()):
        yield "A group needs two or more seeds for an error or a test."


def losses(name: str, runs: Sequence[StoredRun]) -> Iterator[str]:
    """The mean of the runs that survived would flatter their group, so it is not tested."""
    for status in "diverged", "failed", "unfinished":
        if lost := [run for run in runs if run.status == status]:
            verb = "is unfinished" if status == "unfinished" else status
            cause = f": {lost[0].get('cause')}" if status == "failed" else "."
            yield f"{name} {verb} in {len(lost)} of {counted(len(runs), 'seed')}, and is not compared{cause}"


def compare_groups(groups: Groups, metric: str = "val_bpb") -> Comparison:
    """The baseline is the first group whose runs all have a score."""
    for name, runs in groups.items():
        check_group(name, runs)
    check_comparable(scored_in(groups), metric)
    whole_groups = {name: runs for name, runs in groups.items() if len(scored(runs)) == len(runs)}
    whole = samples_of(whole_groups, metric)
    columns = group_columns(groups, metric) | score_columns(samples_of(groups, metric), whole, metric)
    if metric in HEADLINE_METRICS:
        columns |= record_column(whole_groups)
    rows = [[cells.get(name, "") for cells in columns.values()] for name in groups]
    notes = [*method_notes(whole), *caveats(groups)]
    lost = [sentence for name, runs in groups.items() for sentence in losses(name, runs)]
    return Comparison(list(columns), rows, notes, [*lost, *verdicts(whole, metric)])
