"""What the tests of training share: a very small run, a clock that they control, and a quick compiler."""

import contextlib
import json
import signal
import time

import pytest
import torch
from support import run_tiny, tiny_env

import train_elt as elt
from eltkit.bench.forks import forked, statuses

# Five rows a step, which neither two nor three ranks divide.
SMALL = dict(
    NUM_LAYERS=3, MODEL_DIM=16, NUM_HEADS=2, NUM_KV_HEADS=1, ROPE_DIMS=4, MLP_MULT=2, LOOP_START=1, LOOP_END=1, L_MAX=3,
    ENABLE_LOOPING_AT=0, ILSD_EVERY=2, ILSD_WEIGHT=0.5, TRAIN_SEQ_LEN=16, TRAIN_BATCH_TOKENS=80, ITERATIONS=6,
    MAX_WALLCLOCK_SECONDS=0, TRAIN_LOG_EVERY=1, CALIBRATION_TOKENS=32, VAL_MAX_TOKENS=300, PPM_ENABLED=0,
    PPM_MEMORY_MB=4, TTT_ENABLED=0, COMPILE=0, PRECISION="float32",
)  # fmt: skip
EVERY_STEP = dict(CHECKPOINT_SECONDS=1e-9)


def small_env(folder, data, **knobs):
    return tiny_env(folder, data, **SMALL | knobs)


def run_small(folder, data, **knobs):
    return run_tiny(folder, data, **SMALL | knobs)


def run_forked(folder, data, ranks=1, setup=None, **knobs):
    """Run `main` in real processes. Returns their exit statuses and what they printed."""
    output = folder.with_name(folder.name + ".output")
    output.write_text("")
    with forked([small_env(folder, data, **knobs)] * ranks, output, setup) as processes:
        return statuses(processes), output.read_text()


def small_trainer(folder, data, **knobs):
    """A trainer before its first step."""
    folder.mkdir(exist_ok=True)
    cfg = elt.load_config(small_env(folder, data, **knobs))
    corpus, run_folder = elt.load_corpus(cfg), elt.RunFolder(folder, elt.World())
    cfg = elt.Config(**vars(cfg) | dict(vocab_size=corpus.tokenizer.size))
    return elt.Pretrainer(cfg, run_folder, corpus, elt.Validation(cfg, corpus, run_folder.world, run_folder.log))


def trained(folder, data, **knobs):
    trainer = small_trainer(folder, data, **knobs)
    trainer.warm_up()
    trainer.train()
    return trainer


def read_json(path):
    return json.loads(path.read_bytes())


def metrics(folder, event):
    rows = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [row for row in rows if row["event"] == event]


def flat(tensors):
    return torch.cat([tensor.detach().flatten() for tensor in tensors])


def before(owner, name, action, patch=setattr):
    """Call `action` with the arguments of each call of `owner.name`, just before it."""
    original = getattr(owner, name)

    def wrapper(*args, **kwargs):
        action(*args, **kwargs)
        return original(*args, **kwargs)

    patch(owner, name, wrapper)


def signal_in_step(number, wanted, rank=0):
    """A `setup` for forked ranks: one of them gets a signal in step `wanted`, from 1."""

    def send(optimizer, step, progress):
        if (step + 1, optimizer.world.rank) == (wanted, rank):
            signal.raise_signal(number)

    before(elt.Optimizer, "step", send)


class Clock:
    """Stands in for the script's `time`. Only work moves it, so a limit means the same on a busy machine."""

    strftime = staticmethod(time.strftime)

    def __init__(self, pass_seconds, calibration_seconds=0.05, patch=setattr):
        self.now = 0.0
        patch(elt, "time", self)
        before(elt.Objective, "forward", lambda *_: self.spend(pass_seconds), patch)
        before(elt.Pretrainer, "calibration_batch", lambda *_: self.spend(calibration_seconds), patch)

    def spend(self, seconds):
        self.now += seconds

    def perf_counter(self):
        self.spend(1e-6)
        return self.now


@contextlib.contextmanager
def quick_compiler():
    """Dynamo, with its guards and its refusal of graph breaks, but none of Inductor's minutes."""
    torch._dynamo.reset()
    elt.compiled.cache_clear()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(elt, "backend", "eager")
        try:
            yield
        finally:
            elt.compiled.cache_clear()
            torch._dynamo.reset()
