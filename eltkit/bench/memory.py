"""Make a run, or resume one, and print the peak memory of each of its phases, even if it is stopped.

On a CPU that is resident memory, which only Linux can measure phase by phase. It includes what the heap keeps of
earlier phases, as a run's does.
"""

from __future__ import annotations

import argparse

import train_elt
from eltkit.bench.phases import Phases, peaks_table
from eltkit.runs import parse_settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("settings", nargs="*", metavar="KNOB=VALUE", help="such as PRESET=1b OUT_DIR=DIR RESUME=1")


def run(args: argparse.Namespace) -> None:
    knobs = parse_settings(args.settings)
    train_elt.keep_freed_memory()
    phases = Phases(train_elt.World.join({}))
    try:
        with phases.measuring():
            train_elt.run(knobs, phases.world)
    finally:
        if len(phases.peaks_mb) > 1:  # or its settings were refused
            print(peaks_table(phases.peaks_mb))
