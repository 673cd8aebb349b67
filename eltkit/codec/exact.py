"""A mode of torch in which every result has the same bits on every machine, or the operation is refused.

Under inference mode, torch hands over each operation as the model called it, such as `layer_norm`, before any version
or CPU has chosen a way to compute it. Torch still does what cannot round. The rest goes to `OPERATIONS`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from eltkit.codec import primitives, tapes
from eltkit.codec.kernels import COMPARISONS
from eltkit.codec.machine import Machine, NoKernel, Recording, storage_of
from eltkit.codec.operations import OPERATIONS
from train_elt import Model

# Besides views, and all work on integers, these cannot round, or can round in only one way.
CONVERSIONS = {"to", "_to_copy", "type_as", "clone", "contiguous"}
REARRANGEMENTS = {"flip", "roll", "repeat", "repeat_interleave", "tile", "reshape", "reshape_as", "flatten", "ravel"}
FILLS = {"zeros_like", "ones_like", "full_like", "empty_like", "new_zeros", "new_ones", "new_full", "new_empty"}
OTHERS = """
    zeros ones full empty eye scalar_tensor lift_fresh lift_fresh_copy copy fill zero cat concat stack pad tril triu
    embedding index index_select gather take_along_dim masked_select masked_fill index_fill index_put index_copy scatter
    where nonzero any all isfinite isnan isinf equal item _local_scalar_dense is_nonzero detach
