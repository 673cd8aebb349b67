"""Compiling format 1's two C files, with the flags that decide how they round."""

from __future__ import annotations

import ctypes
import functools
import os
import platform
import shlex
import subprocess
import tempfile
from pathlib import Path

from train_elt import UserError

FLAGS = {
    "mixer.c": "-O3 -fno-math-errno -fno-trapping-math -fPIC -shared",
    "replay.c": "-O3 -fopenmp-simd -fno-math-errno -fPIC -shared",
}


def source(name: str) -> str:
    return Path(__file__).with_name(name).read_text("utf-8")


@functools.cache
def library(name: str) -> ctypes.CDLL:
    compiler = os.environ.get("CC") or "cc"
    native = "-march=native" if platform.machine() in ("x86_64", "AMD64") else ""
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/library.so"
        try:
            command = [*shlex.split(f"{compiler} {FLAGS[name]} {native}"), "-x", "c", "-", "-o", path, "-lm"]
            subprocess.run(command, input=source(name), text=True, capture_output=True, check=True)
            return ctypes.CDLL(path)
        except (OSError, ValueError, subprocess.CalledProcessError) as error:
            cause = getattr(error, "stderr", "").strip()[-500:] or error
            raise UserError(f"decoding needs a C compiler, and CC={compiler} failed: {cause}") from None
