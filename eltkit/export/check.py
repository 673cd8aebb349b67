"""Loading an exported folder as its user will, and holding it to the run's own logits."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from eltkit.kvcache import TOLERANCE, trial_text
from eltkit.scripts import module_of
from train_elt import Model, UserError, require

TRIAL_TOKENS = 24


def load_folder(folder: Path) -> Any:
    """By its own class, since the Auto classes would copy its code into the user's cache."""
    import transformers  # slow to import, so only once all else has worked

    transformers.logging.disable_progress_bar()
    code = folder / "modeling_elt.py"
    return module_of(code, code.read_bytes()).EltForCausalLM.from_pretrained(folder)


def logits_both_ways(exported: Any, tokens: Tensor) -> Tensor:
    """[2, T, V]: from one pass, and as `generate` computes them, with the last token read from a cache."""
    prompt = exported(tokens[:, :-1], use_cache=True)
    cache = prompt.get("cache", prompt.get("past_key_values"))
    cached = torch.cat([prompt.logits, exported(tokens[:, -1:], cache=cache).logits], 1)
    return torch.cat([exported(tokens).logits, cached])


@torch.no_grad()
def check_folder(folder: Path, model: Model) -> None:
    tokens = trial_text(model, min(TRIAL_TOKENS, max(model.shape.train_seq_len, 2)))
    expected = model.logits(model(tokens), tokens)
    advice = "so nothing was written. An export holds the script's top-level definitions, and the model's tensors"
    try:
        found = logits_both_ways(load_folder(folder), tokens)
    except ModuleNotFoundError:
        raise
    except Exception as error:  # the code is the user's
        raise UserError(f"the exported model fails with {type(error).__name__}: {error}, {advice}") from None
    is_same = found.allclose(expected, rtol=TOLERANCE, atol=TOLERANCE)
    require(is_same, f"the exported model's logits are off by {(found - expected).abs().max():.2g}, {advice}")
