"""A network's states on disk, one file for each window of text.

A file's name is a hash of all that decides its states, so none is ever stale. It ends with a checksum, so one that was
damaged, or cut short by a kill, is computed again.
"""

from __future__ import annotations

import hashlib
import shutil
import zlib
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from train_elt import UserError

FORMAT = 1
SPARE_BYTES = 2**31  # the cache stops growing when its disk has no more than this left
CHECKSUM_BYTES = 4


def tensors_sha256(tensors: Iterable[tuple[str, Tensor]], preface: str = "") -> str:
    digest = hashlib.sha256(preface.encode())
    for name, tensor in tensors:
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(tensor.detach().flatten().cpu().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def identity(model: nn.Module, settings: str) -> str:
    return tensors_sha256([*model.named_parameters(), *model.named_buffers()], f"{FORMAT} {settings}")[:32]


def checksum(path: Path, body: bytes | memoryview) -> bytes:
    return zlib.crc32(body, zlib.crc32(path.name.encode())).to_bytes(CHECKSUM_BYTES, "little")


class Cache:
    """The folder of one network."""

    def __init__(self, folder: Path, dtype: torch.dtype) -> None:
        self.folder = folder
        self.dtype = dtype

    def path(self, tokens: np.ndarray, count: int) -> Path:
        name = hashlib.sha256(np.append(tokens, count).astype("<i8").tobytes()).hexdigest()[:32]
        return self.folder / f"{name}.states"

    def read(self, tokens: np.ndarray, count: int) -> Tensor | None:
        """The states [count, D] at the last positions of a row of tokens."""
        path = self.path(tokens, count)
        try:
            stored = memoryview(bytearray(path.read_bytes()))
        except OSError:
            return None
        body = stored[:-CHECKSUM_BYTES]
        if not body or stored[-CHECKSUM_BYTES:] != checksum(path, body):
            return None
        return torch.frombuffer(body, dtype=self.dtype).view(count, -1)

    def write(self, tokens: np.ndarray, states: Tensor) -> None:
        path = self.path(tokens, len(states))
        body = states.cpu().numpy().tobytes()
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            if shutil.disk_usage(self.folder).free > SPARE_BYTES:
                path.write_bytes(body + checksum(path, body))
        except OSError as error:
            problem = f"the cache {self.folder.parent} cannot be written: {error.strerror}"
            raise UserError(f"{problem}. Name another with --cache, or give --no-cache") from None
