"""Fine-tune a run's model, or loop and adapt a Llama or Qwen, into a new folder, and measure its accuracy.

Its data may be written by a teacher.
"""

from __future__ import annotations

import argparse
import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from eltkit.arguments import add_number, at_least
from eltkit.errors import require
from eltkit.finetune.journal import journal_path
from eltkit.finetune.options import (
    ANY_FORMAT,
    EVAL_TOKENS,
    LIMITS,
    MOST_USUAL_JOBS,
    PENALTY,
    ROLLOUT_TOKENS,
    SFT_LOOPS,
    USUAL_LEVEL,
    USUAL_RANK,
    CodeLimits,
    Lesson,
    Rollouts,
    require_at_most,
    require_expression,
)
from eltkit.finetune.records import Problem, Reader
from eltkit.recordfiles import RECORD_FORMATS
from eltkit.runs import add_run_script
from eltkit.textfiles import DECOMPRESSORS, add_encoding

MODELS = "a run, a fine-tuning, or a Llama or Qwen: its folder, or its name on the Hugging Face Hub"


def add_tuning(parser: argparse.ArgumentParser, data: str, lr_scale: float) -> Any:
    """Returns the group of the options for new adapters."""
    add = parser.add_argument
    add("model", metavar="MODEL", help=MODELS)
    add("data", type=Path, metavar="FILE", help=f"{data}, in JSON, CSV, Parquet or Arrow")
    add("--out", type=Path, required=True, metavar="DIR", help="a new or empty folder")
    add("--resume", action="store_true", help="go on from the last checkpoint in DIR")
    add_number(parser, "--lr-scale", lr_scale, 0.0, "the learning rates over those of pretraining")
    add_number(parser, "--seed", 0, 0, "of the data's order, the student's depths and the rollouts")
    add("--set", action="append", default=[], metavar="KNOB=VALUE", help="a knob, such as MAX_MODEL_BYTES=500000")
    base = parser.add_argument_group("a Llama or Qwen")
    layers: dict[str, Any] = dict(type=at_least(0), nargs=2, metavar=("FIRST", "LAST"))
    base.add_argument("--span", **layers, help="the looped layers, from 0 (the middle third)")
    base.add_argument("--adapt", **layers, help="the layers with adapters (the looped ones and all above them)")
    base.add_argument("--rank", type=at_least(1), metavar="N", help=f"of the LoRA adapters ({USUAL_RANK})")
    return base


def add_judging(parser: argparse.ArgumentParser, max_tokens: int) -> Any:
    """Returns the group of the ways to judge."""
    judges = parser.add_mutually_exclusive_group()
    judge = judges.add_argument
    judge("--answer-field", metavar="NAME", help="the field with the right answer (answer, output, ...)")
    verifiers = "python runs the record's tests in a sandbox; function(response, record) gives a bool, or 0 to 1"
    judge("--verifier", metavar="python|FILE.py:FUNCTION", help=verifiers)
    whole = "what a whole response must match; its first group is the answer (anything)"
    parser.add_argument("--format", default=ANY_FORMAT, metavar="REGEX", help=whole)
    limit = f"in a response, with its end ({max_tokens}; grpo and eval allow more if an answer needs it)"
    parser.add_argument("--max-tokens", type=at_least(1), metavar="N", help=limit)
    parser.set_defaults(usual_max_tokens=max_tokens)
    code = parser.add_argument_group("--verifier python")
    add_number(code, "--time-limit", CodeLimits.time_limit, 1, "seconds of CPU time for a response")
    add_number(code, "--memory-limit", CodeLimits.memory_limit, 64, "MB for a response")
    add_number(code, "--jobs", CodeLimits.jobs, 0, f"responses at once; 0 is one on each core, up to {MOST_USUAL_JOBS}")
    return judges


