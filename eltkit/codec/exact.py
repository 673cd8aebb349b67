"""A mode of torch in which every result has the same bits on every machine, or the operation is refused.

Under inference mode, torch hands over each operation as the model called it, such as `layer_norm`, before any version
or CPU has chosen a way to compute it. Torch still does what cannot round. The rest goes to operations.py.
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
from eltkit.scripts import script_of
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


class Exact(TorchDispatchMode):
    def __init__(self, machine: Machine, tainted: dict[int, tuple[str, Tensor]]) -> None:
        super().__init__()
        self.machine = machine
        self.tainted = tainted  # by storage: the inexact operation that a tensor follows from, and that tensor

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
            return primitive(self.machine, *args, **options)

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        options = kwargs or {}
        called = function.overloadpacket.__name__
        name = IN_PLACE_OPERATORS.get(called, called if called.endswith("__") else called.removesuffix("_"))
        inputs = tensors_in([args, list(options.values())])
        for x in inputs:
            if storage_of(x) in self.tainted:
                raise Inexact(self.tainted[storage_of(x)][0])
        try:
            if self.machine.varies(*inputs):
                return self.on_varying(function, name, args, options)
            if name == "arange" and args in [(1,), (0, 1)] and isinstance(self.machine, Recording):
                positions = torch.arange(self.machine.span, **options)  # a guess, which the recording's trial checks
                return tapes.read_tape(self.machine, positions[:, None])
            return self.on_constants(function, name, args, options)
        except NoKernel as error:
            raise Inexact(f"{name} {error}".strip()) from None

    def on_constants(self, function: Any, name: str, args: Sequence[Any], options: dict[str, Any]) -> Any:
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
            self.tainted |= {storage_of(x): (str(error), x) for x in tensors_in(result) if x.numel()}
            return result


def exact_twin(model: Model) -> tuple[Model, dict[int, tuple[str, Tensor]]]:
    """The model with its buffers and other constants computed afresh, and those of them that cannot be exact."""
    at_import = {name: x for name, x in vars(script_of(model)).items() if has_reals(x)}
    tainted = {
        storage_of(x): (f"{name}, which is made outside the Model", x)
        for name, value in at_import.items()
        for x in tensors_in(value)
    }
    with torch.random.fork_rng([]), Building(Machine(), tainted).applied():
        twin = type(model)(model.shape)
    with torch.inference_mode():
        for ours, theirs in zip(twin.parameters(), model.parameters(), strict=True):
            ours.copy_(theirs)
            tainted.pop(storage_of(ours), None)
        twin.forbidden = model.forbidden
        return twin.requires_grad_(False).eval(), tainted
