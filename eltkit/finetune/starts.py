"""What a command's MODEL names: a run, a Hugging Face model, or adapters that were trained on one."""

from __future__ import annotations

import argparse
import re
from pathlib import Path

from eltkit.finetune.options import SFT_LOOPS, USUAL_LEVEL, USUAL_RANK
from eltkit.pretrained import Adapted, check_base, open_adapted, open_base
from eltkit.pretrained.folder import read_result, spans_of
from eltkit.runs import Run, open_run
from eltkit.runs.folder import CONFIG, MODEL, find_runs, folder_of, is_adapter, is_run
from train_elt import require

HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+")


def names_a_run(name: str) -> bool:
    """Or a fine-tuning."""
    folder = folder_of(Path(name))
    return is_run(folder) or (folder / MODEL).exists() or is_adapter(folder)


def names_a_base(name: str) -> bool:
    """A missing folder among runs is a slip, and is not looked for on the hub."""
    path = Path(name)
    if path.exists():
        return (path / CONFIG).is_file() and not names_a_run(name)
    return bool(HUB_NAME.fullmatch(name)) and not find_runs(path.parent, depth=1)


def require_folder(name: str) -> None:
    """For a name that is no base."""
    path = folder_of(Path(name))
    choices = "name a run, a fine-tuning, or a Llama or Qwen by its folder or by its OWNER/NAME on the hub"
    require(path.exists(), f"{name} does not exist: {choices}")
    require(names_a_run(name), f"{name} holds no {MODEL} and no {CONFIG}: {choices}")


def require_no_design(name: str, args: argparse.Namespace) -> None:
    """Only a base gets new adapters. For `grpo`, --loops also picks among the passes that a model has."""
    options = ["span", "adapt", "rank", "level"]
    for option in [*options, "loops"] if args.action == "sft" else options:
        problem = f"--{option} is for a Hugging Face model, and {name} keeps the layers and passes that it has"
        require(getattr(args, option, None) is None, problem)


def check_model(name: str, args: argparse.Namespace) -> None:
    """Without loading a base's weights."""
    if names_a_base(name):
        layers = check_base(name).get("num_hidden_layers")
        if layers:
            spans_of(name, layers, getattr(args, "span", None), getattr(args, "adapt", None))
        return
    require_folder(name)
    require_no_design(name, args)
    if is_adapter(name):
        design, _ = read_result(folder_of(Path(name)))
        check_base(design.base, design.revision)
    else:
        open_run(name, args.run_script)


def with_new_adapters(args: argparse.Namespace) -> Adapted:
    check_model(args.model, args)
    loops = 1
    level = 0.0
    if args.action == "sft":
        loops = SFT_LOOPS
        level = USUAL_LEVEL if args.level is None else args.level
    return open_base(
        args.model,
        span=args.span,
        adapt=args.adapt,
        loops=args.loops or loops,
        level=level,
        rank=args.rank or USUAL_RANK,
        chat_template=args.chat_template,
        seed=args.seed,
    )


def open_start(args: argparse.Namespace) -> Run:
    """The model that `sft` or `grpo` trains."""
    name = args.model
    if names_a_base(name):
        return with_new_adapters(args)
    require_folder(name)
    require_no_design(name, args)
    return open_adapted(name, args.chat_template) if is_adapter(name) else open_run(name, args.run_script)


def open_to_answer(name: str, chat_template: bool, run_script: bool) -> Run:
    if names_a_base(name):
        return open_base(name, chat_template=chat_template).for_inference()
    require_folder(name)
    return open_adapted(name, chat_template).for_inference() if is_adapter(name) else open_run(name, run_script)
