"""Opening a base with new adapters, and the two files of a result, which hold only what was trained."""

from __future__ import annotations

import dataclasses
import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

import train_elt
from eltkit.errors import first_line
from eltkit.hub_tokenizer import HubTokenizer
from eltkit.pretrained.model import LoopedModel
from eltkit.runs import Run
from eltkit.runs.folder import ADAPTER, ADAPTER_WEIGHTS, folder_of, json_object
from eltkit.score.cache import tensors_sha256
from eltkit.score.hub import check_architecture, load_pretrained, native_dtype, read_config
from eltkit.score.network import best_device
from eltkit.score.pretrained import longest_window
from eltkit.scripts import Script
from train_elt import Config, UserError, read_file, require

FAMILIES = "llama", "qwen2", "qwen3"
FORMAT = 1
MOST_POSITIONS = 2**20
RATES: dict[str, Any] = {"matrix_lr": 0.003, "scalar_lr": 0.008}  # of adapters and gains, before --lr-scale


Span = tuple[int, int]  # a first and a last layer, from 0


@dataclass(frozen=True)
class Design:
    """All that a result needs besides its weights."""

    base: str  # a name on the hub, or a folder
    revision: str  # on the hub
    base_sha256: str  # of its weights
    first: int  # looped layer, from 0
    last: int
    first_adapted: int
    last_adapted: int
    loops: int  # the most passes in training
    level: float  # to which SFT raises the gains
    rank: int
    chat_template: bool


@dataclass(frozen=True)
class Adapted(Run):
    """It stands in for a run. Of `cfg`, the layers, the passes, the window and the rates are its own."""

    tokenizer: Any  # a HubTokenizer
    model: Any  # a LoopedModel
    design: Design

    @property
    def script(self) -> Script:
        return train_elt

    def for_inference(self) -> Adapted:
        self.model.place(best_device(), native_dtype(self.model.network))
        return self


def check_base(name: str, revision: str = "") -> dict[str, Any]:
    """Before any weights are downloaded. Returns its config.json."""
    config = read_config(name, revision)
    kind = config.get("model_type")
    require(kind in FAMILIES, f"{name} is a {kind} model, and only these can be looped: {', '.join(FAMILIES)}")
    check_architecture(name, config)
    require(not config.get("quantization_config"), f"{name} is quantized: name the model that it was made from")
    require(not config.get("use_sliding_window"), f"{name} has sliding attention, which cannot be looped here")
    return config


def spans_of(name: str, layers: int, span: Span | None, adapt: Span | None) -> tuple[Span, Span]:
    """By default the middle third loops, and it and all layers above it are adapted."""
    first, last = span or (layers // 3, layers - 1 - layers // 3)
    low, high = adapt or (first, layers - 1)
    fact = f"{name} has the layers 0 to {layers - 1}"
    require(first <= last < layers, f"--span {first} {last}: {fact}; give a first and a last of them")
    holds_span = low <= first and last <= high < layers
    require(holds_span, f"--adapt {low} {high}: {fact}; include {first} to {last}, which loop")
    return (first, last), (low, high)


def load_base(name: str, revision: str = "") -> tuple[Any, Any, str]:
    """Transformers' model and tokenizer, and the hash of the weights."""
    check_base(name, revision)
    network, tokenizer = load_pretrained(name, revision)
    require(tokenizer.eos_token_id is not None, f"the tokenizer of {name} has no EOS token to end a response with")
    return network, tokenizer, tensors_sha256(sorted(network.named_parameters()))


def assembled(folder: Path, network: Any, tokenizer: Any, design: Design, sha256: str) -> Adapted:
    cfg = Config(
        num_layers=network.config.num_hidden_layers,
        loop_start=design.first,
        loop_end=design.last,
        l_max=design.loops,
        train_seq_len=1,  # rows have any length
        attn_window=min(longest_window(network.config) or MOST_POSITIONS, MOST_POSITIONS),
        max_artifact_bytes=0,
        **RATES,
    )
    shape = dataclasses.replace(cfg.alone(), vocab_size=network.config.vocab_size)
    adapted = range(design.first_adapted, design.last_adapted + 1)
    model = LoopedModel(network, shape, design.rank, adapted).requires_grad_(False)
    reader = HubTokenizer(design.base, tokenizer, network, design.chat_template)
    return Adapted(folder, cfg, reader, model, sha256, design)


def open_base(
    name: str,
    *,
    span: Span | None = None,
    adapt: Span | None = None,
    loops: int = 1,
    level: float = 0.0,
    rank: int = 0,
    chat_template: bool = True,
    seed: int = 0,
) -> Adapted:
    """A Hugging Face model with adapters that change nothing yet. At rank 0 it has none."""
    network, tokenizer, sha256 = load_base(name)
    span, adapt = spans_of(name, network.config.num_hidden_layers, span, adapt)
    is_folder = Path(name).exists()
    base = str(Path(name).resolve()) if is_folder else name
    revision = "" if is_folder else revision_of(name)
    design = Design(base, revision, sha256, *span, *adapt, loops, level, rank, chat_template)
    torch.manual_seed(seed)
    return assembled(Path(name), network, tokenizer, design, sha256)


def revision_of(name: str) -> str:
    """The commit that was downloaded, which names its folder in the hub's cache."""
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(name, "config.json", local_files_only=True)).parent.name


