"""Run a grid of settings over seeds, and say which is better. The same command goes on where it stopped.

    elt sweep cpu --vary MATRIX_LR 0.008 0.016 0.032 --steps 400 --out runs/lr
    elt sweep cpu --vary SCRIPT train_elt.py mine.py --seconds 60 --out runs/mine
    elt sweep cpu --arm base --arm flat L_MAX=1 ILSD_WEIGHT=0 --out runs/flat

The first setting is the baseline. Runs are scored on text held out from the training data, unless VAL_SPLIT=val.
"""

from __future__ import annotations

import argparse
import dataclasses
import hashlib
import sys
from collections.abc import Sequence
from pathlib import Path

from eltkit.arguments import add_number, add_seeds, at_least
from eltkit.errors import require, user_error
from eltkit.experiments import sweep_folder
from eltkit.experiments.checks import check_arms, gpus_present
from eltkit.experiments.compare import add_metric
from eltkit.experiments.comparison import Groups, compare_groups, figure, scored
from eltkit.experiments.grid import Arm, Knobs, grid, parse_axes, parse_labelled, parse_words
from eltkit.experiments.in_forks import CheckedArm
from eltkit.experiments.runner import OUTPUT, Job, run_jobs
from eltkit.experiments.slots import Slot, cores_present, divide_machine, most_jobs
from eltkit.experiments.sweep_folder import REPORT, TABLE, Entry
from eltkit.report import write_page
from eltkit.report.history import read_histories
from eltkit.report.means import mean_history
from eltkit.runs.folder import StoredRun, read_run
from eltkit.runs.settings import DIGITS, setting_of
from eltkit.tables import counted

ENDLESS = 1_000_000_000  # steps
MOST_PROCESSES = 1024


def add_run_options(parser: argparse.ArgumentParser) -> None:
    add_seeds(parser, "1,2,3", "every setting is run with each")
    jobs = "runs at once, which share the machine equally (default: one on each GPU, or else on each core)"
    parser.add_argument("--jobs", type=at_least(1), metavar="N", help=jobs)
    add_number(parser, "--ranks", 1, 1, "GPUs, or else processes, for each run")
    add_metric(parser)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.usage = "%(prog)s PRESET [KNOB=VALUE ...] --vary KNOB V1 V2 ... --out DIR [options]"
    add = parser.add_argument
    add("preset", metavar="PRESET")
    add("settings", nargs="*", metavar="KNOB=VALUE", help="for every run. SCRIPT=FILE names an edited script")
    vary = "a knob, or SCRIPT, and its values. Repeat it for a grid"
    add("--vary", nargs="+", action="append", default=[], metavar=("KNOB", "VALUE"), help=vary)
    arm = "a named setting, for knobs that change together. Repeat it for each"
    add("--arm", nargs="+", action="append", default=[], metavar=("NAME", "KNOB=VALUE"), help=arm)
    add("--out", type=Path, required=True, metavar="DIR", help=f"for the runs, {TABLE} and {REPORT}")
    budget = parser.add_mutually_exclusive_group()
    budget.add_argument("--steps", type=at_least(1), metavar="N", help="compare at equal steps")
    budget.add_argument("--seconds", type=at_least(0.1), metavar="X", help="or at equal time (default: as the preset)")
    add_run_options(parser)


def budget_knobs(steps: int | None, seconds: float | None) -> Knobs:
    if not steps and not seconds:
        return {}
    return {"ITERATIONS": str(steps or ENDLESS), "MAX_WALLCLOCK_SECONDS": str(seconds or 0)}


def arms_of(args: argparse.Namespace) -> list[Arm]:
    require(
        "=" not in args.preset, f"{args.preset} is no preset: name one first, such as `elt sweep cpu {args.preset}`"
    )
    fixed = parse_words(args.settings)
    require("PRESET" not in fixed, f"PRESET is given twice: the first word, {args.preset}, is the preset")
    budget = budget_knobs(args.steps, args.seconds)
    arms = []
    for arm in grid({"PRESET": args.preset, **fixed}, parse_labelled(args.arm), parse_axes(args.vary)):
        for name in budget:
            require(name not in arm.knobs, f"--steps and --seconds set {name} themselves: give the option or the knob")
        arms.append(dataclasses.replace(arm, knobs={"VAL_SPLIT": "train", **arm.knobs, **budget}))
    return arms


