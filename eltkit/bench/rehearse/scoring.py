"""Measuring the parts of scoring, from an empty compile cache."""

from __future__ import annotations

import dataclasses
import functools
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch._inductor.utils import fresh_cache

import train_elt
from eltkit.bench.phases import around
from eltkit.bench.rehearse.meter import Cost, counted
from eltkit.bench.rehearse.projection import Part, Targets
from eltkit.bench.rehearse.stand_ins import NullWorld
from train_elt import Mixer, Validation

PROOF = "the proof of causality"
ANYTIME = "the score at each L"
NETWORK = "the network alone"
HEADLINE = "the headline's network, with any test-time training"


def compiler_start_seconds() -> float:
    """The CPU seconds that the first graph of a process costs, however small it is."""
    before = Cost.so_far()
    with fresh_cache():
        torch.compile(lambda x: x + 1)(torch.zeros(1, device="cuda"))
    return before.until_now().cpu_seconds


class ScoringMeter:
    """Each part runs up to three times: cold, warm to time the host, and once more to count its work."""

    def __init__(self, targets: Targets, anytime_targets: Targets, text: np.ndarray, world: NullWorld) -> None:
        self.targets = targets
        self.anytime_targets = anytime_targets
        self.text = text
        self.world = world
        self.compile_seconds = 0.0
        self.proof_seconds = 0.0  # it does not grow with the split, and it is bound by the host
        self.graphs = 0
        self.parts: dict[str, Part] = {}
        self.figures: dict[str, dict[str, Any]] = {}
        self.cpu_seconds = 0.0  # of all calls of all parts
        self.mixer_seconds: list[float] = []  # two threads append to it
        self.is_on_clock = False  # the float model's score is not, though it compiles what the artifact's needs
        self.is_in_part = False

    @contextmanager
    def measuring(self) -> Iterator[None]:
        """Forget all that was compiled, as a new process under ARTIFACT would have, and let rank 0 score it all."""
        torch.compiler.reset()
        with (
            fresh_cache(),
            self.world.alone(),
            around(train_elt, "prove_scoring", functools.partial(self.part, PROOF)),
            around(Validation, "anytime", functools.partial(self.part, ANYTIME)),
            around(Validation, "network", functools.partial(self.part, NETWORK)),
            around(train_elt, "headline_nats", functools.partial(self.part, HEADLINE)),
            around(Mixer, "propose", self.mix),
            around(Mixer, "score", self.mix),
        ):
            yield

    def mix(self, method: Callable[..., Any], *args: Any) -> Any:
        started = time.thread_time()
        result = method(*args)
        self.mixer_seconds.append(time.thread_time() - started)
        return result

    def timed(self, call: Callable[[], Any]) -> tuple[Any, Cost]:
        """The mixer is left out of the cost, since it does not divide among ranks."""
        self.mixer_seconds.clear()
        self.world.traffic.clear()
        self.world.reset_peak_memory()
        before = Cost.so_far()
        result = call()
        cost = before.until_now()
        return result, cost._replace(cpu_seconds=cost.cpu_seconds - sum(self.mixer_seconds))

    def part(self, name: str, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        call = functools.partial(function, *args, **kwargs)
        if self.is_in_part:
            return call()
        self.is_in_part = True
        before = Cost.so_far()
        result, cold = self.timed(call)
        warm = self.timed(call)[1] if cold.graphs else cold
        self.compile_seconds += cold.cpu_seconds - warm.cpu_seconds
        self.graphs += cold.graphs
        if name == PROOF:
            self.proof_seconds = warm.cpu_seconds
        elif self.is_on_clock:
            self.count(name + ", again" if name in self.parts else name, call, warm)
        if self.is_on_clock:
            self.cpu_seconds += before.until_now().cpu_seconds
        self.is_in_part = False
        return result

    def count(self, name: str, call: Callable[[], Any], warm: Cost) -> None:
        traffic_bytes = sum(self.world.traffic)
        with counted(self.text) as counter:
            call()
        self.parts[name] = Part(
            targets=self.anytime_targets if name == ANYTIME else self.targets,
            host_seconds=warm.cpu_seconds,
            gpu_seconds=counter.total().seconds,
            traffic_bytes=traffic_bytes,
        )
        self.figures[name] = dict(
            dataclasses.asdict(self.parts[name]),
            targets=self.parts[name].targets._asdict(),
            syncs=warm.syncs,
            peak_memory_mb=self.world.peak_memory_mb(),
            **counter.figures(),
        )
