"""Write a run's model for other programs: as a Hugging Face folder, or as a GGUF file for llama.cpp."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from eltkit.arguments import at_least
from eltkit.export import hub
from eltkit.export.looped import export
from eltkit.outputs import staged_file, staged_folder
from eltkit.runs import Run, add_run_script, open_run
from train_elt import require

FORMATS = {
    "looped": "a folder with the model's own code, for any model at any L",
    "qwen3": "a folder that stock Transformers loads, unrolled",
    "gguf": "one file for stock llama.cpp, unrolled",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("run", metavar="RUN", help="the folder of a finished run")
    add("out", metavar="OUT", type=Path, help="the GGUF file, or the folder, which must be absent or empty")
    formats = "; ".join(f"{name}: {text}" for name, text in FORMATS.items())
    add("--format", choices=list(FORMATS), help=f"{formats} (default: gguf if OUT ends in .gguf, else looped)")
    add("--loops", type=at_least(1), metavar="L", help="the passes to unroll (default: L_MAX)")
    add("--force", action="store_true", help="replace a GGUF file that exists")
    add("--push", metavar="OWNER/NAME", help="then upload OUT to this repository of the Hugging Face Hub")
    add("--public", action="store_true", help="let that repository be public")
    add_run_script(parser)


def format_of(args: argparse.Namespace) -> str:
    return args.format or ("gguf" if args.out.suffix == ".gguf" else "looped")


def check_arguments(args: argparse.Namespace) -> None:
    """All that can be refused without the run."""
    unrolls = format_of(args) != "looped"
    require(unrolls or not args.loops, "--loops needs --format qwen3 or gguf; a looped folder takes L as it loads")
    require(format_of(args) == "gguf" or not args.force, "--force replaces only a GGUF file, and never a folder")
    if args.push is None:
        require(not args.public, "--public needs --push OWNER/NAME")
    else:
        hub.check_repository(args.push, args.public)


def export_unrolled(run: Run, args: argparse.Namespace) -> None:
    """The libraries of these formats are slow to import, and the default format does without them."""
    from eltkit.export.stock_tokenizer import llama_cpp_caveat
    from eltkit.export.unroll import unroll

    if format_of(args) == "qwen3":
        from eltkit.export.stock_folder import write_folder

        with staged_folder(args.out) as folder:
            write_folder(folder, unroll(run, args.loops), run)
        return

    from eltkit.export.gguf_file import write_gguf

    args.out.parent.mkdir(parents=True, exist_ok=True)
    with staged_file(args.out, args.force) as path:
        write_gguf(path, unroll(run, args.loops), run)
    if caveat := llama_cpp_caveat(run.tokenizer):
        print(f"warning: {caveat}", file=sys.stderr)


def run(args: argparse.Namespace) -> None:
    check_arguments(args)
    opened = open_run(args.run, args.run_script)
    if format_of(args) == "looped":
        export(opened, args.out)
    else:
        export_unrolled(opened, args)
    print(f"wrote {args.out}; its README.md shows how to load it" if args.out.is_dir() else f"wrote {args.out}")
    if args.push is not None:
        print(hub.push(args.out, args.push, args.public))
