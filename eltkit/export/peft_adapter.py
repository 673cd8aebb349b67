"""Adapters as stock peft loads them, at one L.

At L = 1 they are plain LoRA. For more, `layer_replication` repeats the span. A pass's gains scale a matrix's rows,
which no change of low rank can do. DoRA does: it gives each row a length, so that length takes the gain.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

import peft
import safetensors.torch
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from eltkit.export.merged import merged_weight, require_same_logits, trial_tokens, write_card
from eltkit.export.unroll import places_of, require_unrollable
from eltkit.pretrained import Adapted, LoopedModel
from eltkit.pretrained.model import BRANCH_ENDS, MATRICES
from train_elt import require, write_file

USAGE = """\
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained({base})
base = AutoModelForCausalLM.from_pretrained({base})
base.generation_config.eos_token_id = {ends}
model = PeftModel.from_pretrained(base, DIR)"""


def obstacle_to_passes(model: LoopedModel) -> str:
    """Why peft cannot give this base more than one pass."""
    config = model.network.config
    if getattr(config, "layer_types", None):
        return f"peft cannot repeat the layers of a {config.model_type} model"
    if config.attention_bias or config.mlp_bias:
        return "peft cannot scale this base's biases"
    return ""


def usual_loops(model: LoopedModel) -> int:
    return 1 if obstacle_to_passes(model) else model.shape.l_max


def adapter_weights(model: LoopedModel, loops: int) -> dict[str, Tensor]:
    weights = {}
    for number, place in enumerate(places_of(model, loops)):
        block = model.blocks[place.layer]
        gains = block.gains(place.loop)
        for name, adapter in block.adapters.items():
            key = f"base_model.model.model.layers.{number}.{MATRICES[name]}"
            down, up = adapter.factors()
            weights[f"{key}.lora_A.weight"] = down.clone()  # since passes share it, and the format holds no views
            weights[f"{key}.lora_B.weight"] = up
            if loops > 1:
                lengths = merged_weight(model, place._replace(loop=0), f"{MATRICES[name]}.weight").norm(dim=1)
                if gains is not None and name in BRANCH_ENDS:
                    lengths *= gains[BRANCH_ENDS.index(name)]
                weights[f"{key}.lora_magnitude_vector"] = lengths
    return weights


def adapter_config(adapted: Adapted, loops: int) -> Any:
    design = adapted.design
    model = adapted.model
    blocks = [model.blocks[place.layer] for place in places_of(model, loops)]
    span = design.first, design.last + 1
    stretches = [(0, design.first), *[span] * loops, (design.last + 1, model.shape.num_layers)]
    return peft.LoraConfig(
        task_type="CAUSAL_LM",
        base_model_name_or_path=design.base,
        revision=design.revision or None,
        r=design.rank,
        lora_alpha=design.rank,
        target_modules=list(MATRICES),
        layers_to_transform=[number for number, block in enumerate(blocks) if block.adapters],
        layer_replication=stretches if loops > 1 else None,
        use_dora=loops > 1,
        inference_mode=True,
    )


@torch.no_grad()
def write_adapter(folder: Path, adapted: Adapted, loops: int) -> None:
    """It is loaded as its user will load it, and held to the looped model's logits."""
    model = adapted.model
    design = adapted.design
    require_unrollable(model.shape, loops)
    obstacle = obstacle_to_passes(model)
    require(loops == 1 or not obstacle, f"--loops {loops}: {obstacle}, so give --loops 1, or --format merged")
    base = f"{design.base!r}, revision={design.revision!r}" if design.revision else repr(design.base)
    write_card(folder, adapted, loops, "peft", USAGE.format(base=base, ends=sorted(adapted.tokenizer.ends)))
    adapter_config(adapted, loops).save_pretrained(str(folder))
    weights = safetensors.torch.save(adapter_weights(model, loops), {"format": "pt"})
    write_file(folder / "adapter_model.safetensors", weights)

    network = AutoModelForCausalLM.from_pretrained(design.base, revision=design.revision or "main", dtype=torch.float32)
    loaded = peft.PeftModel.from_pretrained(network, folder)
    require_same_logits(loaded(trial_tokens(model)).logits, model, loops)
