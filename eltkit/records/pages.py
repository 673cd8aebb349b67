"""A record's README, which is made from submission.json alone."""

import re
import shlex
import textwrap
from collections.abc import Iterator, Mapping
from typing import Any

from eltkit.records.data import DEMO, FINEWEB, FINEWEB_SAMPLE, OWN, fineweb_folder, has_caseops
from eltkit.records.submission import REQUIREMENTS
from eltkit.runs.folder import Submission
from eltkit.tables import table

VALIDATION_TEXTS = {
    DEMO: "the built-in demo corpus",
    FINEWEB: "FineWeb's validation split",
    FINEWEB_SAMPLE: "the first {val_documents:,} documents of FineWeb's validation split",
    OWN: "the author's own text",
}


def plain(text: str) -> str:
    """Someone's words as one line of Markdown that shows just those words."""
    line = re.sub(r"[\\`*\[\]<>|&~$#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))
    return re.sub(r"^(\d*)([-+=.)])(?=[\s=-]|$)", r"\1\\\2", line)


def commands(*lines: str) -> str:
    return textwrap.indent("\n".join(lines), "    ")


def artifact_run(submission: Submission) -> dict[str, Any]:
    return submission["seed_results"][str(submission["artifact_seed"])]


def score(submission: Submission) -> str:
    spread = submission["val_bpb_std"]
    return f"{submission['val_bpb']:.4f}" + (f" ± {spread:.4f}" if spread is not None else "")


def validation_text(submission: Submission) -> str:
    return VALIDATION_TEXTS[submission["data"]["kind"]].format(**submission["data"])


def seed_row(seed: str, run: dict[str, Any]) -> list[str]:
    bpbs = [f"{run[key]:.4f}" for key in ("val_bpb", "nn_bpb", "pre_quant_bpb")]
    times = [f"{run[key]:.1f}s" for key in ("train_seconds", "eval_seconds")]
    return [seed, *bpbs, f"{run['steps']:,}", *times, f"{run['bytes_model']:,}", f"{run['bytes_total']:,}"]


def scores(submission: Submission) -> list[str]:
    """The headline's sentence, then the table of seeds."""
    first = artifact_run(submission)
    results = submission["seed_results"]
    seeds = f"mean and standard deviation of {len(results)} seeds" if len(results) > 1 else "one seed"
    sentence = (
        f"**val_bpb {score(submission)}** ({seeds}) on {validation_text(submission)}: "
        f"{first['val_tokens']:,} targets and {first['val_bytes']:,} bytes."
    )
    header = "seed", "val_bpb", "network alone", "before quantization", "steps", "training", "scoring", "model bytes"
    rows = [seed_row(seed, run) for seed, run in results.items()]
    return [sentence, table([*header, "with script"], rows, aligned=False)]


def checking(submission: Submission, place: str) -> Iterator[str]:
    """Paragraphs on how to score the artifact again and to repeat its run, given the record's path as a shell word."""
    data = submission["data"]
    seed = submission["artifact_seed"]
    size = submission["config"]["vocab_size"]
    caseops = has_caseops(submission["config"])
    fineweb = fineweb_folder(size, caseops)
    verify = f"elt verify {place}"
    reproduce = f"make reproduce RECORD={place}"
    if data["kind"] == DEMO:
        yield f"The text is the sources of SymPy {data['sympy']}, which torch installs, so nothing is downloaded."
        yield commands(f"{verify}  # audit it and score model.elt again", f"{reproduce}  # train seed {seed} again")
    elif data["kind"] == FINEWEB:
        fetch = f"make data VOCAB_SIZE={size} CASEOPS_ENABLED={int(caseops)} TRAIN_SHARDS={data['train_shards']}"
        yield commands(fetch, f"{verify} --data {fineweb}", reproduce)
    elif data["kind"] == FINEWEB_SAMPLE:
        yield (
            "The training text is not distributed, so the training cannot be repeated from this repository. "
            f"The artifact can be scored again on {validation_text(submission)}:"
        )
        yield commands(f"make data VOCAB_SIZE={size} TRAIN_SHARDS=0", f"{verify} --data {fineweb}")
        yield f"Or, with the record's own script, whose `val_bpb` is then that of seed {seed} above:"
        where = f"DATA_PATH={fineweb} VAL_MAX_TOKENS={artifact_run(submission)['val_tokens']}"
        yield commands(
            f"{settings_of(submission)} {where} \\", f"  ARTIFACT={place}/model.elt python {place}/train_gpt.py"
        )
    else:
        yield "The text is not distributed. With its shards in `$SHARDS`:"
        yield commands(f'{verify} --data "$SHARDS"', f'elt reproduce {place} --data "$SHARDS"')


def settings_of(submission: Submission) -> str:
    knobs = {"PRESET": submission["preset"], **submission["settings"]}
    return " ".join(f"{name}={shlex.quote(value)}" for name, value in knobs.items())


def details(submission: Submission) -> list[str]:
    """Paragraphs on the score at each depth, and on how the runs were made."""
    first = artifact_run(submission)
    results = submission["seed_results"].values()
    ranks = first["hardware"]["ranks"]
    depths = {
        loops: sum(run["bpb_by_loops"][loops] for run in results) / len(results) for loops in first["bpb_by_loops"]
    }
    sample = submission["config"]["anytime_max_tokens"]
    subset = f" on the first {sample:,} targets" if 0 < sample < first["val_tokens"] else ""
    versions = ", ".join(f"{name} {version}" for name, version in first["versions"].items())
    launcher = f"torchrun --standalone --nproc_per_node={ranks}" if ranks > 1 else "python"
    data = "" if submission["data"]["kind"] == DEMO else ' DATA_PATH="$SHARDS"'
    return [
        f"The network alone{subset}, by passes through the looped layers (mean of the seeds):",
        table(["L", *depths], [["bpb", *(f"{bpb:.4f}" for bpb in depths.values())]], aligned=False),
        f"Track `{submission['track']}`, {submission['date']}. The model has {first['parameters']:,} parameters, "
        f"trained in {first['precision'].removeprefix('torch.')}. Hardware: {plain(submission['hardware'])}. "
        f"Versions: {versions}. Each seed is this command, which runs from inside this folder too:",
        commands(f"{settings_of(submission)} SEED={submission['artifact_seed']}{data} {launcher} train_gpt.py"),
    ]


def context_sentences(config: Mapping[str, Any]) -> Iterator[str]:
    """How the model sees earlier tokens, where that is not by plain attention."""
    if layers := config.get("mlp_only_layers"):
        yield f"Attention is left out of {len(layers)} of the layers."
    if layers := config.get("short_layers"):
        yield f"In {len(layers)} of the layers, attention reaches back {config['short_window']:,} tokens."
    if config.get("ngram_heads"):
        yield "N-gram heads find where the last few tokens occurred before, and offer the token that came next."
    if config.get("recall_after", -1) >= 0:
        yield "A neural cache offers the tokens that followed earlier states like the present one."


def method(config: Mapping[str, Any]) -> Iterator[str]:
    """Paragraphs that explain the submission, as the challenge asks."""
    model = "A transformer of {num_layers} layers, {model_dim} wide, over {vocab_size:,} tokens, trained with Muon."
    if config["l_max"] > 1:
        is_one_layer = config["loop_start"] == config["loop_end"]
        model += " Layer {loop_start} runs" if is_one_layer else " Layers {loop_start} to {loop_end} run"
        model += " {l_max} times with the same weights."
        if config.get("shallow_share"):
            model += " Of the looped steps in training, {shallow_share:.0%} stop after fewer passes."
    share_with_student = config.get("ilsd_share", 1) * (1 - config.get("shallow_share", 0))
    if config["l_max"] > config["l_min"] and config["ilsd_weight"] and share_with_student:
        model += " Exits after fewer passes learn from the last one (intra-loop self-distillation)."
    yield model.format(**config)
    if reach := " ".join(context_sentences(config)):
        yield reach
    if has_caseops(config):
        yield (
            "The text goes through CaseOps, which spells capitals as markers before small letters and loses nothing. "
            "Markers are scored like any token and count no bytes, so the score is over the bytes of the text."
        )
    if config.get("canonical_pairs"):
        yield (
            "The model uses canonical pairs: before the softmax, it lowers the logit of each token that BPE would have "
            "merged with the one before. That table follows from the tokenizer alone, so it is not in the artifact."
        )
    weights = "The weights are rounded to 8 bits, and compressed by {compressor}."
    if config["max_artifact_bytes"] or config["max_model_bytes"]:
        weights = (
            "The weights are quantized, with the finest steps that fit the cap, and compressed by {compressor}. "
            "Calibration uses training text alone, and its time counts as training."
        )
    yield weights.format(**config) + " Every score but that before quantization comes from the file on disk."
    scoring = ["Each target is scored once, under a distribution over the whole vocabulary that is fixed before it."]
    if config["ttt_enabled"]:
        scoring.append("Test-time training learns only from targets that have been scored.")
    if config["ttt_enabled"] and config.get("ttt_lora_rank"):
        scoring.append(f"It trains LoRA adapters of rank {config['ttt_lora_rank']}, which start anew in each document.")
    if config["ppm_enabled"] or config["cache_enabled"]:
        scoring.append("An online mixer adds counts from the text scored so far to the network's prediction.")
    yield " ".join(scoring)


def setup(submission: Submission) -> Iterator[str]:
    """Paragraphs on what the script needs where this project is not installed."""
    python = plain(artifact_run(submission)["versions"]["python"])
    yield f"`train_gpt.py` needs Python (it ran on {python}), C and C++ compilers, and the packages that it imports:"
    yield commands(f"pip install -r {REQUIREMENTS}")
    kind = submission["data"]["kind"]
    if kind == FINEWEB:
        config = submission["config"]
        variant = fineweb_folder(config["vocab_size"], has_caseops(config)).name
        shards = submission["data"]["train_shards"]
        yield f"`$SHARDS` above is the challenge's folder `{variant}`, with its first {shards} training shards."
    if kind != DEMO:
        yield "Set `TOKENIZER_PATH` unless the tokenizer is in `$SHARDS`, or where the challenge keeps its own."


def file_table(submission: Submission) -> str:
    files = {
        "`train_gpt.py`": f"the packed script that ran, {submission['bytes_code']:,} bytes",
        "`train_elt.py`": "its readable source",
        "`model.elt`": f"the artifact of seed {submission['artifact_seed']}, the first to run",
        "`train_seed*.log`, `schedule_seed*.json`": "each seed's log, and the schedule that `REPLAY` follows",
        "`metrics_seed*.jsonl`": "the curves that `elt report` draws",
        "`submission.json`": "every figure and setting, with the hashes of the data and the artifacts",
    }
    if "requirements" in submission:
        files[f"`{REQUIREMENTS}`"] = "the packages that it ran with"
    return table(["file", "is"], files.items(), aligned=False)


def figure_lines(submission: Submission) -> list[str]:
    """The lines of a README that hold its figures and settings. Its author may change or add any other."""
    return "\n".join([*scores(submission), *details(submission), file_table(submission)]).splitlines()


def readme(submission: Submission, place: str) -> str:
    sentence, seeds = scores(submission)
    paragraphs = [
        f"# {plain(submission['name'])}",
        sentence,
        plain(submission["note"]),
        seeds,
        *details(submission),
        "## Method",
        *method(submission["config"]),
        "## Setup",
        *setup(submission),
        "## Check it",
        "Run these from the root of the elt-golf repository, after `make setup` and `. .venv/bin/activate`.",
        *checking(submission, shlex.quote(place)),
        "Where the installed script is another, `elt verify` and `elt reproduce` may ask for `--run-script`, "
        "which runs this folder's code.",
        "## Files",
        file_table(submission),
    ]
    return "\n\n".join(filter(None, paragraphs)) + "\n"
