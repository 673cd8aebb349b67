"""The script's proof of causality, for a network that is not the script's."""

from __future__ import annotations

from contextlib import ExitStack
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from eltkit.errors import first_line
from eltkit.score.network import Function, Network
from train_elt import Probe, UserError, prove

SHORT_ROW = 11


class FromFloat64(torch.overrides.TorchFunctionMode):
    """Within it each parameter is widened as it is used, so a large model needs no copy in float64.

    Any other tensor gets one wide twin, which keeps what is written to it. A leak may run through such a write.
    """

    def __init__(self) -> None:
        super().__init__()
        self.twins: dict[int, tuple[Tensor, Tensor]] = {}  # by id. The original is kept, so that its id stays its own

    def widened(self, value: Any, with_parameters: bool) -> Any:
        if type(value) in (list, tuple):
            return type(value)(self.widened(item, with_parameters) for item in value)
        if not isinstance(value, Tensor) or not value.is_floating_point() or value.dtype == torch.float64:
            return value
        if isinstance(value, nn.Parameter):
            return value.double() if with_parameters else value
        if id(value) not in self.twins:
            self.twins[id(value)] = value, value.double()
        return self.twins[id(value)][1]

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        computes = function is not F.embedding and function.__name__ not in ("__get__", "__getitem__")
        kwargs = {name: self.widened(value, computes) for name, value in (kwargs or {}).items()}
        return function(*self.widened(args, computes), **kwargs)


class AsModel(nn.Module):
    """All that a Probe asks of the script's Model. Without its head, states are compared in place of logits.

    The probe's tokens stand at position `start` of the network's row.
    """

    compiles = False

    def __init__(self, network: Network, with_head: bool, start: int) -> None:
        super().__init__()
        self.network = network
        self.with_head = with_head
        self.start = start
        vocabulary = network.vocabulary
        self.shape = SimpleNamespace(vocab_size=min(len(vocabulary.pieces), network.size), bos_id=vocabulary.opener)
        self.embed = nn.Embedding(1, 1, device=network.device)  # a Probe takes its device and precision from this
        self.dtype = torch.float32
        self.from_float64 = FromFloat64()

    def __deepcopy__(self, memo: Any) -> AsModel:
        """The proof raises a copy to float64. Ours shares the network, and `to` leaves that alone."""
        return AsModel(self.network, self.with_head, self.start)

    def to(self, dtype: torch.dtype) -> AsModel:  # type: ignore[override]
        self.embed.to(dtype)
        return self

    def precision(self) -> ExitStack:
        stack = ExitStack()
        if self.dtype == torch.float64:
            stack.enter_context(self.network.ready_for_float64())
            stack.enter_context(self.from_float64)
        return stack

    def context(self, tokens: Tensor, window: int) -> None:
        return None

    def forward(self, tokens: Tensor, loops: int, context: None) -> Tensor:
        filler = tokens[:, :1].expand(-1, self.start)  # a probe never changes its first token
        with self.precision():
            return self.network.states(torch.cat([filler, tokens], 1))[:, self.start :]

    def logits(self, states: Tensor, tokens: Tensor) -> Tensor:
        if not self.with_head:
            return states
        with self.precision():
            return torch.cat(list(self.network.logits(states)))


def try_probe(network: Network, rows: int, length: int, with_head: bool = False, start: int = 0) -> None:
    model: Any = AsModel(network, with_head, start)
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
    gpus = [network.device] if network.device.type == "cuda" else []
    with torch.random.fork_rng(gpus):  # a probe sets the seed, and the caller may be in the middle of training
        if not network.proved_length:
            short = min(SHORT_ROW, network.window)
            try_probe(network, short + 1, short, with_head=True)
        if isinstance(network, Function):  # it gets whole windows, and may work in blocks that leak at their edges
            length = network.window
            try_probe(network, 3, length)
        else:
            length = min(2 ** (length - 1).bit_length(), network.window)
        # A probe cuts its rows in their first half, but later windows have their targets at the end.
        ending = max(length // 4, min(length, SHORT_ROW))
        try_probe(network, 1, ending, start=length - ending)
    network.proved_length = length
