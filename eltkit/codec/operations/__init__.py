"""Torch's operations, each spelt in simpler ones and at last in primitives. This fixes the order of their arithmetic.

They run under `Exact`, so `x * y` here is an exact operation too. Each takes the arguments of its `torch.ops.aten`
namesake. `run(primitive, ...)` calls one of primitives.py.

A few guess what a model means when it is recorded at one position. A wrong guess fails the recording's trial.
"""

from eltkit.codec.operations import elementwise, layers, reductions
from eltkit.codec.operations.table import OPERATIONS

__all__ = ["OPERATIONS", "elementwise", "layers", "reductions"]
