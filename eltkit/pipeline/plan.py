"""Reading a pipeline's file, in which each table is a stage."""

from __future__ import annotations

import codecs
import re
import shlex
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from eltkit.errors import require, user_error, user_error_class
from eltkit.pipeline.stages import NAME, EltStage, PythonStage, Stage, TrainStage

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

KINDS: dict[str, type[Stage]] = {"elt": EltStage, "train": TrainStage, "python": PythonStage}
MOST_RANKS = 1024
QUOTED = re.compile(r"""\\.|'[^']*'|"(\\.|[^"\\])*\"""", re.DOTALL)
SHELL_SYNTAX = re.compile(r"#.*|[<|&;]+|[12&]?>.*")


def read_tables(source: bytes, file: Path) -> dict[str, Any]:
    is_utf16 = source.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))  # as Windows may save it
    try:
        tables = tomllib.loads(source.decode("utf-16" if is_utf16 else "utf-8-sig"))
    except UnicodeDecodeError as error:
        raise user_error(f"{file} is not UTF-8, at byte {error.start}: save it as that") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise user_error(f"{file} is no TOML: {error}") from None
    require(tables, f"{file} has no stages")
    return tables


def words_of(line: Any, key: str) -> list[str]:
    """As a shell would split them, with nothing expanded."""
    require(isinstance(line, str) and line.strip("\\ \t\n"), f"{key} must be a command line, in quotes")
    require("\0" not in line, f"{key} holds a NUL character")
    line = line.replace("\\\n", "")
    for word in QUOTED.sub("_", line).split():
        problem = f"{key} holds {word}, and cannot have comments, pipes or redirection"
        require(not SHELL_SYNTAX.fullmatch(word), f"{problem}. To mean it as text, quote it")
    try:
        return shlex.split(line)
    except ValueError as error:
        raise user_error(f"{key} cannot be split into words: {error}") from None


def read_stage(name: str, table: Any, out: Path, earlier: Mapping[str, Stage]) -> Stage:
    require(isinstance(table, dict), "a stage is a table: open it with its name in single brackets")
    require(re.fullmatch(NAME, name), "a name opens with a letter, and has only letters, digits, - and _")
    require(name.lower() not in map(str.lower, earlier), "two names that differ only in case may share a folder")
    kinds = [key for key in table if key in KINDS]
    require(len(kinds) == 1, f"a stage has exactly one of the keys {', '.join(KINDS)}")
    [kind] = kinds
    known = [kind, "inputs", "ranks"] if kind == "train" else [kind, "inputs"]
    for key in table:
        require(key in known, f"{key} is none of its keys, {', '.join(known)}: options go in its command line")
    inputs = table.get("inputs", [])
    require(isinstance(inputs, list) and all(isinstance(path, str) for path in inputs), "inputs is a list of paths")
    ranks = table.get("ranks", 1)
    require(type(ranks) is int and 1 <= ranks <= MOST_RANKS, f"ranks is a whole number from 1 to {MOST_RANKS:,}")
    return KINDS[kind](name, words_of(table[kind], kind), inputs, ranks, out, earlier)


def read_stages(source: bytes, file: Path, out: Path) -> list[Stage]:
    stages: dict[str, Stage] = {}
    for name, table in read_tables(source, file).items():
        try:
            stages[name] = read_stage(name, table, out, stages)
        except user_error_class() as error:
            raise user_error(f"{file}, [{name}]: {error}") from None
    return list(stages.values())
