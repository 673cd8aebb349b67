"""What a command's MODEL names: a run, a Hugging Face model, or adapters that were trained on one."""

from __future__ import annotations

import argparse
import re
from pathlib import Path

from eltkit.finetune.options import USUAL_RANK
from eltkit.pretrained import Adapted, check_base, open_adapted, open_base
from eltkit.pretrained.folder import read_result, span_of
from eltkit.runs import Run, open_run
from eltkit.runs.folder import CONFIG, folder_of, is_adapter, read_figures
from train_elt import require

HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+")


def names_a_base(name: str) -> bool:
    if Path(name).is_dir():
        return "model_type" in (read_figures(Path(name, CONFIG)) or {})
    return not Path(name).exists() and bool(HUB_NAME.fullmatch(name))


def names_adapters(name: str) -> bool:
    return is_adapter(folder_of(Path(name)))


def require_no_design(name: str, args: argparse.Namespace) -> None:
    """Only a base gets new adapters. For `grpo`, --loops also picks among the passes that a model has."""
    for option in ["span", "rank", "loops"] if args.action == "sft" else ["span", "rank"]:
        problem = f"--{option} is for a Hugging Face model, and {name} keeps the layers and passes that it has"
        require(not getattr(args, option, None), problem)


def check_model(name: str, args: argparse.Namespace) -> None:
    """Without loading a base's weights."""
    if names_a_base(name):
        layers = check_base(name).get("num_hidden_layers")
        if layers:
            span_of(name, layers, getattr(args, "span", None))
        return
    require_no_design(name, args)
    if names_adapters(name):
        design, _ = read_result(folder_of(Path(name)))
        check_base(design.base, design.revision)
    else:
        open_run(name, args.run_script)


def open_start(args: argparse.Namespace) -> Run:
    """The model that `sft` or `grpo` trains."""
    name = args.model
    if names_a_base(name):
        check_model(name, args)
        loops = args.loops or args.usual_loops
        return open_base(name, args.span, loops, args.rank or USUAL_RANK, args.chat_template, args.seed)
    require_no_design(name, args)
    return open_adapted(name, args.chat_template) if names_adapters(name) else open_run(name, args.run_script)


def open_to_answer(name: str, chat_template: bool, run_script: bool) -> Run | Adapted:
    if names_a_base(name):
        return open_base(name, chat_template=chat_template).for_inference()
    return open_adapted(name, chat_template).for_inference() if names_adapters(name) else open_run(name, run_script)
