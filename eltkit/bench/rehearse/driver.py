"""Building the null GPU's driver for the installed torch, and reading its counters from a process that preloads it."""

from __future__ import annotations

import ctypes
import functools
import os
import re
import shutil
import subprocess
from pathlib import Path

import torch

from train_elt import require

SOURCE = Path(__file__).with_name("nullgpu.c")
LIBRARY = "libcuda.so.1"
PACKAGES = Path(torch.__file__).parent.parent
TRITON_BACKEND = PACKAGES / "triton/backends/nvidia"
TORCH_LIBRARIES = ["c10_cuda", "torch_cuda", "torch_python", "torch_cuda_linalg", "caffe2_nvrtc"]
ENTRY_POINT = re.compile(r"cuda[A-Z]|cu[A-Z]|cublas|cusolverDn|nccl[A-Z]")
LEFT_ALONE = re.compile(r"ErrorString|ErrorName|^cuFile")  # the real ones need no GPU, or are never called


def output_of(*command: str | Path) -> str:
    done = subprocess.run(command, capture_output=True, text=True)
    require(done.returncode == 0, f"{command[0]} failed to build the null GPU: {done.stderr[-500:]}")
    return done.stdout


def entry_points() -> list[str]:
    """The functions of CUDA, cuBLAS, cuSOLVER and NCCL that torch or Triton calls."""
    libraries = [PACKAGES / f"torch/lib/lib{name}.so" for name in TORCH_LIBRARIES]
    names = {"cuInit", *re.findall(r" U (\w+)", output_of("nm", "--dynamic", "--undefined-only", *libraries))}
    for source in ("driver.c", "driver.py"):
        names.update(re.findall(r"\b(cu[A-Z]\w+)\(", (TRITON_BACKEND / source).read_text()))
    return sorted(name for name in names if ENTRY_POINT.match(name) and not LEFT_ALONE.search(name))


def cuda_headers() -> list[Path]:
    return list(PACKAGES.glob("nvidia/**/driver_types.h"))


def require_cuda_build() -> None:
    is_usable = torch.version.cuda and cuda_headers()
    require(is_usable, "this needs PyPI's CUDA build of torch for Linux, which `make gpu-rehearse` installs")
    for program in ("gcc", "nm"):
        require(shutil.which(program), f"the null GPU is built with {program}: install it")


def build(folder: Path) -> dict[str, str]:
    """Compile the driver into a folder. Returns the variables under which a new process uses it."""
    stubs = folder / "stubs.c"
    stubs.write_text("".join(f"__attribute__((weak)) int {name}() {{ return 0; }}\n" for name in entry_points()))
    includes = [f"-I{cuda_headers()[0].parent}", f"-I{TRITON_BACKEND / 'include'}"]
    flags = ["-O1", "-shared", "-fPIC", f"-Wl,-soname,{LIBRARY}"]
    output_of("gcc", *flags, *includes, SOURCE, stubs, "-o", folder / LIBRARY, "-ldl", "-lpthread")
    (folder / "libcuda.so").symlink_to(LIBRARY)
    search_path = os.pathsep.join(filter(None, [str(folder), os.environ.get("LD_LIBRARY_PATH")]))
    return dict(LD_PRELOAD=str(folder / LIBRARY), LD_LIBRARY_PATH=search_path, TRITON_LIBCUDA_PATH=str(folder))


@functools.cache
def counter(name: str) -> ctypes.c_long:
    """The live count of "launches", "syncs" or "collectives"."""
    return ctypes.c_long.in_dll(ctypes.CDLL(LIBRARY), f"null_{name}")
