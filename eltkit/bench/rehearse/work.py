"""Counting the bytes that kernels move and their FLOPs, and estimating an H100's time from them.

A kernel is taken to read each input once and to write each output once. Only matrix products and attention count as
FLOPs. Its time is the longest of its bytes at the memory's speed, its FLOPs at the arithmetic's, and a launch.
"""

from __future__ import annotations

import heapq
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor
from torch._inductor.codegen.triton import TritonKernel
from torch._inductor.output_code import CompiledFxGraph
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

# An H100 SXM's data sheet, without sparsity.
BYTES_PER_SECOND = 3.35e12
FLOPS_PER_SECOND = {"half": 989e12, "tf32": 495e12, "float32": 67e12}
LAUNCH_SECONDS = 2e-6  # the least that a kernel takes
SHARE_OF_PEAK = 0.6  # fitted, so that the counts of parameter-golf #2135 give its published step times

PRODUCTS = {"mm", "bmm", "addmm", "addmm_", "baddbmm", "baddbmm_"}
OVERWRITES = {"copy_", "fill_", "zero_", "_foreach_copy_", "_foreach_zero_"}
SHAPE_ONLY = {"zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full"}
LOOKUPS = {"embedding", "gather", "index", "index_select"}
SCATTERS = {"scatter_", "scatter_add_", "scatter_reduce_", "index_put_", "index_copy_", "index_add_", "index_fill_"}
BACKWARD_OVER_FORWARD = 2.5  # attention's backward pass takes five products, and its forward pass two


@dataclass
class Work:
    launches: int = 0
    bytes: float = 0
    flops: float = 0
    seconds: float = 0

    def __add__(self, other: Work) -> Work:
        return Work(
            self.launches + other.launches,
            self.bytes + other.bytes,
            self.flops + other.flops,
            self.seconds + other.seconds,
        )

    def figures(self) -> dict[str, float]:
        return dict(
            launches=self.launches,
            gigabytes=self.bytes / 1e9,
            teraflops=self.flops / 1e12,
            estimated_gpu_ms=1000 * self.seconds,
        )


def mean_keys(tokens: np.ndarray, bos_id: int | None, length: int, window: int) -> float:
    """The keys that a query sees on average, in rows of `length` cut from a text. None: attention crosses a BOS."""
    positions = np.arange(len(tokens))
    opens = (positions % length == 0) | (tokens == bos_id)
    latest_opening = np.maximum.accumulate(positions * opens)
    return float(np.minimum(positions - latest_opening + 1, window).mean())


def attention_flops(queries: Tensor, keys_seen: float, backward: bool) -> float:
    return 4 * queries.numel() * keys_seen * (BACKWARD_OVER_FORWARD if backward else 1)


def tensors_in(values: Any) -> list[Tensor]:
    """The distinct tensors in any nest of lists and tuples."""
    if isinstance(values, (list, tuple)):
        return list({id(tensor): tensor for value in values for tensor in tensors_in(value)}.values())
    return [values] if isinstance(values, Tensor) else []


def bytes_in(values: Any) -> int:
    """An axis that is only broadcast costs nothing."""
    total = 0
    for tensor in tensors_in(values):
        sizes = [size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride]
        total += math.prod(sizes) * tensor.element_size()
    return total


def operator_bytes(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any) -> int:
    name = operator.overloadpacket.__name__
    if name in SCATTERS:
        return 2 * bytes_in(args[1:])
    if name in LOOKUPS:
        return 2 * bytes_in(result) + bytes_in(args[1:])
    declared = zip(operator._schema.arguments, args, strict=False)
    changed = [value for argument, value in declared if argument.alias_info and argument.alias_info.is_write]
    read = args[1:] if name in OVERWRITES | SHAPE_ONLY else args
    return bytes_in(read) + bytes_in([changed, result, kwargs.get("out")])