def budget_in_words(arms: Sequence[CheckedArm]) -> str:
    budgets = {(arm.figures["config"]["iterations"], arm.figures["config"]["max_wallclock_seconds"]) for arm in arms}
    if len(budgets) > 1:
        return "with budgets that differ"
    [(steps, seconds)] = budgets
    if not seconds:
        return f"at equal steps ({steps:,})"
    has_step_limit = any(arm.arm.knobs.get("ITERATIONS", str(ENDLESS)) != str(ENDLESS) for arm in arms)
    return f"until {steps:,} steps or {seconds:g} s" if has_step_limit else f"at equal time ({seconds:g} s)"


def introduction(arms: Sequence[CheckedArm], seeds: Sequence[int], slots: Sequence[Slot]) -> str:
    figures = arms[0].figures
    text = "held out from the training data" if figures["val_split"] == "train" else "of the validation split"
    return (
        f"{counted(len(arms), 'setting')} × {counted(len(seeds), 'seed')} {budget_in_words(arms)}, "
        f"{len(slots)} at a time on {slots[0]} each, scored on {figures['val_bytes']:,} bytes {text}."
    )


def entry_of(arm: CheckedArm, slot: Slot) -> Entry:
    """All that an arm's runs must share. Files count by their contents."""
    setting = setting_of(arm.figures) | {"--ranks": str(slot.ranks)}
    if arm.is_timed:
        setting["a run's share of the machine"] = str(slot)
    for knob in "ARTIFACT", "REPLAY":
        path = arm.arm.knobs.get(knob)
        setting[knob] = hashlib.sha256(Path(path).read_bytes()).hexdigest()[:DIGITS] if path else "unset"
    return Entry(arm.arm.name, setting)


def report(jobs: Sequence[Job], heading: str, is_timed: bool, args: argparse.Namespace) -> Groups:
    """Print the comparison, and write it into the page."""
    groups: dict[str, list[StoredRun]] = {}
    for job in jobs:
        groups.setdefault(job.checked.arm.name, []).append(read_run(job.folder))
    comparison = compare_groups(groups, args.metric)
    comparison.notes.insert(0, heading)
    print(f"\n{comparison}\n", flush=True)
    settings = [mean_history(name, read_histories([run.folder for run in runs])) for name, runs in groups.items()]
    write_page(settings, args.out / REPORT, "seconds" if is_timed else "step", comparison=comparison)
    print(f"Every run is in {args.out / TABLE}, and the curves are in {args.out / REPORT}.")
    return groups


def sweep(arms: Sequence[Arm], args: argparse.Namespace) -> Groups:
    """Check the arms, run them with the options of `add_run_options` into `args.out`, and report."""
    processes = (args.jobs or 1) * args.ranks
    require(processes <= MOST_PROCESSES, f"--jobs times --ranks is {processes:,}, and the limit is {MOST_PROCESSES:,}")
    out = args.out
    _, earlier_jobs = sweep_folder.read_plan(out)
    print(f"Checking {counted(len(arms), 'setting')}.", flush=True)
    gpus = gpus_present()
    checked = check_arms(arms, max(args.seeds), args.metric, args.jobs or cores_present(), gpus)
    # Seed by seed, so that a sweep that is cut short has whole pairs, and a slow spell falls on all arms alike.
    jobs = [Job(arm, seed, out) for seed in args.seeds for arm in checked]
    is_timed = any(arm.is_timed for arm in checked)
    usual_jobs = earlier_jobs if is_timed and earlier_jobs else len(jobs)
    slots = divide_machine(args.jobs or min(usual_jobs, most_jobs(gpus, args.ranks)), args.ranks, gpus, is_timed)
    heading = introduction(checked, args.seeds, slots)

    def write_table() -> None:
        runs = sweep_folder.write_table(out, [arm.arm for arm in checked], args.seeds)
        for run in scored(runs)[:1]:
            figure(run, args.metric)  # only a result can show that the metric is misspelt

    with sweep_folder.locked(out):
        sweep_folder.claim(out, {arm.arm.folder: entry_of(arm, slots[0]) for arm in checked}, len(slots))
        print(heading, flush=True)
        write_table()
        try:
            run_jobs(jobs, slots, after_each=write_table)
        except KeyboardInterrupt:
            print("\ninterrupted; the same command goes on from here", file=sys.stderr)
            raise
        groups = report(jobs, heading, is_timed, args)
    if failed := [job.folder / OUTPUT for job in jobs if not job.is_over]:
        raise user_error(f"{counted(len(failed), 'run')} failed: see {failed[0]}. The same command tries again")
    return groups


def run(args: argparse.Namespace) -> None:
    sweep(arms_of(args), args)
