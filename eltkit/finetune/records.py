"""A user's JSON Lines: pairs of prompt and response, or problems to be solved."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from eltkit.finetune.reward import Problem
from eltkit.textfiles import field_text, read_records
from train_elt import require

Pair = tuple[str, str]


def records(path: Path) -> list[tuple[str, dict[str, Any]]]:
    found = list(read_records(path))
    require(found, f"{path} holds no examples")
    return found


def filled(place: str, record: dict[str, Any], field: str, role: str) -> str:
    """A field's text. A number counts as its digits, as that is how most files hold a numeric answer."""
    is_number = type(record.get(field)) in (int, float)
    text = str(record[field]) if is_number else field_text(place, record, field, f"--{role}-field")
    require(text.strip(), f"{place}: field {field!r} is empty")
    return text


def read_pairs(path: Path, prompt_field: str, response_field: str) -> list[Pair]:
    return [
        (filled(*found, prompt_field, "prompt"), filled(*found, response_field, "response")) for found in records(path)
    ]


def read_problems(path: Path, prompt_field: str, answer_field: str | None) -> Iterator[Problem]:
    """With no `answer_field`, a verifier judges, and a record needs only its prompt."""
    for place, record in records(path):
        prompt = filled(place, record, prompt_field, "prompt")
        yield Problem(place, prompt, filled(place, record, answer_field, "answer") if answer_field else "", record)
