"""Loading a Hugging Face causal model with none of its own code, or saying why it cannot be loaded."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch

from eltkit.errors import first_line
from eltkit.runs.folder import is_adapter
from eltkit.score.network import best_device
from train_elt import Config, UserError, compute_dtype, require


def load_pretrained(name: str, revision: str = "") -> tuple[Any, Any]:
    """The model, on the CPU and in the precision in which it is stored, and its tokenizer."""
    import transformers  # an extra, and slow to import

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    check_architecture(name, read_config(name, revision))
    options: dict[str, Any] = dict(revision=revision or "main", trust_remote_code=False)
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, **options)
        loaded: Any = transformers.AutoModelForCausalLM.from_pretrained(
            name, **options, output_loading_info=True, ignore_mismatched_sizes=True
        )
    except Exception as error:  # each format of file has errors of its own
        raise UserError(f"{name} cannot be loaded: {first_line(error)}") from None
    model, found = loaded
    unset = sorted([*found["missing_keys"], *(key for key, *_ in found["mismatched_keys"])])
    if unset:
        raise UserError(
            f"{name} is no whole language model: {unset[0]} is missing from its weights, or of another size"
        )
    return model.eval().requires_grad_(False), tokenizer


def native_dtype(model: Any) -> torch.dtype:
    """The precision in which it is stored, unless a CPU would have to emulate that."""
    device = best_device()
    is_native = device.type == "cuda" or model.dtype == compute_dtype(Config(), device)
    return model.dtype if is_native else torch.float32


def read_config(name: str, revision: str = "") -> dict[str, Any]:
    from huggingface_hub import errors, hf_hub_download
    from transformers import PreTrainedConfig

    require(not is_adapter(name), f"{name} holds adapters: `elt export` makes a Hugging Face model of them")
    if Path(name).exists():
        require(Path(name, "config.json").is_file(), f"{name} is no Hugging Face folder: it holds no config.json")
    else:
        try:
            hf_hub_download(name, "config.json", revision=revision or "main")
        except errors.HFValidationError:
            raise UserError(f"{name} is no folder, and no name of a model on the hub") from None
        except errors.GatedRepoError:
            raise UserError(f"{name} is gated: accept its terms on the hub, and run `hf auth login`") from None
        except errors.LocalEntryNotFoundError as error:
            cause = first_line(error.__cause__ or error)
            raise UserError(
                f"{name} is no folder and is not downloaded, and the hub is offline or refused: {cause}"
            ) from None
        except errors.HfHubHTTPError:
            raise UserError(f"{name} is no folder, and the hub has no such model that you may read") from None
    try:
        return PreTrainedConfig.get_config_dict(name, revision=revision or "main")[0]
    except (OSError, ValueError, TypeError) as error:
        raise UserError(f"the config.json of {name} cannot be read: {first_line(error)}") from None


def check_architecture(name: str, config: dict[str, Any]) -> None:
    """Before any weights are downloaded."""
    from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES
    from transformers.models.auto.modeling_auto import (
        MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    )

    kind = config.get("model_type")
    if kind not in CONFIG_MAPPING_NAMES:
        require(
            "auto_map" not in config,
            f"{name} needs code of its own, which is never run. If you trust it, load it yourself and give it to "
            "eltkit.score.Function",
        )
        raise UserError(f"this version of Transformers does not know the architecture of {name}, {kind!r}")
    is_causal = kind in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES and not config.get("is_encoder_decoder")
    require(is_causal, f"{name} is no causal language model: its architecture is {kind}")
    is_encoder = kind in MODEL_FOR_MASKED_LM_MAPPING_NAMES and not (config.get("is_decoder") or config.get("causal"))
    require(not is_encoder, f"{name} is not causal: it is a {kind} encoder, in which each token sees those after it")
