"""Compare groups of runs with the first group: means, intervals, a verdict and the challenge's record rule.

    elt compare runs
    elt compare flat='runs/flat-*' looped='runs/looped-*' --metric nn_bpb
    elt compare records/old records/new

A group is one setting, run once for each seed. The runs at a path without a name are grouped by their settings.
"""

import argparse
import glob
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from eltkit.errors import require
from eltkit.experiments.comparison import MOST_KNOBS_SHOWN, Groups, compare_groups
from eltkit.experiments.sweep_folder import is_sweep, read_groups
from eltkit.runs import StoredRun, find_runs, read_runs
from eltkit.runs.folder import LOG, RESULT, SUBMISSION, is_run
from eltkit.runs.settings import as_words, differing_knobs, names_by_place, seed_groups, setting_of


class Argument(NamedTuple):
    text: str
    name: str  # empty if it has none
    paths: list[Path]


def parse_argument(text: str) -> Argument:
    """[NAME=]PATH, where PATH may be a pattern."""
    name, _, pattern = text.partition("=")
    if not pattern or glob.glob(text) or Path(text).exists():  # a folder may be called lr=0.02
        name = ""
        pattern = text
    path = Path(pattern).expanduser()
    matches = [] if path.exists() else [Path(match) for match in sorted(glob.glob(str(path)))]
    folders = [match for match in matches if match.is_dir()]
    files = [match for match in matches if match.name in (RESULT, SUBMISSION)]
    return Argument(text, name, folders or files or [path])


def load_runs(path: Path, depth: int) -> list[StoredRun]:
    """The runs of a run's folder or of a record's, or else of those up to `depth` folders below.

    Skipping a run that died would flatter its group, so it is refused, unless a sweep has said how it ended.
    """
    unfinished = f"has no {RESULT} or {SUBMISSION}; a run writes its result only when it finishes"
    require(path.exists(), f"{path} does not exist")
    folders = find_runs(path, depth)
    if not is_run(path):
        folders = sorted({*folders, *(log.parent for log in path.glob(f"*/{LOG}"))})
    require(folders, f"{path} {unfinished}")
    runs = [run for folder in folders for run in read_runs(folder)]
    for run in runs:
        require(run.status != "unfinished", f"{run} {unfinished}")
    return runs


def by_setting(runs: Sequence[StoredRun]) -> Iterator[tuple[str, list[StoredRun]]]:
    """Groups are named by the knobs that differ if those are few and tell them apart, and else by their place."""
    groups = seed_groups(runs) or [[]]
    settings = [setting_of(group[0].figures) for group in groups if group]
    knobs = differing_knobs(settings)
    names = [as_words({knob: setting[knob] for knob in knobs if knob in setting}) for setting in settings]
    if len(groups) == 1:
        names = [""]
    elif len(knobs) > MOST_KNOBS_SHOWN or "SCRIPT" in knobs or not all(names) or len(set(names)) < len(names):
        names = names_by_place([[str(run.folder) for run in group] for group in groups])
    yield from zip(names, groups, strict=True)


def groups_at(argument: Argument) -> Groups:
    """The groups of an argument that has no name."""
    if len(argument.paths) == 1 and is_sweep(argument.paths[0]):
        return read_groups(argument.paths[0])
    runs = [run for path in argument.paths for run in load_runs(path, depth=2)]
    return {name or argument.text: group for name, group in by_setting(runs)}


def load_groups(arguments: Sequence[Argument]) -> Groups:
    """Arguments with one name form one group."""
    groups: dict[str, list[StoredRun]] = {}
    for argument in arguments:
        if argument.name:
            runs = [run for path in argument.paths for run in load_runs(path, depth=1)]
            groups.setdefault(argument.name, []).extend(runs)
            continue
        for name, group in groups_at(argument).items():
            is_clear = len(arguments) == 1 or name.startswith(argument.text)
            groups.setdefault(name if is_clear else f"{argument.text} {name}", []).extend(group)
    return groups


def add_metric(parser: argparse.ArgumentParser) -> None:
    text = "a number in result.json, such as nn_bpb, steps or bpb_by_loops.2 (default: %(default)s)"
    parser.add_argument("--metric", default="val_bpb", help=text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.add_argument(
        "groups",
        nargs="+",
        metavar="[NAME=]PATH",
        help="a run, a record, a sweep, a folder of runs, or a quoted pattern such as 'runs/flat-*'. "
        "All that has one NAME is one group. The first group is the baseline",
    )
    add_metric(parser)


def run(args: argparse.Namespace) -> None:
    groups = load_groups([parse_argument(text) for text in args.groups])
    print(compare_groups(groups, args.metric))