def result_files(model: LoopedModel, design: Design) -> dict[str, bytes]:
    """In the order of writing, since the weights mark a result as finished."""
    import safetensors.torch

    weights = safetensors.torch.save(model.state_dict())
    facts = {"format": FORMAT, **dataclasses.asdict(design), "sha256": hashlib.sha256(weights).hexdigest()}
    return {ADAPTER: json.dumps(facts, indent=1).encode() + b"\n", ADAPTER_WEIGHTS: weights}


def read_result(folder: Path) -> tuple[Design, bytes]:
    """Damage is named before the base is loaded."""
    require((folder / ADAPTER_WEIGHTS).is_file(), f"{folder} holds no {ADAPTER_WEIGHTS}: finish it with --resume")
    facts = json_object(read_file(folder / ADAPTER, "the adapter's description")) or {}
    require(facts.get("format", FORMAT) == FORMAT, f"{folder / ADAPTER} has another format than {FORMAT}: update elt")
    for field in dataclasses.fields(Design):
        is_there = type(facts.get(field.name)).__name__ == field.type
        require(is_there, f"{folder / ADAPTER} is damaged: it has no valid {field.name!r}")
    weights = read_file(folder / ADAPTER_WEIGHTS, "the adapter")
    is_whole = hashlib.sha256(weights).hexdigest() == facts.get("sha256")
    require(is_whole, f"{folder / ADAPTER_WEIGHTS} is damaged: its hash is not the one in {ADAPTER}")
    return Design(**{field.name: facts[field.name] for field in dataclasses.fields(Design)}), weights


def open_adapted(path: Path | str, chat_template: bool = True) -> Adapted:
    """The result of a fine-tuning, on the very base that it was trained on. It computes in float32, on the CPU."""
    import safetensors.torch

    folder = folder_of(Path(path))
    design, weights = read_result(folder)
    design = dataclasses.replace(design, chat_template=design.chat_template and chat_template)
    advice = f'If the base has moved, correct "base" in {folder / ADAPTER}'
    try:
        network, tokenizer, base_sha256 = load_base(design.base, design.revision)
    except UserError as error:
        raise UserError(f"{folder} needs its base, but {error}. {advice}") from None
    is_same = base_sha256 == design.base_sha256
    require(is_same, f"{design.base} has other weights than {folder} was trained on. {advice}")
    try:
        adapted = assembled(folder, network, tokenizer, design, hashlib.sha256(weights).hexdigest())
        adapted.model.load_state_dict(safetensors.torch.load(weights))
    except RuntimeError as error:
        raise UserError(f"{folder / ADAPTER} is damaged: it does not fit the weights ({first_line(error)})") from None
    return adapted
