"""Print docs/knobs.md from the script's declarations: `python -m eltkit.knobs > docs/knobs.md`."""

from __future__ import annotations

from eltkit.tables import table
from train_elt import KNOBS, PRESETS, SYNONYMS, show

INTRODUCTION = """# Knobs

Every setting is an environment variable. `PRESET` picks a table of defaults, and any variable overrides it. An empty
variable counts as unset, or as an empty list. A value that cannot work, or is beyond its limit, is refused
before step 1. `python train_elt.py --help` prints the same list, and `python -m eltkit.knobs` this page.

| preset | is |
|---|---|
| `golf` | our entry for the challenge: looped, with ILSD, 16,000,000 bytes, 600 s. It has not run on a GPU |
| `cpu` | the CPU track: two cores, 300 s, a model of 300,000 bytes |
| `elastic` | `cpu` at half the width: three layers looped 1 to 4 times, 5,000 steps, 100,000 bytes |
| `demo` | the built-in corpus, start to finish in about two minutes on two cores |
| `tiny` | the whole pipeline in seconds, for tests |
| `elt` | the paper's model at the challenge's size: the whole stack looped, L from 1 to 4 |
| `10m`, `100m`, `300m`, `1b` | the ELT port's sizes, with no cap and a block that stock runtimes have |
| `sp8192-ppm`, `domination-v2` | the recipes of parameter-golf #1850 and #958, scored validly |

With no `PRESET`, a run takes `golf` on CUDA and `cpu` elsewhere if there is data (`DATA_PATH`, or FineWeb), and
otherwise `demo`. Without `DATA_PATH`, a preset takes the FineWeb variant of its `VOCAB_SIZE`. Without `TOKENIZER_PATH`,
the tokenizer is the one inside `DATA_PATH`, or the challenge's for that variant.

A variable of the challenge's own scripts has the meaning that it has there, or gets a warning that it has no effect."""


def code(value: object) -> str:
    return f"`{show(value)}`" if show(value) else "empty"


def row(name: str) -> list[str]:
    field = KNOBS[name]
    presets: dict[str, list[str]] = {}
    for preset, values in PRESETS.items():
        if values.get(name, field.default) != field.default:
            presets.setdefault(code(values[name]), []).append(preset)
    choices = ", ".join(map(code, field.metadata["choices"]))
    meaning = field.metadata["help"].replace("*", r"\*") + (f" ({choices})" if choices else "")
    if 2**10 < field.metadata["high"] < 2**32:
        meaning += f" (at most {field.metadata['high']:,})"
    others = "; ".join(f"{value} in {', '.join(names)}" for value, names in presets.items())
    return [f"`{name.upper()}`", code(field.default), meaning, others]


def page() -> str:
    knobs = table(["knob", "default", "meaning", "presets that differ"], map(row, KNOBS), aligned=False)
    synonyms = ", ".join(f"`{theirs}` for `{ours}`" for theirs, ours in SYNONYMS.items())
    return f"{INTRODUCTION}\nThese are read as ours: {synonyms}.\n\n{knobs}\n"


if __name__ == "__main__":
    print(page(), end="")
