"""The README.md of an exported folder."""

from __future__ import annotations

from collections.abc import Sequence

from eltkit.runs import Run
from eltkit.runs.folder import RESULT, read_run
from eltkit.tables import table
from train_elt import UserError, require

TAGS = "looped-transformer", "parameter-golf"
CARD = """\
---
library_name: transformers
pipeline_tag: text-generation
tags: [{tags}]
---

# An Elastic Looped Transformer with {parameters:,} distinct parameters

{usage}

| property | value |
|---|---|
| distinct layers | {shape.num_layers} |
| width | {shape.model_dim} |
| vocabulary | {shape.vocab_size:,} |
| attention window | {shape.window:,} |
| weights | the quantized values of `model.elt`, stored as float32 |
| SHA-256 of `model.elt` | `{sha256}` |
{scores}
## Limits

This is a small research model. Its text is often false or incoherent, and repeats the biases of its training data.
The folder holds the network alone, without the mixer and test-time training that a run's headline score may include.
"""


def score_table(run: Run) -> str:
    """The run's own scores of this network. A fine-tuned model has none."""
    stored = read_run(run.folder)
    require(RESULT not in stored.damaged_files, f"{run.folder / RESULT} is damaged")
    if stored.get("model_sha256") != run.model_sha256:
        return ""
    try:
        rows = [(loops, f"{row['bpb']:.4f}", f"{row['tokens']:,}") for loops, row in stored.figures["anytime"].items()]
    except (ValueError, KeyError, TypeError):
        raise UserError(f"{run.folder / RESULT} is damaged") from None
    scores = table(["L", "bits per byte", "tokens"], rows, aligned=False)
    return f"\n## Scores on the run's validation text\n\n{scores}\n"


def model_card(run: Run, usage: str, tags: Sequence[str] = ()) -> str:
    return CARD.format(
        tags=", ".join([*TAGS, *tags]),
        parameters=sum(parameter.numel() for parameter in run.model.parameters()),
        usage=usage,
        shape=run.model.shape,
        sha256=run.model_sha256,
        scores=score_table(run),
    )
