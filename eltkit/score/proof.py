"""The script's proof of causality, for a network that is not the script's."""

from __future__ import annotations

from types import SimpleNamespace

import torch
from torch import Tensor, nn

from eltkit.score.network import Function, Network
from train_elt import Probe, UserError, prove

SHORT_ROW = 11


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
        self.dtype = network.dtype

    def context(self, tokens: Tensor, window: int) -> None:
        return None

    def forward(self, tokens: Tensor, loops: int, context: None) -> Tensor:
        self.network.dtype = self.dtype  # the proof raises it in its own copy
        return self.network.states(tokens)

    def logits(self, states: Tensor, tokens: Tensor) -> Tensor:
        return torch.cat(list(self.network.logits(states))) if self.with_head else states


def try_probe(network: Network, rows: int, length: int, with_head: bool) -> None:
    model = AsModel(network, with_head)
    probe = Probe(network.vocabulary.name, rows, length, depths=[1])
    drift = probe.drift(model)
    if drift == 0:
        return
    try:
        prove(model, probe)
    except (RuntimeError, TypeError) as error:
        raise UserError(
            f"{probe.path} is not shown to be causal, so its score would be no code length: changing later tokens "
            f"moves an earlier output by {drift:.2g}. Only a module that runs in float64 can show that to be rounding, "
            f"and this failed there ({str(error).splitlines()[0]})"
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
