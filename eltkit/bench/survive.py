"""Kill a fixed-step run at random moments, resume it, and check that it ends as an undisturbed one does.

A moment is an executed line of train_elt.py, drawn within a phase, so that a seed gives the same moments on a busy
machine as on an idle one. The process sends the signal to itself when it gets there.
"""

from __future__ import annotations

import argparse
import dataclasses
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import Any

import torch

import train_elt
from eltkit import tables
from eltkit.bench.forks import PATIENCE_SECONDS, forked, statuses
from eltkit.records.submission import sha256
from eltkit.runs import SCRIPT, clean_environment, launch_command, parse_settings
from eltkit.runs.folder import read_run
from train_elt import Pretrainer, read_checkpoint, require

SETTINGS = dict(PRESET="tiny", CHECKPOINT_SECONDS="1e-9", VAL_MAX_TOKENS="1000")  # a checkpoint after every step
PHASES = {
    Pretrainer.check_model.__code__: "warm-up",
    Pretrainer.warm_up.__code__: "warm-up",
    Pretrainer.train.__code__: "training",
    Pretrainer.save.__code__: "checkpoint",
    Pretrainer.calibrate.__code__: "export",
    Pretrainer.export.__code__: "export",
    train_elt.write_file.__code__: "other writes",
    train_elt.score_artifact.__code__: "scoring",
}
STEPPING = ("training", "checkpoint")  # these take turns, and a resumed run skips what they have done
CHAIN = ("warm-up", *STEPPING, "checkpoint", *STEPPING, "export", "other writes", "scoring", "scoring")
NAMES = list(dict.fromkeys(PHASES.values()))


@dataclass
class Tripwire:
    """Counts the lines that one rank executes in each phase, and signals it at a given one."""

    phase: str = ""
    line: int = 0
    number: int = signal.SIGKILL
    rank: int = 0
    census: Path | None = None  # where to leave the counts when the run ends

    def __call__(self) -> None:
        self.open: list[tuple[FrameType | None, str]] = [(None, "outside")]
        self.counts: Counter[str] = Counter()
        if int(os.environ["RANK"]) == self.rank:
            sys.settrace(self.enter)

    def enter(self, frame: FrameType, event: str, argument: Any) -> Any:
        if frame.f_globals is not vars(train_elt):
            return None
        if frame.f_code in PHASES and self.open[-1][1] != "checkpoint":
            self.open.append((frame, PHASES[frame.f_code]))
        return self.follow

    def follow(self, frame: FrameType, event: str, argument: Any) -> Any:
        opener, phase = self.open[-1]
        if event == "line":
            self.counts[phase] += 1
            if (phase, self.counts[phase]) == (self.phase, self.line):
                os.kill(os.getpid(), self.number)
        elif event == "return" and frame is opener:
            self.open.pop()
        elif event == "return" and frame.f_code is train_elt.run.__code__ and self.census:
            self.census.write_text(json.dumps(self.counts))
        return self.follow


def tensors_in(state: Any) -> Iterator[torch.Tensor]:
    if isinstance(state, torch.Tensor):
        yield state
    elif isinstance(state, (dict, list)):
        for part in state.values() if isinstance(state, dict) else state:
            yield from tensors_in(part)


def fingerprint(folder: Path) -> dict[str, Any]:
    """What two equal runs share. The float state is here because quantization hides small differences."""
    tensors = tensors_in(read_checkpoint(folder)["optimizer"])
    state = b"".join(tensor.flatten().view(torch.uint8).numpy().tobytes() for tensor in tensors)
    val_bpb = read_run(folder).figures["val_bpb"]
    return dict(model=sha256((folder / "model.elt").read_bytes()), state=sha256(state), val_bpb=val_bpb)


@dataclass(frozen=True)
class Outcome:
    """One run, from its first start to its result."""

    stops: list[str]  # the phase of each
    same: bool


