"""A teacher's responses to some prompts, of which those that pass become fine-tuning data."""

from __future__ import annotations

import dataclasses
import json
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from eltkit.finetune.journal import Journal, journal_path, open_journal
from eltkit.finetune.options import Lesson
from eltkit.finetune.records import MOST_EXAMPLE_CHARS, Problem
from eltkit.finetune.reward import Reward
from eltkit.finetune.teachers import Reply, Teacher, Tick
from eltkit.finetune.tuner import json_sha256
from eltkit.outputs import staged_file
from eltkit.prompts import ChatPrompt, messages_of
from eltkit.runs.folder import json_object
from train_elt import require

DIGITS = 16  # of a hash, as a row shows it

# What becomes of a response.
KEPT = "kept"
REPEATED = "repeated"
CUT_OFF = "cut off by --max-tokens or the teacher's window, with no end and no --stop"
EMPTY = "empty"
TOO_LONG = f"over {MOST_EXAMPLE_CHARS:,} characters with its prompt"
MISFORMATTED = "not in the --format"
WRONG = "wrong"


def unverified(response: str, record: dict[str, Any]) -> bool:
    return True


def counts_text(outcomes: Counter[str]) -> str:
    return "; ".join(f"{count:,} {outcome}" for outcome, count in outcomes.most_common())


class Progress(tqdm):
    """It also counts tokens, as a batch may take a large teacher minutes."""

    def __init__(self, total: int, done: int, journal: Journal) -> None:
        interval = 0.2 if sys.stderr.isatty() else 5
        super().__init__(
            desc="responses", total=total, initial=done, unit="", mininterval=interval, miniters=0, smoothing=0
        )
        self.journal = journal
        self.tokens = 0

    def show(self, tokens: int = 0, responses: int = 0) -> None:
        self.tokens += tokens
        self.set_postfix_str(f"{len(self.journal.kept):,} kept, {self.tokens:,} tokens", refresh=False)
        self.update(responses)


@dataclasses.dataclass
class Distillation:
    name: str  # the teacher's
    teacher: Teacher
    problems: Sequence[Problem]
    reward: Reward
    lesson: Lesson

    def __post_init__(self) -> None:
        """The settings are all that decides which data is wanted. The size of a batch is free to change."""
        self.settings = {
            "teacher": self.teacher.weights[:DIGITS],
            "data": json_sha256([problem[1:] for problem in self.problems])[:DIGITS],
            "format": self.reward.format,
            "verifier": self.reward.settings()["verifier"] or "answer",
            **dataclasses.asdict(self.lesson),
        }
        self.settings_hash = json_sha256(self.settings)[:DIGITS]

    def outcome(self, problem: Problem, reply: Reply) -> str:
        if not reply.ended:
            return CUT_OFF
        if not reply.text.strip():
            return EMPTY
        if len(problem.prompt) + len(reply.text) >= MOST_EXAMPLE_CHARS:
            return TOO_LONG
        correct = self.reward.correctness(problem, reply.text, self.teacher.spaced(problem.answer))
        if correct is None:
            return MISFORMATTED
        return KEPT if correct == 1 else WRONG

    def answer_batch(self, numbers: Sequence[int], journal: Journal, seen: set[tuple[int, str]], tick: Tick) -> None:
        """The draws depend only on the seed and on how many came before, so a resumed run repeats an unbroken one."""
        seed = np.random.default_rng([self.lesson.seed, journal.outcomes.total()]).integers(2**63)
        problems = [self.problems[number] for number in numbers]
        replies = self.teacher.answer(problems, torch.Generator().manual_seed(int(seed)), tick)
        outcomes = self.reward.map(self.outcome, problems, replies)
        kept = []
        for row, (number, reply) in enumerate(zip(numbers, replies, strict=True)):
            if outcomes[row] == KEPT and (number, reply.text) in seen:
                outcomes[row] = REPEATED
            elif outcomes[row] == KEPT:
                seen.add((number, reply.text))
                kept.append((number, reply.text))
        journal.add(Counter(outcomes), kept)

    def answer_all(self, journal: Journal, batch: int) -> None:
        """The longest prompts come first, so a batch needs little padding, and a lack of memory shows at once."""
        order = sorted(range(len(self.problems)), key=lambda number: -len(self.problems[number].prompt))
        samples = self.lesson.samples
        total = len(order) * samples
        done = journal.outcomes.total()
        seen = set(journal.kept)
        with Progress(total, done, journal) as bar:
            for start in range(done, total, batch):
                numbers = [order[at // samples] for at in range(start, min(start + batch, total))]
                self.answer_batch(numbers, journal, seen, bar.show)
                bar.show(responses=len(numbers))

    def lines(self, kept: list[tuple[int, str]]) -> Iterator[str]:
        """In the order of the prompts. A conversation stays a list of messages."""
        for number, response in sorted(kept, key=lambda pair: pair[0]):
            problem = self.problems[number]
            prompt = messages_of(problem.prompt) if isinstance(problem.prompt, ChatPrompt) else problem.prompt
            source = {
                "teacher": self.name,
                "weights": self.settings["teacher"],
                "problem": problem.place,
                "verifier": self.settings["verifier"],
                "settings": self.settings_hash,
            }
            yield json.dumps({"prompt": prompt, "response": response, "source": source}) + "\n"

    def require_finished(self, out: Path) -> None:
        with out.open("rb") as file:
            source = (json_object(file.readline()) or {}).get("source")
        is_ours = isinstance(source, dict) and source.get("settings") == self.settings_hash
        require(is_ours, f"--out {out} exists, and was not made from this teacher, data and settings: name a new file")
        print(f"{out} is already finished")

    def write(self, out: Path, batch: int) -> None:
        """`out` appears only when it is whole."""
        if out.exists():
            return self.require_finished(out)
        with open_journal(out, self.settings) as journal:
            self.answer_all(journal, batch)
            if journal.kept:
                with staged_file(out, force=False) as path, path.open("w", encoding="utf-8") as file:
                    file.writelines(self.lines(journal.kept))
            journal_path(out).unlink()
        require(journal.kept, f"no response was kept, so {out} is not written: {counts_text(journal.outcomes)}")
        answered = len({number for number, _ in journal.kept})
        print(f"responses: {counts_text(journal.outcomes)}")
        print(f"{out}: {len(journal.kept):,} examples, for {answered:,} of {len(self.problems):,} prompts")
