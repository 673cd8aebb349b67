"""A user's records, in the forms in which they are published, as pairs of prompt and response or as problems."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from eltkit.errors import require
from eltkit.finetune.chats import ASSISTANT, chat_pairs, chat_prompt, read_turns
from eltkit.finetune.exams import with_first_test
from eltkit.prompts import Turn
from eltkit.recordfiles import Record, read_records

Pair = tuple[str, str]

# Where the user names no field, a record's is the first of these that it has, in any case.
PROMPT_FIELDS = "prompt", "instruction", "question", "problem"
MBPP_PROMPT_FIELDS = *PROMPT_FIELDS, "text"
RESPONSE_FIELDS = "response", "completion", "output", "solution", "answer", "canonical_solution", "code"
ANSWER_FIELDS = "answer", "response", "completion", "output", "solution"
CHAT_FIELDS = "messages", "conversations", "conversation"
# Alpaca and Dolly keep what an instruction is about in a field of its own.
SUBJECT_FIELDS = "input", "context"

MOST_EXAMPLE_CHARS = 250_000
MOST_EXAMPLES = 10_000_000
MOST_DATA_SIZE = 2_000_000_000  # in bytes of a file, and in characters of its examples, which are held in memory


class Problem(NamedTuple):
    place: str  # its file and line
    prompt: str
    answer: str  # empty where a verifier judges
    record: dict[str, Any]


def present(record: Record, names: Sequence[str]) -> list[str]:
    """Those of `names` that a record has, as it spells them. Spreadsheets give their headers capitals."""
    spelling = {field.lower(): field for field in record.fields}
    return [name if name in record.fields else spelling[name] for name in names if name in spelling]


def field_of(record: Record, named: str | None, usual: Sequence[str]) -> str:
    return named or next(iter(present(record, usual)), usual[0])


def filled(record: Record, field: str, option: str) -> str:
    text = record.text(field, option)
    require(text.strip(), f"{record.place}: field {field!r} is empty")
    return text


def turns_of(record: Record, field: str) -> list[Turn]:
    return read_turns(record.fields[field], f"{record.place}: field {field!r}")


def conversation(record: Record, prompt_field: str, is_whole: bool) -> list[Turn] | None:
    """A record's messages, if it has any. `is_whole` says that it has a plain prompt and all else that is needed."""
    names = [prompt_field] if is_whole else [prompt_field, *present(record, CHAT_FIELDS)]
    field = next((name for name in names if isinstance(record.fields.get(name), list)), None)
    if field is None:
        return None
    turns = turns_of(record, field)
    if record.fields.get("system"):
        turns.insert(0, Turn("system", filled(record, "system", "--prompt-field").strip(), is_learned=False))
    return turns


def plain_prompt(record: Record, field: str, answer_field: str | None) -> str:
    parts = [filled(record, field, "--prompt-field")]
    if field.lower() in ("instruction", "question"):
        names = [name for name in present(record, SUBJECT_FIELDS) if name != answer_field]
        parts += [record.text(name, "--prompt-field") for name in names]
    return with_first_test("\n\n".join(part for part in parts if part.strip()), record)


def pairs_of(record: Record, prompt_field: str, field: str, option: str) -> Iterator[Pair]:
    """A record's examples. `field` has the response, unless a conversation does, and `option` names that field."""
    has_response = field in record.fields
    turns = conversation(record, prompt_field, is_whole=has_response and prompt_field in record.fields)
    if turns is None:
        prompt = plain_prompt(record, prompt_field, field)
        is_gap = field.lower() == "output" and not record.text(field, option).strip()  # Alpaca is published with some
        if not is_gap:
            yield prompt, filled(record, field, option)
    elif not has_response:
        yield from chat_pairs(turns)
    elif isinstance(record.fields[field], list):
        yield from chat_pairs([turn._replace(is_learned=False) for turn in turns] + turns_of(record, field))
    else:
        yield chat_prompt(without_reply(turns)), " " + filled(record, field, option).strip()


def without_reply(turns: list[Turn]) -> list[Turn]:
    return turns[:-1] if turns and turns[-1].role == ASSISTANT else turns


@dataclass
class Tally:
    """What a file has given so far, held to the limits."""

    path: Path
    examples: int = 0
    characters: int = 0

    def add(self, place: str, pair: Pair) -> None:
        size = sum(map(len, pair))
        self.examples += 1
        self.characters += size
        require(
            size <= MOST_EXAMPLE_CHARS,
            f"{place}: an example of {size:,} characters, and the limit is {MOST_EXAMPLE_CHARS:,}: shorten it",
        )
        require(
            self.examples <= MOST_EXAMPLES and self.characters <= MOST_DATA_SIZE,
            f"{self.path} has over {MOST_EXAMPLES:,} examples or {MOST_DATA_SIZE:,} characters: take a part of it",
        )


@dataclass(frozen=True)
class Reader:
    """How the user's files are read. A field that is None is found by its name."""

    prompt_field: str | None = None
    response_field: str | None = None  # or that of a problem's answer
    encoding: str = "utf-8"

    def pairs(self, path: Path) -> list[Pair]:
        examples = self.examples(path, RESPONSE_FIELDS, "--response-field")
        return [pair for _, pair in examples]

    def problems(self, path: Path, answered: bool = True, option: str = "--answer-field") -> list[Problem]:
        """Unless they are `answered`, a verifier judges, and a record needs only its prompt."""
        examples = self.examples(path, ANSWER_FIELDS if answered else (), option)
        return [Problem(record.place, *pair, record.fields) for record, pair in examples]

    def examples(self, path: Path, usual: Sequence[str], option: str) -> Iterator[tuple[Record, Pair]]:
        size = path.stat().st_size
        require(size <= MOST_DATA_SIZE, f"{path} has {size:,} bytes, over {MOST_DATA_SIZE:,}: take a part of it")
        tally = Tally(path)
        barren = []
        for record in read_records(path, self.encoding):
            before = tally.examples
            for pair in self.pairs_in(record, usual, option):
                tally.add(record.place, pair)
                yield record, pair
            if tally.examples == before:
                barren.append(record.place)
        require(tally.examples, f"{path} holds no examples" + (": no record has a response" if barren else ""))
        if barren:
            print(f"passed over {len(barren):,} records with no response, the first at {barren[0]}", file=sys.stderr)

    def pairs_in(self, record: Record, usual: Sequence[str], option: str) -> Iterator[Pair]:
        """With no `usual` fields, a response is not wanted."""
        prompt_fields = MBPP_PROMPT_FIELDS if "test_list" in record.fields else PROMPT_FIELDS
        prompt_field = field_of(record, self.prompt_field, prompt_fields)
        for named, flag in (self.prompt_field, "--prompt-field"), (self.response_field, option):
            if named and named not in record.fields:
                record.text(named, flag)  # refuses it, where a conversation might have stood in for it
        if usual:
            yield from pairs_of(record, prompt_field, field_of(record, self.response_field, usual), option)
        elif turns := conversation(record, prompt_field, is_whole=prompt_field in record.fields):
            yield chat_prompt(without_reply(turns)), ""
        else:
            yield plain_prompt(record, prompt_field, None), ""
