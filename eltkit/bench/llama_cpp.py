"""Running llama.cpp's programs, and reading the predictions that llama-perplexity saves.

Scores come from that file and not from the program's output, whose last lines are lost when the machine is busy.
"""

from __future__ import annotations

import struct
import subprocess
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from eltkit.errors import require

MAGIC = b"_logits_"
HEADER = struct.Struct("<8sIII")  # the magic, the tokens in a context, the vocabulary's size, and the contexts


def call(*words: object) -> str:
    """Run a program, and return its standard output."""
    done = subprocess.run(list(map(str, words)), stdin=subprocess.DEVNULL, capture_output=True, errors="replace")
    last_lines = "\n".join(done.stderr.splitlines()[-5:])
    require(done.returncode == 0, f"{words[0]} ended with status {done.returncode}:\n{last_lines}")
    return done.stdout


def reading(text: Path, context: int, threads: int) -> list[object]:
    """The options for reading a file as it is, one context at a time. BOS replaces the first token of each."""
    return ["-f", text, "--no-escape", "--ctx-size", context, "--batch-size", context, "--threads", threads]


def saved_predictions(path: Path) -> Iterator[Tensor]:
    """For each context, log-probabilities [n, V] from its middle to its last token but one.

    After the header come the tokens. A prediction is then a step, a least value, and a count of steps for each token.
    """
    problem = "llama-perplexity saved its predictions only in part, or in a form that this version cannot read"
    size = path.stat().st_size
    require(size > HEADER.size + 4, problem)
    with path.open("rb") as file:
        magic, context, vocabulary, contexts = HEADER.unpack(file.read(HEADER.size))
        require(magic == MAGIC, problem)
        record = np.dtype([("step", "<f4"), ("least", "<f4"), ("counts", "<u2", vocabulary + vocabulary % 2)])
        scored = context - 1 - context // 2
        start = file.seek(HEADER.size + 4 * contexts * context)
        require(size == start + contexts * scored * record.itemsize, problem)
        for _ in range(contexts):
            rows = np.frombuffer(file.read(scored * record.itemsize), record)
            values = rows["least"][:, None] + rows["step"][:, None] * rows["counts"][:, :vocabulary]
            yield torch.from_numpy(values).double().log_softmax(-1)
