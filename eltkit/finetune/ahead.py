"""All that an action would refuse and that can be known before earlier stages of a pipeline have made its inputs."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from pathlib import Path

from eltkit.finetune.lora import NOT_SETTABLE
from eltkit.finetune.options import CodeLimits, options_of
from eltkit.finetune.records import Problem
from eltkit.finetune.reward import open_verifier
from eltkit.finetune.settings import SETTABLE, require_settable
from eltkit.finetune.sft import SFT_SETTABLE
from eltkit.finetune.starts import check_model, names_a_base, names_a_run
from eltkit.runs import parse_settings
from eltkit.runs.folder import is_adapter
from eltkit.score.hub import check_architecture, read_config
from train_elt import given_knobs

IsAwaited = Callable[[Path | str], bool]


def check_knobs(args: argparse.Namespace) -> None:
    knobs = parse_settings(args.set)
    settable = SFT_SETTABLE if args.action == "sft" else SETTABLE
    is_adapted = names_a_base(args.model) or is_adapter(args.model)
    require_settable(knobs, settable - NOT_SETTABLE if is_adapted else settable)
    given_knobs(knobs)


def check_models(args: argparse.Namespace, is_awaited: IsAwaited) -> None:
    names = args.models if "models" in args else [args.model if "model" in args else args.teacher]
    for name in names:
        if is_awaited(name):
            continue
        if "teacher" in args and not names_a_run(name):
            check_architecture(name, read_config(name))
        else:
            check_model(name, args)


def check_ahead(args: argparse.Namespace, problems: list[Problem], is_awaited: IsAwaited) -> None:
    if "set" in args:
        check_knobs(args)
    if "verifier" in args and not is_awaited(args.verifier or ""):
        with open_verifier(args.verifier, problems, options_of(CodeLimits, args)):
            pass
    check_models(args, is_awaited)
