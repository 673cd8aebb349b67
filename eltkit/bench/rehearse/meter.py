"""What a stretch of the run costs."""

from __future__ import annotations

import functools
import resource
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

import train_elt
from eltkit.bench.phases import around
from eltkit.bench.rehearse import driver
from eltkit.bench.rehearse.work import WorkCounter, mean_keys, unseen_by_guards
from train_elt import Model


class Cost(NamedTuple):
    cpu_seconds: float  # of all threads, and of programs such as ptxas
    launches: int
    syncs: int
    collectives: int
    graphs: int

    @staticmethod
    def so_far() -> Cost:
        children = resource.getrusage(resource.RUSAGE_CHILDREN)
        return Cost(
            cpu_seconds=time.process_time() + children.ru_utime + children.ru_stime,
            launches=driver.counter("launches").value,
            syncs=driver.counter("syncs").value,
            collectives=driver.counter("collectives").value,
            graphs=train_elt.graphs_compiled(),
        )

    def until_now(self) -> Cost:
        return Cost._make(now - then for now, then in zip(Cost.so_far(), self, strict=True))


@contextmanager
def counted(text: np.ndarray) -> Iterator[WorkCounter]:
    """Count the script's work. Attention is counted on the documents of `text`, in the rows and window last used."""
    keys_in_rows = functools.cache(functools.partial(mean_keys, text))
    rows: tuple[int | None, int, int]

    def note_rows(context: Callable[..., Any], model: Model, tokens: Any, window: int = 0, *more: Any) -> Any:
        nonlocal rows
        shape = model.shape
        rows = (shape.bos_id if shape.doc_attention else None, tokens.size(1), window or shape.window)
        return context(model, tokens, window, *more)

    counter = WorkCounter(lambda: driver.counter("launches").value, lambda: keys_in_rows(*rows))
    with (
        around(Model, "context", note_rows),
        around(train_elt, "compiled", lambda compiled, function: unseen_by_guards(compiled(function))),
        counter.counting(),
    ):
        yield counter
