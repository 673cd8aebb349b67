"""A check, before any file is written or read, that this machine and the installed mixer give format 2's bits."""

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

from eltkit.codec import kernels, primitives, tapes
from eltkit.codec.machine import SLOTS, Machine, Program, Recording
from eltkit.codec.predictor import Predictor
from train_elt import FIRST_GATE, MIXER_SOURCE, Config, UserError, require

EXPECTED = Path(__file__).with_name("format2.json")
OTHER_MIXER = (
    "the mixer in the installed train_elt.py was edited, and files are coded with the released one: install the "
    "released script, keep your edit in a copy, and use `elt compress --prove --run-script` for that"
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


def mixer_results() -> Iterator[np.ndarray]:
    """Over enough tokens for the gate to learn."""
    pieces = [b"", *(b" " * (letter % 2) + bytes([letter]) for letter in range(65, 104))]
    knobs = dict(ppm_order=3, ppm_memory_mb=1, cache_alpha=0.2, cache_tau=8.0, cache_entropy_power=1.5)
    predictor = Predictor(Config(ppm_enabled=True, cache_enabled=True, **knobs), pieces, 0, 0)  # type: ignore[arg-type]
    for place, logits in enumerate(noise(200, len(pieces))):
        yield predictor.predict(logits).copy()
        predictor.update(1 + place * place % 23)


def kernels_digest() -> str:
    return digest_of([*formula_results(), *program_results()])


def mixer_digest() -> str:
    return digest_of(mixer_results())


def mixer_text_digest() -> str:
    """An edit may act only late in a long text, where no short check would see it. Comments and spaces are free."""
    code = re.sub(r"//[^\n]*|/\*.*?\*/|\s", "", MIXER_SOURCE, flags=re.DOTALL)
    return hashlib.sha256("".join([code, *FIRST_GATE.split()]).encode()).hexdigest()[:16]


@functools.cache
def expected() -> dict[str, str]:
    return json.loads(EXPECTED.read_bytes())


def check_arithmetic(for_writing: bool) -> None:
    """A mixer that was only reworded may still read files. It cannot be trusted to write them."""
    same_text = mixer_text_digest() == expected()["mixer_text"]
    require(same_text or not for_writing, OTHER_MIXER)
    compiler = f"CC={os.environ.get('CC') or 'cc'}"
    inexact = f"{compiler} does not give plain IEEE arithmetic on this machine: name gcc or clang in CC, with no flags"
    require(kernels_digest() == expected()["kernels"], inexact)
    try:
        same_bits = mixer_digest() == expected()["mixer"]
    except UserError:  # it does not compile
        require(same_text, OTHER_MIXER)
        raise
    require(same_bits, f"{inexact}. Or else {OTHER_MIXER}" if same_text else OTHER_MIXER)
