"""The script's quantizer on a Hugging Face causal model: its matrices under a cap in bytes, as in an artifact."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from tqdm import tqdm

import train_elt as elt

RECIPES = "fisher", "rowwise"
CALIBRATION_TOKENS = 16_384
NO_HEADER = ""  # the model's own configuration gives the shape
NO_TOKENIZER = "0" * 64  # in place of its hash


def shared(tensor: Tensor) -> nn.Parameter:
    """A parameter with the same memory, and with hooks and gradients of its own."""
    return nn.Parameter(tensor.detach(), requires_grad=False)


def as_linear(layer: Any) -> nn.Linear:
    """GPT-2 stores its matrices transposed."""
    inputs, outputs = layer.weight.shape
    linear = nn.Linear(inputs, outputs, device="meta")
    linear.weight = shared(layer.weight.T)
    linear.bias = layer.bias
    return linear


class Twin(nn.Module):
    """A model laid out as the script expects one. It shares the weights' memory, and hooks on it stay its own."""

    def __init__(self, model: Any) -> None:
        from transformers.pytorch_utils import Conv1D  # an extra, and slow to import

        super().__init__()
        network = copy.deepcopy(model, {id(parameter): shared(parameter) for parameter in model.parameters()})
        for name, layer in list(network.named_modules()):
            if isinstance(layer, Conv1D):
                network.set_submodule(name, as_linear(layer))

        # A parameter takes the first name that reaches it, so a tied head is part of "embed".
        self.embed = network.get_input_embeddings()
        self.head = network.get_output_embeddings()
        self.network = network.eval()
        self.shape = elt.Shape(vocab_size=len(self.head.weight))

    def forward(self, row: Tensor) -> tuple[Tensor, Tensor]:
        """The logits [T, V] of tokens [T], and the head's inputs [T, D]."""
        seen: list[Tensor] = []
        with self.head.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
            logits = self.network(input_ids=row[None].to(self.network.device), use_cache=False).logits
        return logits[0], seen[0][0].detach()


def twin_of(model: Any) -> Any:
    """The script's functions are typed for its own Model, of which they read only the parameters and the shape."""
    return Twin(model)


def calibrate(model: Any, rows: Sequence[Tensor], recipe: str) -> elt.Calibration:
    """Each matrix's curvature, summed over rows [T] of training tokens."""
    twin = twin_of(model)
    fisher = recipe == "fisher"
    sums = elt.watched(twin, fisher)
    tied = twin.head.weight is twin.embed.weight
    if tied:  # its part is added below, so it must not reach a hook on the embedding's gradient too
        twin.head.weight = shared(twin.head.weight)
    generator = torch.Generator(model.device).manual_seed(0)

    @torch.enable_grad()
    def add_fisher(row: Tensor) -> None:
        logits, x = twin(row)
        probe, probs = elt.fisher_probe(logits, generator)
        if tied:
            elt.watch_head(sums["embed"], x, probs)
        probe.backward()

    def add_inputs(row: Tensor) -> None:
        _, x = twin(row)
        if tied:
            sums["embed"].across.addmm_(x.T, x)

    add = add_fisher if fisher else add_inputs
    for row in tqdm(rows, "calibrating", unit="row", disable=None, leave=False):
        add(row)
    if fisher:
        elt.assume_unseen(sums, elt.matrices_of(twin))
    return sums


class Tries(elt.Log):
    """Shows the search for the cap, whose every try takes long on a large model."""

    def __init__(self, bar: tqdm) -> None:
        super().__init__()
        self.bar = bar

    def __call__(self, line: str) -> None:
        self.bar.set_description_str(line)


def check_cap(model: Any, cap: int) -> None:
    least = elt.least_cap(twin_of(model))
    elt.require(cap >= least, f"the model cannot fit in {cap:,} bytes: it needs at least {least:,}")


def load_weights(model: Any, blob: bytes) -> None:
    """Overwrite every parameter with its value in the bytes that `quantize_model` gave."""
    _, body = elt.read_payload(blob)
    elt.load_weights(body, twin_of(model), elt.read_prefix(blob).has_trellis)


def quantize_model(model: Any, rows: Sequence[Tensor], cap: int, recipe: str = "fisher") -> bytes:
    """All the parameters of a float32 model in at most `cap` bytes. The model is left as it is read back from them."""
    elt.require(recipe in RECIPES, f"the recipe must be {' or '.join(RECIPES)}, and not {recipe!r}")
    elt.require(len(rows), "there is no text to calibrate the quantizer on")
    check_cap(model, cap)
    cfg = elt.Config(quant_recipe=recipe, matrix_bits=8, calibration_tokens=sum(map(len, rows)))
    sums = calibrate(model, rows, recipe)
    with tqdm(desc="quantization: try 1", bar_format="{desc}", disable=None, leave=False) as bar:
        blob = elt.export_weights(NO_HEADER, twin_of(model), sums, cfg, NO_TOKENIZER, cap, elt.World(), Tries(bar))
    del sums  # as large as the model
    load_weights(model, blob)
    return blob