def operator_flops(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> float:
    name = operator.overloadpacket.__name__
    if name in PRODUCTS:
        left, right = [value for value in args if isinstance(value, Tensor)][-2:]
        return 2 * left.numel() * right.size(-1)
    if name.startswith("_scaled_dot_product"):
        names = [argument.name for argument in operator._schema.arguments]
        named = {**dict(zip(names, args, strict=False)), **kwargs}
        keys = named["key"].size(-2)
        return attention_flops(named["query"], (keys + 1) / 2 if named.get("is_causal") else keys, "backward" in name)
    return 0


def arithmetic_speed(operand: Tensor) -> float:
    if operand.element_size() <= 2:
        return FLOPS_PER_SECOND["half"]
    return FLOPS_PER_SECOND["tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "float32"]


def annotate_kernels() -> None:
    """From now on, Inductor notes in each kernel that it writes how many bytes the kernel moves."""
    annotating = torch._inductor.config.patch(benchmark_kernel=True)
    TritonKernel.codegen_kernel = annotating(TritonKernel.codegen_kernel)  # type: ignore[method-assign]


def unseen_by_guards(compiled: Callable[..., Any]) -> Callable[..., Any]:
    """Torch 2.9 compiles a function again if it is called under a dispatch mode, such as a WorkCounter."""
    return _disable_current_modes()(compiled)


class WorkCounter(TorchDispatchMode):
    """Counts every operator and every compiled kernel, by kind and name, inside `with counter.counting():`.

    `launches` reads the driver's count. `keys_seen` gives the mean for flex_attention, whose mask is on the device.
    """

    def __init__(self, launches: Callable[[], int], keys_seen: Callable[[], float]) -> None:
        super().__init__()
        self.launches = launches
        self.keys_seen = keys_seen
        self.kernels: dict[tuple[str, str], Work] = {}

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or compiled functions would run eagerly under this mode

    def add(self, kind: str, name: str, launches: int, moved: float, flops: float, operand: Tensor) -> None:
        at_peak = max(moved / BYTES_PER_SECOND, flops / arithmetic_speed(operand))
        seconds = max(at_peak / SHARE_OF_PEAK, launches * LAUNCH_SECONDS)
        self.kernels[kind, name] = self.kernels.get((kind, name), Work()) + Work(launches, moved, flops, seconds)

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        before = self.launches()
        result = operator(*args, **kwargs)
        if launches := self.launches() - before:
            name = operator.overloadpacket.__name__
            flops = operator_flops(operator, args, kwargs)
            kind = "products" if name in PRODUCTS else "attention" if flops else "eager"
            moved = operator_bytes(operator, args, kwargs, result)
            self.add(kind, name, launches, moved, flops, tensors_in([args, result])[0])
        return result

    def add_compiled(self, kernel: Any, args: Sequence[Any]) -> None:
        name = kernel.inductor_meta["kernel_name"]
        named = dict(zip(kernel.fn.arg_names, args, strict=False))
        updated = [value for argument, value in named.items() if argument.startswith("in_out_ptr")]
        moved = float(bytes_in(args) + bytes_in(updated))
        if gigabytes := kernel.inductor_meta.get("kernel_num_gb"):  # Inductor knows which parts of a buffer are read
            moved = min(moved, 1e9 * gigabytes)
        if "arg_Q" in named:
            flops = attention_flops(named["arg_Q"], self.keys_seen(), backward="arg_DO" in named)
            self.add("attention", name, 1, moved, flops, named["arg_Q"])
        else:
            self.add("fused", name, 1, moved, 0, tensors_in(args)[0])

    @contextmanager
    def counting(self) -> Iterator[None]:
        launch = CachingAutotuner.run
        run_graph = CompiledFxGraph.__call__

        def counted_launch(kernel: Any, *args: Any, **kwargs: Any) -> Any:
            self.add_compiled(kernel, args)
            return launch(kernel, *args, **kwargs)

        def counted_graph(graph: Any, inputs: Any) -> Any:
            with _disable_current_modes(), self:  # once, whether or not `unseen_by_guards` has hidden this mode
                return run_graph(graph, inputs)

        with (
            mock.patch.object(CachingAutotuner, "run", counted_launch),
            mock.patch.object(CompiledFxGraph, "__call__", counted_graph),
            self,
        ):
            yield

    def total(self, kind: str | None = None) -> Work:
        return sum((work for (its_kind, _), work in self.kernels.items() if kind in (None, its_kind)), Work())

    def figures(self, listed: int = 30) -> dict[str, Any]:
        """The totals, their parts by kind of kernel, and the kernels that move the most bytes or launch most often."""
        kernels: list[Any] = [dict(name=name, **work.figures()) for (_, name), work in self.kernels.items()]
        return dict(
            self.total().figures(),
            by_kind={kind: self.total(kind).figures() for kind, _ in sorted(self.kernels)},
            heaviest_kernels=heapq.nlargest(listed, kernels, key=lambda kernel: kernel["gigabytes"]),
            most_launched_kernels=heapq.nlargest(listed, kernels, key=lambda kernel: kernel["launches"]),
        )
