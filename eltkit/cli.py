"""The `elt` command. A command's module is imported only when it is chosen, so `--help` never waits for torch."""

from __future__ import annotations

import argparse
import importlib
import os
import sys
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from eltkit.errors import user_error_class


class Command(NamedTuple):
    module: str  # within eltkit; it has `add_arguments(parser)` and `run(args)`, and its docstring is the help
    summary: str


COMMANDS = {
    "prepare": Command("prepare", "turn your text into a tokenizer and shards"),
    "compress": Command("commands.compress", "arithmetic-code a text file with a run's scorer"),
    "decompress": Command("commands.decompress", "restore that file"),
    "pack": Command("records.pack", "shrink the script to the train_gpt.py that a record counts"),
    "record": Command("records.record", "run a preset over several seeds and write the challenge's folder"),
    "verify": Command("records.verify", "audit a record"),
    "reproduce": Command("records.reproduce", "run a record again and compare"),
    "sweep": Command("experiments.sweep", "run a grid of settings over seeds, and say which is better"),
    "compare": Command("experiments.compare", "statistics and a verdict for runs that exist"),
    "report": Command("report", "one HTML page, or TensorBoard events, for some runs"),
    "score": Command("score.command", "a Hugging Face model's bits per byte, alone and with our mixer"),
    "sample": Command("commands.sample", "generate text at any depth"),
    "export": Command("export", "write a Hugging Face folder, or a GGUF file for llama.cpp"),
    "finetune": Command("finetune", "supervised fine-tuning, GRPO, and data from a teacher"),
    "pipeline": Command("pipeline", "run a file of such commands as stages that resume"),
    "bench": Command("bench", "the benchmarks behind the docs' figures"),
}
BENCHMARKS = {
    "mixer": Command(
        "bench.mixer", "the mixer's gain, its speed, the random-token demonstration, and its first weights"
    ),
    "eval": Command("bench.eval", "the carried network pass against stride 64"),
    "quant": Command("bench.quant", "both quantization recipes at the same size"),
    "gguf": Command("bench.gguf", "what llama.cpp's quantized weights and caches cost at each L"),
    "step": Command("bench.step", "the time of a training step, with and without ILSD"),
    "memory": Command("bench.memory", "the peak memory of each phase of a run"),
    "ablate": Command("bench.ablate", "ablations at equal steps, with each arm's step timed apart"),
    "sample": Command("bench.sample", "decoding speed, with and without the cache"),
    "survive": Command("bench.survive", "kills, signals and dead ranks against an undisturbed run"),
    "gpu": Command("bench.gpu", "every phase at the challenge's shape, with a JSON report"),
    "rehearse": Command("bench.rehearse", "the same with no GPU: launches, bytes, FLOPs and a projected evaluation"),
}


def choose(prog: str, choices: Mapping[str, Command], argv: Sequence[str]) -> str:
    listing = "\n".join(f"  {name:12}{command.summary}" for name, command in choices.items())
    parser = argparse.ArgumentParser(
        prog,
        usage=f"{prog} NAME ...",
        description=f"{listing}\n\n`{prog} NAME --help` describes each. Training itself is `python -m train_elt`.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("name", choices=list(choices), metavar="NAME", help=argparse.SUPPRESS)
    return parser.parse_args(argv[:1] or ["--help"]).name


def dispatch(argv: Sequence[str]) -> int:
    """Run one command line and return its exit status."""
    words = [choose("elt", COMMANDS, argv)]
    command = COMMANDS[words[0]]
    if words == ["bench"]:
        words.append(choose("elt bench", BENCHMARKS, argv[1:]))
        command = BENCHMARKS[words[1]]
    try:
        module = importlib.import_module(f"eltkit.{command.module}")
        parser = argparse.ArgumentParser(" ".join(["elt", *words]), description=module.__doc__)
        module.add_arguments(parser)
        return module.run(parser.parse_args(argv[len(words) :])) or 0
    except ModuleNotFoundError as error:
        problem = f"this command needs {error.name}: run `make setup`, or install the package with its [kit,hf] extras"
    except BrokenPipeError:  # a reader such as `head` has had enough, and the last flush must not fail as well
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except OSError as error:
        problem = f"{error.filename}: {error.strerror}" if error.filename else str(error)
    except KeyboardInterrupt:
        return 130
    except user_error_class() as error:
        problem = str(error)
    print(f"error: {problem}", file=sys.stderr)
    return 1


def main() -> None:
    sys.exit(dispatch(sys.argv[1:]))
