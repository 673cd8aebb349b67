"""What each action does, once their options are checked and their data is read."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import json
import os
from collections.abc import Iterator, Sequence

from eltkit.finetune.grpo import Reinforced
from eltkit.finetune.lora import NOT_SETTABLE, LoraReinforced, LoraSupervised
from eltkit.finetune.options import EVAL_TOKENS, PYTHON_VERIFIER, CodeLimits, Lesson, Rollouts, options_of
from eltkit.finetune.records import Pair, Problem
from eltkit.finetune.reward import Reward, open_verifier, room_for_answers
from eltkit.finetune.settings import SETTABLE, tuning_config
from eltkit.finetune.sft import SFT_SETTABLE, Supervised
from eltkit.finetune.starts import open_start, open_to_answer
from eltkit.pretrained import Adapted
from eltkit.runs import Run, parse_settings
from eltkit.scripts import with_own_base
from train_elt import Config, Trainer, keep_freed_memory, require


def config_of(args: argparse.Namespace, base: Run, settable: set[str], steps: int) -> Config:
    require(int(os.environ.get("WORLD_SIZE", 1)) == 1, "fine-tuning uses one process: start it without torchrun")
    return tuning_config(
        base,
        args.lr_scale,
        parse_settings(args.set),
        settable - NOT_SETTABLE if isinstance(base, Adapted) else settable,
        out_dir=str(args.out),
        run_id=args.out.resolve().name,
        resume=args.resume,
        seed=args.seed,
        iterations=steps,
        train_batch_tokens=args.batch * base.cfg.train_seq_len,
    )


@contextlib.contextmanager
def open_reward(args: argparse.Namespace, problems: Sequence[Problem], runs: Sequence[Run] = ()) -> Iterator[Reward]:
    usual = EVAL_TOKENS if args.verifier == PYTHON_VERIFIER else args.usual_max_tokens
    needed = [room_for_answers(run.tokenizer, problems) for run in runs]
    with open_verifier(args.verifier, problems, options_of(CodeLimits, args)) as verifier:
        yield Reward(args.max_tokens or max([usual, *needed]), args.format, verifier)


def sft(args: argparse.Namespace, pairs: Sequence[Pair], held_out: Sequence[Pair], steps: int) -> None:
    base = open_start(args)
    cfg = config_of(args, base, SFT_SETTABLE, steps)
    require(held_out or not cfg.val_loss_every, "VAL_LOSS_EVERY needs held-out pairs: give --val")
    tuner = LoraSupervised if isinstance(base, Adapted) else with_own_base(Supervised, Trainer, base.script.Trainer)
    tuner(base, cfg, pairs, args.batch, held_out).tune()


def grpo(args: argparse.Namespace, problems: Sequence[Problem]) -> None:
    base = open_start(args)
    require(args.loops <= 1 or base.cfg.l_max > 1, f"--loops {args.loops}: this model is flat, so it has one pass")
    cfg = config_of(args, base, SETTABLE, args.steps)
    penalties = dict(length_penalty=args.length_penalty, repetition_penalty=args.repetition_penalty)
    tuner = LoraReinforced if isinstance(base, Adapted) else with_own_base(Reinforced, Trainer, base.script.Trainer)
    with open_reward(args, problems, [base]) as reward:
        tuner(base, cfg, problems, dataclasses.replace(reward, **penalties), options_of(Rollouts, args)).tune()


def distill(args: argparse.Namespace, problems: Sequence[Problem]) -> None:
    from eltkit.finetune.distill import Distillation, unverified  # training needs none of its packages
    from eltkit.finetune.teachers import open_teacher

    keep_freed_memory()
    with open_reward(args, problems) as reward:
        if args.unverified:
            reward = dataclasses.replace(reward, verifier=unverified)
        lesson = dataclasses.replace(options_of(Lesson, args), max_tokens=reward.max_tokens)
        teacher = open_teacher(args.teacher, lesson, args.run_script)
        Distillation(args.teacher, teacher, problems, reward, lesson).write(args.out, args.batch)


def evaluate(args: argparse.Namespace, problems: Sequence[Problem]) -> None:
    from eltkit.finetune.accuracy import accuracy_table, marks_by_loops, show_table  # training needs no SciPy

    runs = [open_to_answer(name, args.chat_template, args.run_script) for name in args.models]
    with open_reward(args, problems, runs) as reward:
        table = accuracy_table([(str(opened.folder), marks_by_loops(opened, problems, reward)) for opened in runs])
    print("\n".join(map(json.dumps, table)) if args.json else show_table(table))
