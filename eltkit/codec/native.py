"""Compiling the codec's C so that it rounds in the same way everywhere."""

from __future__ import annotations

import ctypes
from collections.abc import Mapping
from pathlib import Path

from train_elt import compile_c

# These follow any flags in CC, and so overrule them.
FLAGS = "-O3 -fno-fast-math -fno-unsafe-math-optimizations -ffp-contract=off -fno-math-errno -fno-trapping-math -fwrapv"
C_TYPES = {"pointer": ctypes.c_void_p, "int": ctypes.c_int, "int64": ctypes.c_int64, "void": None}


def c_file(name: str) -> str:
    return Path(__file__).with_name(name).read_text("utf-8")


def build(source: str, signatures: Mapping[str, str]) -> ctypes.CDLL:
    """A signature lists the types of a function's result and of its arguments."""
    library = compile_c(source, FLAGS, "Install gcc or clang, or name one in CC.")
    for name, signature in signatures.items():
        function = getattr(library, name)
        function.restype, *arguments = (C_TYPES[word] for word in signature.split())
        function.argtypes = arguments
    return library


def constant(library: ctypes.CDLL, name: str) -> int:
    return ctypes.c_int.in_dll(library, name).value
