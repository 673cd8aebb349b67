"""The reward of a response: correct times format, less penalties for excess length and for repetition."""

from __future__ import annotations

import contextlib
import copy
import functools
import importlib
import math
import re
import runpy
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal, InvalidOperation
from pathlib import Path
from typing import Any, NamedTuple

from eltkit.finetune.batches import response_text
from eltkit.finetune.options import ANY_FORMAT, PENALTY, PYTHON_VERIFIER, ROLLOUT_TOKENS, CodeLimits
from eltkit.finetune.programs import PythonVerifier, python_verifier
from eltkit.finetune.records import Problem
from eltkit.sample import ends_of
from train_elt import Tokenizer, UserError, require

Verifier = Callable[[str, dict[str, Any]], Any]  # (response, record) -> a bool, or a number from 0 to 1
REPEATED_GRAM = 5
FREE_SHARE = 0.75  # of the token limit, which a response may use without penalty
THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?")  # such as 1,000, and not a list such as 45,50
FINAL_MARK = "####"


class Mark(NamedTuple):
    reward: float
    correct: float  # 0 unless it is also well formatted
    formatted: bool


def as_number(text: str) -> Decimal | None:
    text = text.strip()
    try:
        number = Decimal(text.replace(",", "") if THOUSANDS.fullmatch(text) else text)
    except InvalidOperation:
        return None
    return number if number.is_finite() else None


def final_value(text: str) -> Decimal | str:
    """What an answer is compared by: its number, alone or after GSM8K's mark, and else its text."""
    number = as_number(text.rpartition(FINAL_MARK)[2])
    return text.strip() if number is None else number


def spaced_as_coded(tokenizer: Tokenizer, text: str) -> str:
    """A model cannot learn the spacing that its tokenizer drops, such as FineWeb's newlines. Other losses do count."""
    coded = tokenizer.decode(tokenizer.encode([text])[0]).decode(errors="replace")
    return coded if coded.split() == text.split() else text


def repetition(tokens: Sequence[int]) -> float:
    """The share of 5-grams that repeat an earlier one."""
    grams = [tuple(tokens[at : at + REPEATED_GRAM]) for at in range(len(tokens) - REPEATED_GRAM + 1)]
    return 1 - len(set(grams)) / len(grams) if grams else 0.0


def excess_length(tokens: int, max_tokens: int) -> float:
    """0 up to the free share of the limit, and rising to 1 at the limit."""
    return max(tokens / max_tokens - FREE_SHARE, 0) / (1 - FREE_SHARE)


@dataclass(frozen=True)
class Reward:
    max_tokens: int = ROLLOUT_TOKENS  # of a response, with the token that ends it
    format: str = ANY_FORMAT  # a regular expression for the whole response; its first group, if any, is the answer
    verifier: Verifier | PythonVerifier | None = None
    length_penalty: float = PENALTY
    repetition_penalty: float = PENALTY

    def answer_in(self, text: str) -> str | None:
        """None if the text does not have the format."""
        match = re.fullmatch(self.format, text.strip(), re.DOTALL)
        return (match[min(match.re.groups, 1)] or "") if match else None

    def right_values(self, *answers: str) -> set[Decimal | str]:
        """A worked answer is cut by the format, as a response is. A bare number never is: it could lose digits."""
        worked = [self.answer_in(answer) for answer in answers if as_number(answer) is None]
        return {final_value(text) for text in (*answers, *worked) if text}

    def correctness(self, problem: Problem, text: str, *other_answers: str) -> float | None:
        """Of a whole response. None if it does not have the format."""
        given = self.answer_in(text)
        if given is None:
            return None
        if isinstance(self.verifier, PythonVerifier):
            indent = text.removesuffix(text.lstrip()) if text.lstrip().startswith(given) else ""
            return float(self.verifier.passes(indent + given, problem))
        if self.verifier:
            return verdict(self.verifier, text.strip(), problem)
        return float(final_value(given) in self.right_values(problem.answer, *other_answers))

    def map(self, judge: Callable[..., Any], *columns: Iterable[Any]) -> list[Any]:
        """Programs are judged several at once. A user's function may not be ready for threads."""
        each = self.verifier.threads.map if isinstance(self.verifier, PythonVerifier) else map
        return list(each(judge, *columns))

    def marks(self, tokenizer: Tokenizer, problems: Iterable[Problem], responses: Iterable[list[int]]) -> list[Mark]:
        return self.map(functools.partial(self.mark, tokenizer), problems, responses)

    def mark(self, tokenizer: Tokenizer, problem: Problem, response: Sequence[int]) -> Mark:
        """A response that was cut off at the limit is never well formatted."""
        judged = None
        if response[-1] in ends_of(tokenizer):
            text = response_text(tokenizer, problem.prompt, response)
            judged = self.correctness(problem, text, spaced_as_coded(tokenizer, problem.answer))
        correct = judged or 0.0
        too_long = self.length_penalty * excess_length(len(response), self.max_tokens)
        return Mark(correct - too_long - self.repetition_penalty * repetition(response), correct, judged is not None)

    def settings(self) -> dict[str, Any]:
        """As JSON. A verifier is known by its name alone, so that one that failed can be mended and the run resumed."""
        return vars(self) | {"verifier": getattr(self.verifier, "__name__", "unnamed") if self.verifier else None}


def failure(error: Exception) -> str:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__}: {error} ({frame.filename}, line {frame.lineno})"


def verdict(verifier: Verifier, response: str, problem: Problem) -> float:
    """The user's function on one response. A failure ends the run, since scoring it 0 would train on a bug."""
    where = f"the response {response!r} to {problem.place}"
    try:
        value = verifier(response, copy.deepcopy(problem.record))
    except Exception as error:
        raise UserError(f"the verifier failed on {where}: {failure(error)}") from None
    is_number = hasattr(value, "__float__") and not getattr(value, "ndim", 0)
    require(is_number and 0 <= value <= 1, f"the verifier gave {value!r} for {where}: return a bool, or 0 to 1")
    return float(value)


def room_for_answers(tokenizer: Tokenizer, problems: Iterable[Problem]) -> int:
    """The token limit under which each answer, with the token that ends it, could be given without penalty."""
    longest = max(len(tokenizer.encode([problem.answer])[0]) for problem in problems)
    return math.ceil((longest + 1) / FREE_SHARE)


def load_verifier(spec: str) -> Verifier:
    """The function that FILE.py:NAME or MODULE:NAME names."""
    source, _, name = spec.rpartition(":")
    require(source and name, f"--verifier {spec}: give FILE.py:FUNCTION, MODULE:FUNCTION or {PYTHON_VERIFIER}")
    is_file = source.endswith(".py")
    require(not is_file or Path(source).is_file(), f"--verifier {spec}: {source} does not exist")
    sys.path.append(str((Path(source).parent if is_file else Path()).resolve()))  # for the modules beside it
    try:
        names = runpy.run_path(source) if is_file else vars(importlib.import_module(source))
    except Exception as error:
        raise UserError(f"--verifier {spec} cannot be loaded: {failure(error)}") from None
    require(callable(names.get(name)), f"--verifier {spec}: {source} defines no function {name}")
    return names[name]


@contextlib.contextmanager
def open_verifier(
    spec: str | None, problems: Iterable[Problem], limits: CodeLimits
) -> Iterator[Verifier | PythonVerifier | None]:
    if spec == PYTHON_VERIFIER:
        with python_verifier(problems, limits) as verifier:
            yield verifier
    else:
        yield load_verifier(spec) if spec else None
