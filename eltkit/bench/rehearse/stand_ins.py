"""What stands in for the other ranks, for values that the null GPU never computes, and for the challenge's text."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

import train_elt
from eltkit.bench.phases import around
from train_elt import Config, Corpus, Stream, World

# FineWeb's documents are about log-normal in length.
PAGE_MEDIAN_CHARACTERS = 1900
PAGE_LOG_SPREAD = 1.0
SCORED_TARGETS = 500_000  # unless test-time training has longer rounds


@dataclass(frozen=True)
class NullWorld(World):
    """Rank 0 of a run. Tensors on the GPU go through the null NCCL, and the other ranks agree with all else."""

    traffic: list[int] = field(default_factory=list)  # the bytes of each sum and broadcast

    @staticmethod
    def of(ranks: int) -> NullWorld:
        device = World.join({}).device
        dist.init_process_group("nccl", rank=0, world_size=ranks, store=dist.HashStore())
        return NullWorld(rank=0, size=ranks, device=device)

    @contextmanager
    def alone(self) -> Iterator[None]:
        """Where rank 0 needs the results of the others, it does their work as well."""
        with mock.patch.dict(vars(self), size=1):
            yield

    def sum(self, tensor: Tensor) -> Tensor:
        self.traffic.append(tensor.nbytes)
        return super().sum(tensor) if tensor.is_cuda else tensor

    def broadcast(self, array: np.ndarray) -> Tensor:
        self.traffic.append(array.nbytes)
        return super().broadcast(array)

    def most(self, *numbers: float) -> list[float]:
        return World().most(*numbers)

    def each(self, work: Callable[..., Any], *arguments: Any) -> list[Any]:
        return [work(*arguments)] * self.size

    def lead(self, work: Callable[..., Any], *arguments: Any) -> Any:
        return work(*arguments)


def with_random_symbols(codes: Any, generator: np.random.Generator) -> Any:
    return codes._replace(symbols=generator.integers(2, size=codes.symbols.shape, dtype=np.uint8))


def made_up_codes(quantize: Callable[..., Any], matrices: Sequence[Any], shift: float, trellis: bool) -> list[Any]:
    """Round one matrix, which runs all of the quantizer's code, and give each random symbols of a bit a weight.

    The null GPU's weights read as zeros, and a file of zeros is too short for the script to load.
    """
    quantize(matrices[:1], shift, trellis)
    generator = np.random.default_rng(0)
    return [with_random_symbols(matrix.codes(shift), generator) for matrix in matrices]


def made_up_levels(round_to_8_bits: Callable[..., Any], weight: Tensor) -> Any:
    """The same for a run with no cap."""
    return with_random_symbols(round_to_8_bits(weight), np.random.default_rng(weight.numel()))


def room_for_one_rank(check_room: Callable[..., None], *args: Any) -> None:
    """The other ranks take none of this machine's memory or disk."""
    with mock.patch.dict(os.environ, LOCAL_WORLD_SIZE="1"):
        check_room(*args)


def web_pages(demo_documents: Callable[..., Any], max_bytes: int) -> tuple[list[str], list[str]]:
    """The demo corpus cut to the lengths of web pages, which decide the cost of attention and of test-time training."""
    train, val = demo_documents(max_bytes)
    text = "".join(train + val)
    generator = np.random.default_rng(0)
    pages = []
    start = 0
    while start < len(text):
        length = math.ceil(PAGE_MEDIAN_CHARACTERS * generator.lognormal(sigma=PAGE_LOG_SPREAD))
        pages.append(text[start : start + length])
        start += length
    return pages[1:], pages[:1]


def one_round(cfg: Config, corpus: Corpus, text: np.ndarray) -> tuple[Config, Corpus]:
    """Score as much of a text as one rank reads in a round, since a round that is not full costs more for a target."""
    targets = cfg.val_max_tokens or SCORED_TARGETS
    if cfg.ttt_by_document and not cfg.val_max_tokens:
        targets = cfg.ttt_batch_size * cfg.ttt_piece_tokens
    # The score at each L must leave some targets out, as on the whole split, or the script would skip a pass.
    cfg = replace(cfg, anytime_max_tokens=min(cfg.anytime_max_tokens, targets // 2))
    return cfg, Corpus(corpus.tokenizer, corpus.train, Stream({"rehearsal": np.resize(text, targets + 1)}))


@contextmanager
def standing_in() -> Iterator[None]:
    torch.backends.cuda.enable_cudnn_sdp(False)  # the null GPU has no cuDNN
    with (
        mock.patch.object(torch.linalg, "cholesky", lambda x: torch.linalg.cholesky_ex(x).L),  # its check reads a value
        # For its own statistics, DistributedDataParallel waits for the GPU in its first ten steps and one in a hundred.
        mock.patch.object(dist.Logger, "set_runtime_stats_and_log", lambda logger: None),
        around(train_elt, "quantize", made_up_codes),
        around(train_elt, "round_to_8_bits", made_up_levels),
        around(train_elt, "check_room", room_for_one_rank),
        around(train_elt, "demo_documents", web_pages),
    ):
        yield
