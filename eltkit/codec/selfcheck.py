"""Checks, before any file is written or read, that this machine and the scripts at hand give format 2's bits.

Users edit the installed script. So a file may depend only on what was released, and on the script that its run keeps.
"""

from __future__ import annotations

import functools
import hashlib
import json
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import torch

import train_elt
from eltkit.codec import kernels, primitives, tapes
from eltkit.codec.machine import SLOTS, Machine, Program, Recording
from eltkit.codec.networks import MISFITS, SHORT_TRIAL, Recorded, trial_logits
from eltkit.codec.predictor import Predictor
from eltkit.elz import Settings
from eltkit.runs import Run
from eltkit.runs.model import kept_script
from eltkit.runs.released import EVERY_PIECE
from eltkit.scripts import Script
from train_elt import SCRIPT, Model, Shape, UserError, require

EXPECTED = Path(__file__).with_name("format2.json")
MIXER_TRIAL = Settings(
    span=1,
    stride=1,
    attention=1,
    loops=1,
    canonical_pairs=False,
    ppm_enabled=True,
    ppm_order=3,
    ppm_memory_mb=1,
    cache_alpha=0.2,
    cache_tau=8.0,
    cache_entropy_power=1.5,
)
OTHER_MIXER = (
    "the mixer in the installed train_elt.py was edited, and files are coded with the released one: add --run-script "
    "if the run is older than the edit, or else move your edit to a copy and restore the installed script. "
    "`elt compress --prove` takes any mixer"
)
OTHER_MODEL = (
    "the model in the installed train_elt.py was edited, and this run keeps no copy of that script, so the file would "
    "be lost at your next edit: add --run-script, or score its model.elt into a new folder, with ARTIFACT=, "
    "and name that"
)


def noise(*shape: int) -> np.ndarray:
    """Floats in -4..4 that use all their bits."""
    words = np.frombuffer(hashlib.shake_128(b"elz").digest(4 * int(np.prod(shape))), "<i4")
    return (words / 2**29).astype(np.float32).reshape(shape)


def digest_of(arrays: Iterable[np.ndarray]) -> str:
    return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()[:16]


def formula_results() -> Iterator[np.ndarray]:
    inputs = np.abs(noise(3, 99))
    inputs[0, 0] = np.array(5, np.int32).view(np.float32)  # so tiny that a CPU can be told to take it for zero
    for name, formula in (kernels.FOR_ANY_NUMBERS | kernels.FOR_REALS).items():
        used = torch.from_numpy(inputs[: sum(letter in formula for letter in "ABC")])
        for dtype in (torch.float32, torch.float64):
            yield primitives.formula(Machine(), name, *used.to(dtype)).numpy()


def program_results() -> Iterator[np.ndarray]:
    """Of a product and attention, at positions that are read together and alone."""
    span = SLOTS + 3
    recording = Recording(span)
    x = tapes.read_tape(recording, torch.from_numpy(noise(span, 20)))
    q, k, v = primitives.matmul(recording, x, torch.from_numpy(noise(20, 3 * 117) / 8)).view(3, 1, 1, 1, -1)
    program = Program(recording, tapes.attend(recording, q, k, v, SLOTS))
    yield program.read(0, SLOTS).copy()
    yield program.read(SLOTS, span - SLOTS).copy()


def mixer_results(script: Script) -> Iterator[np.ndarray]:
    """Over enough tokens for the gate to learn."""
    pieces = [b"", *(b" " * (letter % 2) + bytes([letter]) for letter in range(65, 104))]
    predictor = Predictor(script, MIXER_TRIAL, pieces, bos_id=0)
    for place, logits in enumerate(noise(200, len(pieces))):
        yield predictor.predict(logits).copy()
        predictor.update(1 + place * place % 23)


def kernels_digest() -> str:
    return digest_of([*formula_results(), *program_results()])


def mixer_digest(script: Script) -> str:
    return digest_of(mixer_results(script))


def mixer_text_digest(script: Script) -> str:
    """An edit may act only late in a long text, where no short check would see it. Comments and spaces are free."""
    code = re.sub(r"//[^\n]*|/\*.*?\*/|\s", "", script.MIXER_SOURCE, flags=re.DOTALL)
    return hashlib.sha256("".join([code, *script.FIRST_GATE.split()]).encode()).hexdigest()[:16]


@functools.cache
def model_digest() -> str:
    """Of some logits of the installed script's model, with all its pieces and with noise as weights."""
    with torch.random.fork_rng([]):
        model = Model(Shape(**EVERY_PIECE, lane_start=3, input_smear=True)).requires_grad_(False)
    for parameter in model.parameters():
        parameter.copy_(torch.from_numpy(noise(*parameter.shape) / 8))
    network = Recorded(model, loops=2, window=SHORT_TRIAL, span=SHORT_TRIAL)
    return digest_of([trial_logits(network, model)])


@functools.cache
def expected() -> dict[str, str]:
    return json.loads(EXPECTED.read_bytes())


def has_released_mixer(script: Script) -> bool:
    return mixer_text_digest(script) == expected()["mixer_text"]


def has_released_model() -> bool:
    try:
        return model_digest() == expected()["model"]
    except MISFITS:
        return False


def mixer_script(run: Run) -> Script:
    """The script whose mixer codes files."""
    return run.script if has_released_mixer(run.script) else train_elt


def check_arithmetic(run: Run) -> None:
    """A mixer that was only reworded passes this, and so may read files."""
    script = mixer_script(run)
    is_released = has_released_mixer(script)
    try:
        same_bits = mixer_digest(script) == expected()["mixer"]
    except UserError:  # it does not compile
        require(is_released, OTHER_MIXER)
        raise
    compiler = f"CC={os.environ.get('CC') or 'cc'}"
    inexact = f"{compiler} does not give plain IEEE arithmetic on this machine: name gcc or clang in CC, with no flags"
    # This follows the mixer's trial, since loading a library can make a CPU flush tiny numbers to zero.
    require(kernels_digest() == expected()["kernels"], inexact)
    require(same_bits, f"{inexact}. Or else {OTHER_MIXER}" if is_released else OTHER_MIXER)


def check_for_writing(run: Run) -> None:
    require(has_released_mixer(mixer_script(run)), OTHER_MIXER)
    check_arithmetic(run)
    if run.script is train_elt:
        kept = kept_script(run.folder)
        is_kept = kept.is_file() and kept.read_bytes() == SCRIPT
        require(is_kept or has_released_model(), OTHER_MODEL)
