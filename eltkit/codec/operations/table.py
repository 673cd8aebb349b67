"""The table of operations, and what they share."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

from eltkit.codec import primitives
from eltkit.codec.primitives import Number

Run = Callable[..., Any]
OPERATIONS: dict[str, Callable[..., Any]] = {}  # by name. Each takes a Run first


def operation(*names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        OPERATIONS.update(dict.fromkeys(names, function))
        return function

    return register


def formula(run: Run, name: str, *inputs: Number) -> Tensor:
    return run(primitives.formula, name, *inputs)


def varies(run: Run, x: Tensor) -> bool:
    return run(lambda machine: machine.varies(x))


def affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    scaled = x if weight is None else x * weight
    return scaled if bias is None else scaled + bias