class Subject:
    """One setting on some ranks: its undisturbed run, and disturbed ones to hold against it."""

    def __init__(self, root: Path, knobs: Mapping[str, object], ranks: int, seed: int) -> None:
        self.root, self.knobs, self.ranks, self.random = root, knobs, ranks, random.Random(seed)
        folder = self.new_folder()
        census = folder / "lines.json"
        self.start(folder, Tripwire(rank=ranks - 1, census=census))  # the last rank has the least to do
        self.lines, self.expected = json.loads(census.read_bytes()), fingerprint(folder)

    def new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.root))

    def start(self, folder: Path, wire: Tripwire | None = None) -> bool:
        """Start or resume the run in a folder, and say whether it got to its end."""
        with forked([{**self.knobs, "OUT_DIR": folder, "RESUME": 1}] * self.ranks, folder / "output", wire) as ranks:
            ends = statuses(ranks)
        require(None not in ends, f"the run in {folder} hung")
        signalled = wire and ends[wire.rank] in (-wire.number, 128 + wire.number)
        said = (folder / "output").read_text().splitlines()[-1:]
        require(not any(ends) or signalled, f"the run in {folder} failed by itself: {''.join(said)}")
        return not any(ends)

    def moments(self, phases: Sequence[str]) -> Iterator[Tripwire]:
        """A random line in each phase. Those of training are counted from the last, where the run resumes."""
        shares, done = iter(sorted(self.random.random() for phase in phases if phase in STEPPING)), 0.0
        for phase in phases:
            if phase in STEPPING:
                share = next(shares) - done
                done += share
            else:
                share = self.random.random()
            yield Tripwire(phase, 1 + int(share * self.lines[phase]))

    def disturb(self, phases: Sequence[str], number: int = signal.SIGKILL, rank: int = 0) -> Outcome:
        """Stop one run in each of these phases in turn, or until it ends before the moment comes."""
        folder, stops = self.new_folder(), []
        for wire in self.moments(phases):
            if self.start(folder, dataclasses.replace(wire, number=number, rank=rank)):
                break
            stops.append(wire.phase)
        else:
            self.start(folder)
        return Outcome(stops, fingerprint(folder) == self.expected)

    def kills(self, count: int) -> Iterator[Outcome]:
        while count > 0:
            yield (outcome := self.disturb(CHAIN[:count]))
            count -= len(outcome.stops)

    def restarted_by_torchrun(self) -> Outcome:
        """The last rank dies halfway through training, and nothing but torchrun starts the run again."""
        folder = self.new_folder()
        command = [*launch_command(ranks=self.ranks)[:-1], "--max-restarts=1", "-m", "eltkit.bench.survive"]
        env = clean_environment({**self.knobs, "OUT_DIR": folder, "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": 1})
        env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(SCRIPT.parent), env.get("PYTHONPATH")]))
        with (folder / "output").open("w") as output:
            line = str(self.lines["training"] // 2)
            ended = subprocess.run([*command, line], env=env, stdout=output, stderr=output, timeout=PATIENCE_SECONDS)
        require(ended.returncode == 0, f"torchrun did not bring the run in {folder} to its end")
        restarts = (folder / "train.log").read_text().count("resuming after step")
        return Outcome(["training"] * restarts, fingerprint(folder) == self.expected)


def die_at_first_attempt() -> None:
    """What torchrun starts for `restarted_by_torchrun`."""
    line = int(sys.argv.pop())
    if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        Tripwire("training", line, rank=int(os.environ["WORLD_SIZE"]) - 1)()
    train_elt.main()


def table(trials: Mapping[str, Sequence[Outcome]]) -> str:
    rows = []
    for name, outcomes in trials.items():
        stops = Counter(phase for outcome in outcomes for phase in outcome.stops)
        counts = [stops.total(), *(stops[phase] for phase in NAMES), len(outcomes), sum(o.same for o in outcomes)]
        rows.append([name, *counts])
    return tables.table(["trial", "stops", *NAMES, "runs", "same as undisturbed"], rows, aligned=False)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("settings", nargs="*", metavar="KNOB=VALUE", help="overrides of the tiny preset")
    parser.add_argument("--kills", type=int, default=50, help="times that the one-rank run gets SIGKILL (default 50)")
    parser.add_argument("--seed", type=int, default=0, help="seeds the moments")


def run(args: argparse.Namespace) -> int:
    knobs = SETTINGS | parse_settings(args.settings)
    require(args.kills > 0, f"--kills {args.kills}: give at least 1")
    timed = train_elt.load_config(knobs).max_wallclock_seconds
    require(not timed, "a run that follows the clock differs every time: add MAX_WALLCLOCK_SECONDS=0")
    root = Path(tempfile.mkdtemp(prefix="elt-survive-"))
    print(f"working in {root}, which is kept if anything fails", file=sys.stderr)
    one, two = (Subject(root, knobs, ranks, args.seed) for ranks in (1, 2))
    plans = {
        "`kill -9`": one.kills(args.kills),
        "SIGTERM": (one.disturb([phase], signal.SIGTERM) for phase in NAMES),
        "one rank of two dies": (two.disturb(["training", "export", "scoring"], rank=rank) for rank in (0, 1)),
        "`torchrun --max-restarts=1`": (two.restarted_by_torchrun() for _ in range(1)),
    }
    trials: dict[str, list[Outcome]] = {name: [] for name in plans}
    for name, plan in plans.items():
        for outcome in plan:
            trials[name].append(outcome)
            print(f"{name}: {len(outcome.stops)} stops, {'same' if outcome.same else 'DIFFERENT'}", file=sys.stderr)
    print(table(trials))
    require(all(o.same for outcomes in trials.values() for o in outcomes), f"a resumed run differs: see {root}")
    shutil.rmtree(root)
    return 0


if __name__ == "__main__":
    die_at_first_attempt()
