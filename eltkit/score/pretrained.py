"""A Hugging Face causal model as a network. Its state is whatever enters its head."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from eltkit.errors import first_line
from eltkit.score.cache import Cache, identity
from eltkit.score.hub import load_pretrained
from eltkit.score.network import Function, Network, best_device
from eltkit.score.vocabulary import TransformersVocabulary
from train_elt import Config, UserError, compute_dtype, require

DEFAULT_WINDOW = 2048
HEAD_ROWS = 256  # fewer would leave a CPU waiting for the head's weights
SAMPLE_TOKENS = 32


class CentredHead(nn.Module):
    """A linear head whose product may be in bfloat16.

    Logits can lie far from zero, as GPT-2's do near -100, where bfloat16 has steps of 0.5. So the mean of the rows and
    a typical state are taken out before the product, and their shares are added in float32.
    """

    weight: Tensor
    mean_row: Tensor
    centre: Tensor
    bias: Tensor

    def __init__(self, head: nn.Linear, centre: Tensor, dtype: torch.dtype) -> None:
        super().__init__()
        mean_row = head.weight.mean(0)
        weight = head.weight - mean_row
        self.register_buffer("mean_row", mean_row)
        self.register_buffer("centre", centre)
        self.register_buffer("bias", F.linear(centre, weight, head.bias))
        self.register_buffer("weight", weight.to(dtype))

    def shifted(self, states: Tensor, dtype: torch.dtype, part_rows: int) -> Iterator[Tensor]:
        """The logits less a number for each row, which a softmax ignores."""
        products = F.linear((states - self.centre).to(dtype), self.weight)
        for part in products.split(part_rows):
            yield part.float().add_(self.bias)

    def forward(self, states: Tensor, dtype: torch.dtype) -> Tensor:
        [shifted] = self.shifted(states, dtype, len(states))
        return shifted.add_((states.float() @ self.mean_row)[:, None])


class NoLinearHead(Exception):
    """The model's logits do not come from one linear layer at each position."""


class Pretrained(Network):
    """It takes the model over, and rounds its matrices to `dtype`. Residuals, norms and the softmax are in float32."""

    @torch.no_grad()
    def __init__(
        self, model: Any, tokenizer: Any, name: str, window: int, stride: int, dtype: torch.dtype, cache: Path | None
    ) -> None:
        super().__init__(TransformersVocabulary(tokenizer, name), window, stride, best_device())
        head = model.get_output_embeddings()
        if not isinstance(head, nn.Linear):
            raise NoLinearHead
        self.model = model
        self.dtype = dtype
        self.size, self.width = head.weight.shape
        self.require_logit_for_each_token()
        if cache:
            self.cache = Cache(Path(cache, identity(model, self.settings())), self.state_dtype)
        prepare(model, dtype, self.device)

        tokens = self.vocabulary.encode("The cat sat on the mat, and 12 dogs did not.")
        sample = torch.tensor([[self.vocabulary.opener, *tokens][: min(SAMPLE_TOKENS, window)]], device=self.device)
        self.head = CentredHead(head, self.states(sample)[0].float().mean(0), dtype)
        spread = torch.linspace(-100, 100, self.size, device=self.device)[None]
        self.bends_logits = not torch.equal(self.finish(spread.clone()), spread)

    @property
    def state_dtype(self) -> torch.dtype:
        """States are of moderate size, so float16 keeps three more bits of them than bfloat16."""
        return torch.float16 if self.dtype == torch.bfloat16 else self.dtype

    def settings(self) -> str:
        """All that decides the states of a row, besides the weights. The config names the version of Transformers."""
        return f"{type(self.model).__name__} {self.dtype} {self.device.type} {self.model.config.to_json_string()}"

    def run(self, tokens: Tensor) -> Tensor:
        try:
            with torch.autocast(self.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16):
                return self.model(input_ids=tokens, use_cache=False).logits
        except (IndexError, RuntimeError) as error:  # too few positions, too little memory, or no such kernel
            raise UserError(
                f"{self.vocabulary.name} fails in {self.dtype} on rows of {tokens.size(1):,} tokens, so try another "
                f"--window or --precision: {first_line(error)}"
            ) from error

    @contextmanager
    def ready_for_float64(self) -> Iterator[None]:
        config = self.model.config
        dtype = self.dtype
        kernels = config._experts_implementation
        self.dtype = torch.float64
        config._experts_implementation = "eager"
        try:
            yield
        finally:
            self.dtype = dtype
            config._experts_implementation = kernels

    def states(self, tokens: Tensor) -> Tensor:
        entered = []

        def intercept(head: nn.Module, inputs: tuple[Tensor]) -> Tensor:
            entered.append(inputs[0])
            return inputs[0][:, :0]  # so that the head has no work

        with self.model.get_output_embeddings().register_forward_pre_hook(intercept):
            self.run(tokens)
        if [states.shape[:-1] for states in entered] != [tokens.shape]:
            raise NoLinearHead
        return entered[0].to(self.state_dtype)

    def finish(self, logits: Tensor) -> Tensor:
        """Whatever the model does after its head, such as a cap or a scale, by a pass over one token: [n, V]."""
        with self.model.get_output_embeddings().register_forward_hook(lambda *_: logits[None]):
            return self.run(torch.tensor([[self.vocabulary.opener]], device=self.device))[0].float()

    def logits(self, states: Tensor) -> Iterator[Tensor]:
        for block in states.split(max(HEAD_ROWS, self.part_rows)):
            if self.bends_logits:
                yield from self.finish(self.head(block, self.dtype)).split(self.part_rows)
            else:
                yield from self.head.shifted(block, self.dtype, self.part_rows)


