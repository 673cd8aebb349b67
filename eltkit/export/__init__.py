"""Write a model for other programs: as a Hugging Face folder, as a PEFT adapter, or as a GGUF file for llama.cpp."""

from __future__ import annotations

import argparse
import sys
from contextlib import AbstractContextManager
from pathlib import Path

from eltkit.arguments import at_least
from eltkit.export import hub
from eltkit.export.looped import export
from eltkit.outputs import staged_file, staged_folder
from eltkit.runs import Run, add_run_script, open_run
from eltkit.runs.folder import is_adapter
from train_elt import require

FORMATS = {
    "looped": "a folder with the model's own code, for any model at any L",
    "qwen3": "a folder that stock Transformers loads, unrolled",
    "gguf": "one file for stock llama.cpp, unrolled",
    "merged": "a fine-tuned Llama or Qwen as a stock one, unrolled",
    "peft": "its adapters, for stock peft",
}
OF_ADAPTERS = "merged", "peft"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("run", metavar="RUN", help="the folder of a finished run or fine-tuning")
    add("out", metavar="OUT", type=Path, help="the GGUF file, or the folder, which must be absent or empty")
    formats = "; ".join(f"{name}: {text}" for name, text in FORMATS.items())
    usual = "gguf if OUT ends in .gguf, else looped for a run and merged for adapters"
    add("--format", choices=list(FORMATS), help=f"{formats} (default: {usual})")
    add("--loops", type=at_least(1), metavar="L", help="the passes to unroll (default: L_MAX)")
    add("--force", action="store_true", help="replace a GGUF file that exists")
    add("--push", metavar="OWNER/NAME", help="then upload OUT to this repository of the Hugging Face Hub")
    add("--public", action="store_true", help="let that repository be public")
    add_run_script(parser)


def format_of(args: argparse.Namespace) -> str:
    usual = "merged" if is_adapter(args.run) else "looped"
    return args.format or ("gguf" if args.out.suffix == ".gguf" else usual)


def check_arguments(args: argparse.Namespace) -> None:
    """All that can be refused without the run."""
    unrolls = format_of(args) != "looped"
    problem = "--loops needs --format qwen3 or gguf, or for adapters merged or peft"
    require(unrolls or not args.loops, f"{problem}; a looped folder takes L as it loads")
    require(format_of(args) == "gguf" or not args.force, "--force replaces only a GGUF file, and never a folder")
    if args.push is None:
        require(not args.public, "--public needs --push OWNER/NAME")
    else:
        hub.check_repository(args.push, args.public)


def staged_gguf(args: argparse.Namespace) -> AbstractContextManager[Path]:
    args.out.parent.mkdir(parents=True, exist_ok=True)
    return staged_file(args.out, args.force)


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

    with staged_gguf(args) as path:
        write_gguf(path, unroll(run, args.loops), run)
    if caveat := llama_cpp_caveat(run.tokenizer):
        print(f"warning: {caveat}", file=sys.stderr)


def export_run(args: argparse.Namespace) -> None:
    opened = open_run(args.run, args.run_script)
    problem = f"--format {args.format} is for a fine-tuned Llama or Qwen, and {args.run} is a run"
    require(args.format not in OF_ADAPTERS, f"{problem}: choose looped, qwen3 or gguf")
    if format_of(args) == "looped":
        export(opened, args.out)
    else:
        export_unrolled(opened, args)


def export_adapters(args: argparse.Namespace) -> None:
    from eltkit.export.merged import write_merged
    from eltkit.export.merged_gguf import write_merged_gguf
    from eltkit.pretrained import open_adapted

    kind = format_of(args)
    problem = f"--format {kind} is for a run, and {args.run} holds adapters"
    require(kind in (*OF_ADAPTERS, "gguf"), f"{problem}: choose merged, peft or gguf")
    adapted = open_adapted(args.run)
    write = write_merged_gguf if kind == "gguf" else write_merged
    loops = args.loops or adapted.design.loops
    if kind == "peft":
        from eltkit.export.peft_adapter import usual_loops, write_adapter

        write = write_adapter
        loops = args.loops or usual_loops(adapted.model)
    with staged_gguf(args) if kind == "gguf" else staged_folder(args.out) as path:
        write(path, adapted, loops)
    print(f"the export gives L = {loops}, and training went up to {adapted.design.loops}")


def run(args: argparse.Namespace) -> None:
    check_arguments(args)
    if is_adapter(args.run):
        export_adapters(args)
    else:
        export_run(args)
    print(f"wrote {args.out}; its README.md shows how to load it" if args.out.is_dir() else f"wrote {args.out}")
    if args.push is not None:
        print(hub.push(args.out, args.push, args.public))
