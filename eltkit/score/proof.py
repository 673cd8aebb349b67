"""The script's proof of causality, for a network that is not the script's."""

from __future__ import annotations

from contextlib import ExitStack
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from eltkit.score.hub import first_line
from eltkit.score.network import Function, Network
from train_elt import Probe, UserError, prove

SHORT_ROW = 11


class FromFloat64(torch.overrides.TorchFunctionMode):
    """Within it every operand is widened as it is used, so a large model needs no copy in float64."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def widened(value: Any) -> Any:
            return value.double() if isinstance(value, Tensor) and value.is_floating_point() else value

        kwargs = kwargs or {}
        if function is F.embedding or function.__name__ in ("__get__", "__getitem__"):  # these compute nothing
            return function(*args, **kwargs)
        return function(*map(widened, args), **{name: widened(value) for name, value in kwargs.items()})


class AsModel(nn.Module):
    """All that a Probe asks of the script's Model. Without its head, states are compared in place of logits."""

    compiles = False

    def __init__(self, network: Network, with_head: bool) -> None:
        super().__init__()
        self.network = network
        self.with_head = with_head
        vocabulary = network.vocabulary
        self.shape = SimpleNamespace(vocab_size=min(len(vocabulary.pieces), network.size), bos_id=vocabulary.opener)
        self.embed = nn.Embedding(1, 1, device=network.device)  # a Probe takes its device and precision from this
        self.dtype = torch.float32

    def __deepcopy__(self, memo: Any) -> AsModel:
        """The proof raises a copy to float64. Ours shares the network, and `to` leaves that alone."""
        return AsModel(self.network, self.with_head)

    def to(self, dtype: torch.dtype) -> AsModel:  # type: ignore[override]
        self.embed.to(dtype)
        return self

    def precision(self) -> ExitStack:
        stack = ExitStack()
        if self.dtype == torch.float64:
            stack.enter_context(self.network.ready_for_float64())
            stack.enter_context(FromFloat64())
        return stack

    def context(self, tokens: Tensor, window: int) -> None:
        return None

    def forward(self, tokens: Tensor, loops: int, context: None) -> Tensor:
        with self.precision():
            return self.network.states(tokens)

    def logits(self, states: Tensor, tokens: Tensor) -> Tensor:
        if not self.with_head:
            return states
        with self.precision():
            return torch.cat(list(self.network.logits(states)))


def try_probe(network: Network, rows: int, length: int, with_head: bool) -> None:
    model: Any = AsModel(network, with_head)
    probe = Probe(network.vocabulary.name, rows, length, depths=[1])
    drift = probe.drift(model)
    if drift == 0:
        return
    try:
        prove(model, probe)
    except (RuntimeError, TypeError) as error:
        raise UserError(
            f"{probe.path} is not shown to be causal, so its score would be no code length: changing later tokens "
            f"moves an earlier output by {drift:.2g}. A pass in float64 could show that to be rounding, "
            f"but it failed ({first_line(error)})"
        ) from None


def prove_causal(network: Network, length: int) -> None:
    """For rows of up to this length. A long row is tried only once a text needs one."""
    if length <= network.proved_length:
        return
    if not network.proved_length:
        short = min(SHORT_ROW, network.window)
        try_probe(network, short + 1, short, with_head=True)
    if isinstance(network, Function):  # it always gets whole windows, and may work in blocks that leak at their edges
        rows, length = 3, network.window
    else:
        rows, length = 1, min(2 ** (length - 1).bit_length(), network.window)
    try_probe(network, rows, length, with_head=False)
    network.proved_length = length
