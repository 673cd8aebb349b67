"""What llama.cpp's quantized weights and caches cost at each L: size, KL divergence from BF16, agreement and speed.

It needs llama.cpp's programs on the PATH. The importance matrix comes from training text, and the scores from
validation text.
"""

from __future__ import annotations

import argparse
import dataclasses
import json
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from tqdm import tqdm

import train_elt as elt
from eltkit.arguments import add_number, at_least
from eltkit.bench.llama_cpp import call, reading, saved_predictions
from eltkit.export.gguf_file import write_gguf
from eltkit.export.unroll import check_expressible, unroll
from eltkit.runs import Run, add_run_script, open_run
from eltkit.tables import table

PROGRAMS = "llama-quantize", "llama-imatrix", "llama-perplexity", "llama-bench"
WEIGHT_TYPES = "Q8_0", "Q6_K", "Q5_K_M", "Q4_K_M"
CACHE_TYPES = ("q8_0", "q8_0"), ("q4_0", "f16"), ("f16", "q4_0"), ("q4_0", "q4_0")  # of the keys and of the values
CACHE_BLOCK = 32  # a head of a quantized cache is a whole number of these
K_QUANT_BLOCK = 256  # and so is a row of a K type
LONGEST_CONTEXT = 512
GENERATED_TOKENS = 64


class Variant(NamedTuple):
    weights: str = "BF16"
    has_imatrix: bool = False
    keys: str = "f16"
    values: str = "f16"

    @property
    def cache_options(self) -> list[str]:
        """Quantized values need flash attention, so every variant has it."""
        return ["--cache-type-k", self.keys, "--cache-type-v", self.values, "--flash-attn", "1"]


class Measures(NamedTuple):
    megabytes: float
    kl_millinats: float
    same_top_percent: float
    tokens_per_second: float


# The title and the format of each.
COLUMNS = {"MB": ".1f", "KL, millinats": ".2f", "same top token, %": ".1f", "tokens/s": ".0f"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="a finished run that `elt export --format gguf` accepts")
    parser.add_argument("--loops", type=at_least(1), nargs="+", metavar="L", help="the depths (default: 1 to L_MAX)")
    parser.add_argument("--data", metavar="DIR", help="the shards to take text from (default: the run's)")
    add_number(parser, "--tokens", 16384, 2 * LONGEST_CONTEXT, "of each text; llama.cpp scores half of them")
    add_number(parser, "--threads", torch.get_num_threads(), 1, "for llama.cpp")
    add_run_script(parser)


def text_of(stream: elt.Stream, tokenizer: elt.Tokenizer, count: int) -> str:
    """The first tokens as text, with a space between documents."""
    tokens = stream.read(0, min(count, len(stream)))
    documents = np.split(tokens, np.flatnonzero(tokens == tokenizer.bos_id))
    return " ".join(tokenizer.decode(part.tolist()).decode(errors="ignore") for part in documents if len(part))


def variants_for(shape: elt.Shape) -> list[Variant]:
    variants = [Variant()]
    variants += [Variant(weights, has_imatrix) for weights in WEIGHT_TYPES for has_imatrix in (False, True)]
    if shape.head_dim % CACHE_BLOCK == 0:
        variants += [Variant(keys=keys, values=values) for keys, values in CACHE_TYPES]
    return variants


def caveats(shape: elt.Shape) -> Iterator[str]:
    if shape.head_dim % CACHE_BLOCK:
        yield f"Caches are left out: llama.cpp quantizes them only for heads that are a multiple of {CACHE_BLOCK} wide."
    if shape.model_dim % K_QUANT_BLOCK or shape.mlp_dim % K_QUANT_BLOCK:
        yield f"llama.cpp stores rows that are no multiple of {K_QUANT_BLOCK} long in other types than those named."