def add_distilling(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("teacher", metavar="TEACHER", help="a Hugging Face model's name or folder, a run, or a fine-tuning")
    add("data", type=Path, metavar="FILE", help="prompts and answers, as for grpo")
    add("--out", type=Path, required=True, metavar="FILE", help="a new file of JSON Lines, which sft reads")
    add("--resume", action="store_true", help="go on where the same command stopped")
    judges = add_judging(parser, Lesson.max_tokens)
    judges.add_argument("--unverified", action="store_true", help="keep every response that ends and has the format")
    add_number(parser, "--samples", Lesson.samples, 1, "responses to each prompt; each new one that passes is kept")
    add("--temperature", type=at_least(0.0), metavar="X", help="0 is greedy (0 for one sample, and 1 for more)")
    add_number(parser, "--top-p", Lesson.top_p, 1e-9, "draw from the likeliest tokens that sum to this")
    add("--stop", default=Lesson.stop, metavar="REGEX", help="a response ends before this, such as '\\n\\n'")
    add_number(parser, "--loops", Lesson.loops, 0, "passes through a run's looped layers; 0 is L_MAX")
    add_number(parser, "--batch", 64, 1, "responses that are written at once")
    add_number(parser, "--seed", Lesson.seed, 0, "of the draws")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(required=True, dest="action", metavar="{sft,grpo,distill,eval}")

    def action(name: str, work: Callable[[argparse.Namespace], None], text: str) -> argparse.ArgumentParser:
        added = actions.add_parser(name, help=text, description=text)
        added.add_argument("--prompt-field", metavar="NAME", help="the field with the prompt (prompt, question, ...)")
        plain = "give a Hugging Face model its prompts as they are"
        added.add_argument("--no-chat-template", dest="chat_template", action="store_false", help=plain)
        add_encoding(added)
        add_run_script(added)
        added.set_defaults(work=work)
        return added

    sft = action("sft", run_sft, "learn responses to prompts, at every depth")
    base = add_tuning(sft, "prompts and responses, or conversations", 0.3)
    base.add_argument("--loops", type=at_least(1), metavar="N", help=f"the most passes; 1 is plain LoRA ({SFT_LOOPS})")
    level = f"the further passes' gains are raised to this, and learn around it ({USUAL_LEVEL})"
    base.add_argument("--level", type=at_least(0.0), metavar="X", help=level)
    sft.add_argument("--response-field", metavar="NAME", help="the field to learn (response, output, ...)")
    sft.add_argument("--val", type=Path, metavar="FILE", help="held-out pairs, whose loss is reported")
    add_number(sft, "--batch", 32, 1, "examples in a step")
    length = sft.add_mutually_exclusive_group()
    add_number(length, "--epochs", 3.0, 1e-9, "passes over the examples")
    length.add_argument("--steps", type=at_least(1), metavar="N", help="or this many steps")

    grpo = action("grpo", run_grpo, "learn from the rewards of the model's own responses")
    add_tuning(grpo, "prompts and answers", 0.03)
    add_judging(grpo, ROLLOUT_TOKENS)
    add_number(grpo, "--steps", 200, 1, "sets of rollouts")
    add_number(grpo, "--batch", Rollouts.batch, 1, "prompts in a step")
    add_number(grpo, "--group", Rollouts.group, 2, "responses to each prompt")
    add_number(grpo, "--loops", Rollouts.loops, 0, "passes through the looped layers; 0 is L_MAX, or 1 for a base")
    add_number(grpo, "--temperature", Rollouts.temperature, 0.01, "of the rollouts")
    add_number(grpo, "--updates", Rollouts.updates, 1, "on each set of rollouts")
    add_number(grpo, "--clip", Rollouts.clip, 0.0, "how far a probability ratio is rewarded for leaving 1")
    add_number(grpo, "--kl-weight", Rollouts.kl_weight, 0.0, "of the divergence from MODEL")
    add_number(grpo, "--length-penalty", PENALTY, 0.0, "for a response that reaches --max-tokens")
    add_number(grpo, "--repetition-penalty", PENALTY, 0.0, "times the share of repeated 5-grams")

    add_distilling(action("distill", run_distill, "have a teacher answer prompts, and keep the responses that pass"))

    evaluate = action("eval", run_eval, "greedy accuracy at each depth; later models are tested against the first")
    evaluate.add_argument("models", nargs="+", metavar="MODEL", help=MODELS)
    evaluate.add_argument("data", type=Path, metavar="FILE", help="held-out problems, as for grpo")
    add_judging(evaluate, EVAL_TOKENS)
    evaluate.add_argument("--json", action="store_true", help="print the table as JSON Lines")


def problems_of(args: argparse.Namespace) -> list[Problem]:
    reader = Reader(args.prompt_field, args.answer_field, args.encoding)
    if "unverified" in args:
        answered = not (args.verifier or args.unverified)
        return reader.problems(args.data, answered, "--answer-field, or give --verifier or --unverified")
    return reader.problems(args.data, not args.verifier)


# Each action imports torch only once its data is read, so that a bad file is refused at once.


def run_sft(args: argparse.Namespace) -> None:
    reader = Reader(args.prompt_field, args.response_field, args.encoding)
    pairs = reader.pairs(args.data)
    held_out = reader.pairs(args.val) if args.val else []
    steps = args.steps or math.ceil(args.epochs * len(pairs) / args.batch)
    require_at_most("--steps", steps)
    from eltkit.finetune.actions import sft

    sft(args, pairs, held_out, steps)


def run_grpo(args: argparse.Namespace) -> None:
    problems = problems_of(args)
    from eltkit.finetune.actions import grpo

    grpo(args, problems)


def run_distill(args: argparse.Namespace) -> None:
    out = args.out
    require(not os.path.lexists(out) or args.resume and out.is_file(), f"--out {out} exists already: name a new file")
    is_begun = os.path.lexists(journal_path(out))
    require(args.resume or not is_begun, f"{journal_path(out)} holds work on {out}: add --resume, or name a new file")
    if args.temperature is None:
        args.temperature = 1.0 if args.samples > 1 else 0.0
    problems = problems_of(args)
    from eltkit.finetune.actions import distill

    distill(args, problems)


def run_eval(args: argparse.Namespace) -> None:
    problems = problems_of(args)
    from eltkit.finetune.actions import evaluate

    evaluate(args, problems)


def check_arguments(args: argparse.Namespace) -> None:
    for name, size in vars(args).items():
        flag = "--" + name.replace("_", "-")
        if flag in LIMITS and size is not None:
            require_at_most(flag, size)
    if args.action != "sft":
        require_expression("--format", args.format)
    if args.action == "grpo":
        require_at_most("--batch times --group", args.batch * args.group)
    if args.action == "distill":
        require_expression("--stop", args.stop)
        require(args.top_p <= 1, f"--top-p {args.top_p}: give at most 1")
        require(args.samples == 1 or args.temperature != 0, "at --temperature 0, all --samples would be the same")
        suffix = args.out.suffix.lower()
        is_json = RECORD_FORMATS.get(suffix, "json") == "json" and suffix not in DECOMPRESSORS
        require(is_json, f"--out {args.out} would hold JSON Lines: end its name with .jsonl")


def check_inputs(args: argparse.Namespace, is_awaited: Callable[[Path | str], bool]) -> None:
    """For `elt pipeline`. A path `is_awaited` if an earlier stage is to make it."""
    problems = []
    if args.action == "sft":
        for path in args.data, args.val:
            if path and not is_awaited(path):
                Reader(args.prompt_field, args.response_field, args.encoding).pairs(path)
    elif not is_awaited(args.data):
        problems = problems_of(args)
    from eltkit.finetune.ahead import check_ahead

    check_ahead(args, problems, is_awaited)


def run(args: argparse.Namespace) -> None:
    check_arguments(args)
    args.work(args)