"""
NEVER_ROUND = {*COMPARISONS, *CONVERSIONS, *REARRANGEMENTS, *FILLS, *OTHERS.split()}
BREAK_TIES = {"sort", "argsort", "topk"}  # which torch may do in any way, even among integers
IN_PLACE_OPERATORS = {f"__i{name}__": f"__{name}__" for name in ("and", "or", "xor", "lshift", "rshift")}


class Inexact(Exception):
    """An operation that has no exact kernel, by its name."""


def tensors_in(values: Any) -> list[Tensor]:
    if isinstance(values, (tuple, list)):
        return [tensor for value in values for tensor in tensors_in(value)]
    return [values] if isinstance(values, Tensor) else []


def has_reals(values: Any) -> bool:
    return any(x.is_floating_point() or x.is_complex() for x in tensors_in(values))


def is_view(function: Any) -> bool:
    """Some of these, such as `reshape` and `to`, copy where they have to."""
    return function.is_view or torch.Tag.inplace_view in function.tags


def accumulates(name: str, args: Sequence[Any], options: dict[str, Any]) -> bool:
    """Whether one of the two operations that can add up what they move is told to."""
    return name == "index_put" and any(args[3:]) or name == "scatter" and "reduce" in options


class Origins:
    """Where tensors came from, by their storage. An exact operation on an inexact constant would be no use."""

    def __init__(self) -> None:
        self.exact: set[int] = set()
        self.inexact: dict[int, tuple[str, Tensor]] = {}  # the operation that one follows from, and the tensor itself

    def trust(self, values: Any) -> None:
        for storage in map(storage_of, tensors_in(values)):
            self.exact.add(storage)
            self.inexact.pop(storage, None)

    def distrust(self, values: Any, cause: str) -> None:
        self.inexact |= {storage_of(x): (cause, x) for x in tensors_in(values) if x.numel()}

    def check(self, x: Tensor) -> None:
        """A tensor from elsewhere passes only if it holds whole numbers, as a mask does."""
        storage = storage_of(x)
        if storage in self.inexact:
            raise Inexact(self.inexact[storage][0])
        if storage not in self.exact and has_reals(x) and (x.is_complex() or not x.equal(x.floor())):
            raise Inexact("a tensor that was cached or made at import, and not in its __init__")


class Exact(TorchDispatchMode):
    def __init__(self, machine: Machine, origins: Origins) -> None:
        super().__init__()
        self.machine = machine
        self.origins = origins

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Nothing is compiled here, and torch would take two seconds to import its compiler."""
        return False

    @contextmanager
    def applied(self) -> Iterator[None]:
        with torch.inference_mode(), self:
            yield

    def run(self, primitive: Callable[..., Any], *args: Any, **options: Any) -> Any:
        """Call a primitive from within the mode."""
        with torch._C._DisableTorchDispatch(), torch.inference_mode():
            result = primitive(self.machine, *args, **options)
        self.origins.trust(result)
        return result

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        options = kwargs or {}
        called = function.overloadpacket.__name__
        name = IN_PLACE_OPERATORS.get(called, called if called.endswith("__") else called.removesuffix("_"))
        inputs = tensors_in([args, list(options.values())])
        if name != "lift_fresh":  # which brings in the numbers of a torch.tensor(...)
            for x in inputs:
                self.origins.check(x)
        compute = self.on_varying if self.machine.varies(*inputs) else self.on_constants
        try:
            result = compute(function, name, args, options)
        except NoKernel as error:
            raise Inexact(f"{name} {error}".strip()) from None
        self.origins.trust(result)
        return result

    def on_constants(self, function: Any, name: str, args: Sequence[Any], options: dict[str, Any]) -> Any:
        if name == "arange" and args in [(1,), (0, 1)] and isinstance(self.machine, Recording):
            positions = torch.arange(self.machine.span, **options)  # a guess, which the recording's trial checks
            return tapes.read_tape(self.machine, positions[:, None])
        if is_view(function) or name in NEVER_ROUND and not accumulates(name, args, options):
            return function(*args, **options)
        is_random = torch.Tag.nondeterministic_seeded in function.tags
        if not (has_reals([args, *options.values()]) or is_random or name in BREAK_TIES):
            result = function(*args, **options)
            if not has_reals(result):
                return result
        return self.by_kernels(function, name, args, options)

    def on_varying(self, function: Any, name: str, args: Sequence[Any], options: dict[str, Any]) -> Any:
        machine = self.machine
        x, *others = args
        if name == "copy":
            return primitives.copy_into(machine, x, others[0])
        if name in FILLS:  # it varies, so that the model may add to it in place
            filled = function(*args, **options)
            return primitives.copy_into(machine, machine.new(filled.shape, filled.dtype, x), filled)
        if not (is_view(function) or name in CONVERSIONS | REARRANGEMENTS):
            return self.by_kernels(function, name, args, options)
        result = function(*args, **options)
        if not machine.varies(x) or machine.varies(*tensors_in(result)):
            return result
        if name in CONVERSIONS:
            return primitives.copy(machine, x, result.dtype)
        if name in REARRANGEMENTS:
            return primitives.rearranged(machine, x, lambda numbers: function(numbers, *others, **options))
        raise NoKernel

    def by_kernels(self, function: Any, name: str, args: Sequence[Any], options: dict[str, Any]) -> Any:
        if name not in OPERATIONS:
            raise NoKernel
        try:
            with self:
                result = OPERATIONS[name](self.run, *args, **options)
        except TypeError:
            raise NoKernel("with these arguments") from None
        if function._schema.is_mutable:
            return primitives.copy_into(self.machine, args[0], result)
        return result


class Building(Exact):
    """Lets torch do what has no kernel, such as drawing first weights, and notes what follows from it."""

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return super().__torch_dispatch__(function, types, args, kwargs)
        except Inexact as error:
            result = function(*args, **kwargs or {})
            self.origins.distrust(result, str(error))
            return result


def exact_twin(model: Model) -> tuple[Model, Origins]:
    """The model, with its buffers and other constants computed afresh."""
    origins = Origins()
    with torch.random.fork_rng([]), Building(Machine(), origins).applied():
        twin = type(model)(model.shape)
    with torch.inference_mode():
        for ours, theirs in zip(twin.parameters(), model.parameters(), strict=True):
            origins.trust(ours.copy_(theirs))
        twin.forbidden = None if model.forbidden is None else model.forbidden.bool()
        return twin.requires_grad_(False).eval(), origins