def prepare(model: Any, dtype: torch.dtype, device: torch.device) -> None:
    """Store each matrix as it will be multiplied, so that no pass converts it again."""
    from transformers.activations import NewGELUActivation
    from transformers.pytorch_utils import Conv1D

    head = model.get_output_embeddings()
    for module in list(model.modules()):
        is_matrix = isinstance(module, nn.Linear | Conv1D) and module is not head
        is_matrix |= type(module).__name__.endswith("Experts")  # their matrices are stacked
        for parameter in module.parameters(recurse=False):
            parameter.data = parameter.data.to(device, dtype if is_matrix else torch.float32)
        if isinstance(module, Conv1D):
            module.weight.data = module.weight.T.contiguous().T  # the layout that oneDNN multiplies fastest
        for name, child in module.named_children():
            if isinstance(child, NewGELUActivation):
                setattr(module, name, nn.GELU("tanh"))  # the same function in one kernel, not eight
    model.to(device)


class Logits(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: Tensor) -> Tensor:
        return self.model(input_ids=tokens, use_cache=False).logits


def longest_window(config: Any) -> int | None:
    """Beyond its first length, LongRoPE turns every position otherwise, which would give a document's length away."""
    config = config.get_text_config()
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        return rope["original_max_position_embeddings"]
    longest = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)
    return longest if longest and longest > 0 else None


def network_of(
    model: Any,
    tokenizer: Any,
    name: str,
    window: int = 0,
    stride: int = 0,
    precision: str = "auto",
    cache: Path | None = None,
) -> Network:
    """It changes the model in place."""
    require(precision in ("auto", "bfloat16", "float32"), f"the precision {precision!r} is no bfloat16 or float32")
    longest = longest_window(model.config)
    if longest:
        require(window <= longest, f"--window {window} is over the {longest} positions of {name}")
    window = window or min(longest or DEFAULT_WINDOW, DEFAULT_WINDOW)
    device = best_device()
    dtype = compute_dtype(Config(precision=precision), device)
    try:
        return Pretrained(model, tokenizer, name, window, stride, dtype, cache)
    except NoLinearHead:
        return Function(Logits(model.float().to(device)), tokenizer, window, stride, device, name)


def load_network(
    name: Path | str, window: int = 0, stride: int = 0, precision: str = "auto", cache: Path | None = None
) -> Network:
    """From the hub or a folder. By default the window is the model's, up to 2,048, and the stride is half of it."""
    model, tokenizer = load_pretrained(str(name))
    return network_of(model, tokenizer, str(name), window, stride, precision, cache)