class Workshop:
    """The files of one L, in a temporary folder."""

    def __init__(self, folder: Path, context: int, threads: int) -> None:
        self.training_text = folder / "training.txt"
        self.validation_text = folder / "validation.txt"
        self.bf16 = folder / "bf16.gguf"
        self.quantized = folder / "quantized.gguf"
        self.imatrix = folder / "imatrix.gguf"
        self.reference = folder / "bf16.logits"
        self.predictions = folder / "variant.logits"
        self.context = context
        self.threads = threads

    def prepare(self, run: Run, loops: int) -> None:
        write_gguf(self.bf16, unroll(run, loops), run)
        text = reading(self.training_text, self.context, self.threads)
        call("llama-imatrix", "-m", self.bf16, *text, "-o", self.imatrix, "--no-ppl")
        self.predict(self.bf16, Variant(), self.reference)

    def predict(self, model: Path, variant: Variant, path: Path) -> None:
        text = reading(self.validation_text, self.context, self.threads)
        call("llama-perplexity", "-m", model, *text, *variant.cache_options, "--save-all-logits", path)

    def against_reference(self, model: Path, variant: Variant) -> tuple[float, float]:
        """The mean KL divergence from BF16 in nats, and the share of predictions with the same top token."""
        if variant == Variant():
            return 0.0, 1.0
        self.predict(model, variant, self.predictions)
        nats = []
        agreements = []
        for p, q in zip(saved_predictions(self.reference), saved_predictions(self.predictions), strict=True):
            nats.append((p.exp() * (p - q)).sum(-1))
            agreements.append(p.argmax(-1) == q.argmax(-1))
        return torch.cat(nats).mean().item(), torch.cat(agreements).double().mean().item()

    def model_of(self, variant: Variant) -> Path:
        if variant.weights == "BF16":
            return self.bf16
        imatrix = ["--imatrix", self.imatrix] if variant.has_imatrix else []
        call("llama-quantize", *imatrix, self.bf16, self.quantized, variant.weights, self.threads)
        return self.quantized

    def speed(self, model: Path, variant: Variant) -> float:
        """Generated tokens a second, in the fastest of five tries."""
        options = ["--n-prompt", 0, "--n-gen", GENERATED_TOKENS, "--threads", self.threads, "--output", "json"]
        [test] = json.loads(call("llama-bench", "-m", model, *options, *variant.cache_options))
        return max(test["samples_ts"])

    def measure(self, variant: Variant) -> Measures:
        model = self.model_of(variant)
        nats, agreement = self.against_reference(model, variant)
        return Measures(model.stat().st_size / 1e6, 1000 * nats, 100 * agreement, self.speed(model, variant))


def write_texts(workshop: Workshop, run: Run, args: argparse.Namespace, least_tokens: int) -> None:
    cfg = dataclasses.replace(run.cfg, artifact="")  # a run that only scored has loaded no training text
    if args.data:
        cfg = dataclasses.replace(cfg, data_path=args.data, tokenizer_path="", vocab_size=0)
    corpus = elt.load_corpus(cfg)
    for path, stream in (workshop.training_text, corpus.train), (workshop.validation_text, corpus.val):
        text = text_of(stream, corpus.tokenizer, args.tokens)
        [tokens] = run.tokenizer.encode([text])
        problem = f"the {path.stem} text has {len(tokens)} tokens, and llama.cpp needs {least_tokens}"
        elt.require(len(tokens) >= least_tokens, f"{problem}: raise --tokens, or name more text with --data")
        path.write_bytes(text.encode())


def row(variant: Variant, by_loops: list[Measures]) -> list[str]:
    weights = f"{variant.weights} + imatrix" if variant.has_imatrix else variant.weights
    columns = zip(zip(*by_loops, strict=True), COLUMNS.values(), strict=True)
    cells = [" / ".join(format(value, spec) for value in values) for values, spec in columns]
    return [weights, f"{variant.keys}, {variant.values}", *cells]


def run(args: argparse.Namespace) -> None:
    for program in PROGRAMS:
        elt.require(shutil.which(program), f"{program} is not on the PATH: install llama.cpp, as from conda-forge")
    opened = open_run(args.run, args.run_script)
    shape = opened.model.shape
    depths = args.loops or range(1, shape.l_max + 1)
    check_expressible(opened, max(depths))
    context = min(shape.window, LONGEST_CONTEXT)
    measures: dict[Variant, list[Measures]] = {variant: [] for variant in variants_for(shape)}
    with tempfile.TemporaryDirectory() as folder:
        workshop = Workshop(Path(folder), context, args.threads)
        write_texts(workshop, opened, args, least_tokens=2 * context)
        for loops in depths:
            workshop.prepare(opened, loops)
            for variant in tqdm(measures, f"L={loops}", unit="variant", disable=None, leave=False):
                measures[variant].append(workshop.measure(variant))

    print(f"Each cell is for L = {' / '.join(map(str, depths))}, in contexts of {context} tokens.\n")
    print(table(["weights", "K, V", *COLUMNS], [row(*item) for item in measures.items()]))
    for caveat in caveats(shape):
        print(caveat)
