"""The process that preloads the null GPU: it calls the script's `run`, measures it, and writes the report."""

from __future__ import annotations

import dataclasses
import os
import sys
import traceback
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch

import train_elt
from eltkit.bench.gpu import CHALLENGE_TARGETS
from eltkit.bench.phases import SAVING, STEPS, WARM_UP, Phases, around
from eltkit.bench.rehearse.meter import Cost, counted
from eltkit.bench.rehearse.projection import MixerSeconds, Targets, project, time_mixer
from eltkit.bench.rehearse.report import REPORT
from eltkit.bench.rehearse.scoring import HEADLINE, PROOF, ScoringMeter, compiler_start_seconds
from eltkit.bench.rehearse.stand_ins import NullWorld, one_round, standing_in
from eltkit.bench.rehearse.steps import StepMeter, kind_of, step_failures, step_figures
from eltkit.bench.rehearse.work import annotate_kernels
from eltkit.runs import read_runs
from train_elt import Config, Corpus, Pretrainer, UserError, keep_freed_memory, write_json

SAMPLE_TOKENS = 4_000_000  # of text, on which attention is counted and the mixer is timed

Function = Callable[..., Any]


class StepsDone(Exception):
    """Ends a rehearsal that was asked for the steps alone."""


class Rehearsal:
    """Each method after `run` stands around the script's function of its name, which is its first argument."""

    cfg: Config
    corpus: Corpus
    text: np.ndarray
    scoring: ScoringMeter

    def __init__(self, world: NullWorld, folder: Path, steps_only: bool) -> None:
        self.world = world
        self.folder = folder
        self.steps_only = steps_only
        self.report: dict[str, Any] = dict(failures=[], torch=torch.__version__, ranks=world.size)
        self.start_seconds = Cost.so_far().cpu_seconds
        self.until_the_end = ExitStack()
        self.phases = Phases(world)
        self.report["peak_memory_mb"] = self.phases.peaks_mb

    def run(self) -> None:
        with (
            standing_in(),
            around(train_elt, "prepare", self.prepare),
            around(Pretrainer, "check_model", self.check_model),
            around(Pretrainer, "train", self.train),
            around(Pretrainer, "calibrate", self.calibrate),
            around(Pretrainer, "export", self.export),
            around(train_elt, "score_artifact", self.score_artifact),
            self.phases.measuring(),
            self.until_the_end,
            suppress(StepsDone),
        ):
            train_elt.run(os.environ, self.world)

    def prepare(self, prepare: Function, *args: Any) -> Any:
        cfg, corpus, hashes = prepare(*args)
        self.report["config"] = dataclasses.asdict(cfg)
        stream = max(corpus.train, corpus.val, key=len)
        self.text = stream.read(0, min(len(stream), SAMPLE_TOKENS))
        self.cfg, self.corpus = one_round(cfg, corpus, self.text)
        targets = Targets(len(self.corpus.val) - 1, CHALLENGE_TARGETS)
        anytime = Targets(self.cfg.anytime_max_tokens, min(cfg.anytime_max_tokens, CHALLENGE_TARGETS))
        self.scoring = ScoringMeter(targets, anytime if anytime.rehearsed else targets, self.text, self.world)
        if self.cfg.compile and not self.steps_only:
            self.scoring.compile_seconds += compiler_start_seconds()
        if self.cfg.artifact:
            self.until_the_end.enter_context(self.scoring.measuring())
        return self.cfg, self.corpus, hashes

    def check_model(self, check_model: Function, *args: Any) -> None:
        """Its kernels all run. Every difference that it looks for reads as zero, so it proves nothing."""
        with self.world.alone():
            check_model(*args)
        self.report["check_peak_memory_mb"] = self.world.peak_memory_mb()

    def train(self, train: Function, *args: Any) -> None:
        waits = self.cfg.optimizer_state == "disk"  # for each copy between the GPU and the file
        meter = StepMeter(self.text, waits)

        def begin_step(learn: Function, trainer: Pretrainer, step: int, progress: float) -> Any:
            meter.begin(step + 1, kind_of(trainer.drawn_plan(step, progress)))
            return learn(trainer, step, progress)

        with around(Pretrainer, "learn", begin_step), meter.open:
            train(*args)
        rows = read_runs(self.folder)[0].read_metrics().rows
        logged = {row["step"] for event in ("step", "validation", "held_out") for row in rows[event]}
        self.report["steps"] = step_figures(meter.steps, logged)
        self.report["failures"] += step_failures(meter.steps, logged, waits)
        self.phases.note()
        self.report["train_peak_memory_mb"] = max(self.phases.peaks_mb[phase] for phase in (WARM_UP, STEPS, SAVING))
        self.report["reserved_memory_mb"] = torch.cuda.memory_reserved() / 1e6
        if not any(self.folder.glob("*.ckpt")):
            self.report["failures"].append("no checkpoint was saved")
        if self.steps_only:
            raise StepsDone

    def calibrate(self, calibrate: Function, *args: Any) -> Any:
        with counted(self.text) as counter:
            calibration = calibrate(*args)
        self.report["calibration"] = dict(counter.figures(), peak_memory_mb=self.world.peak_memory_mb())
        return calibration

    def export(self, export: Function, *args: Any) -> bytes:
        with self.world.alone():
            blob = export(*args)
        self.until_the_end.enter_context(self.scoring.measuring())
        return blob

    def score_artifact(self, score_artifact: Function, *args: Any) -> Any:
        scoring = self.scoring
        scoring.is_on_clock = True
        before = Cost.so_far()
        figures = score_artifact(*args)
        fixed = {
            "starting Python and torch": self.start_seconds,
            "loading the artifact": before.until_now().cpu_seconds - scoring.cpu_seconds,
            "compiling": scoring.compile_seconds,
            PROOF: scoring.proof_seconds,
        }
        self.report["scoring"] = dict(
            cold_compile_cpu_seconds=scoring.compile_seconds, graphs=scoring.graphs, parts=scoring.figures
        )
        mixer = time_mixer(self.cfg, self.corpus.tokenizer, self.text) if self.cfg.mixes else MixerSeconds()
        self.report["projected_evaluation"] = project(fixed, scoring.parts, HEADLINE, mixer)
        return figures


def main() -> None:
    keep_freed_memory()
    annotate_kernels()
    folder = Path(os.environ["OUT_DIR"])
    rehearsal = Rehearsal(NullWorld.of(int(os.environ["WORLD_SIZE"])), folder, "--steps-only" in sys.argv)
    try:
        rehearsal.run()
    except UserError as error:
        rehearsal.report["failures"].append(str(error))
    except Exception as error:
        traceback.print_exc()
        rehearsal.report["failures"].append(f"the run crashed with {type(error).__name__}: {error}")
    folder.mkdir(parents=True, exist_ok=True)
    write_json(folder / REPORT, rehearsal.report)
    sys.stdout.flush()
    os._exit(0)  # NCCL's threads would outlive the null GPU


if __name__ == "__main__":
    main()
