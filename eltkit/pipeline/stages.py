"""The kinds of stage: what each reads, how it is checked, and how it starts.

A stage writes only in its own folder. In its command, {NAME} stands for the folder of the stage of that name.
"""

from __future__ import annotations

import argparse
import importlib
import os
import re
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NoReturn

from eltkit.cli import COMMANDS
from eltkit.errors import require, user_error
from eltkit.pipeline.process import Launch
from eltkit.runs import clean_environment, knob_variables, launch_command
from eltkit.runs.script import chosen_script
from eltkit.scripts import load_script

NAME = r"[A-Za-z][A-Za-z0-9_-]*"
REFERENCE = re.compile(rf"\{{(\{{{NAME}\}})\}}|\{{({NAME})\}}")  # {{word}} is the text {word}


class Stage:
    goes_on = False  # from what a stopped start left in its folder

    def __init__(
        self, name: str, words: list[str], inputs: list[str], ranks: int, out: Path, earlier: Mapping[str, Stage]
    ) -> None:
        self.name = name
        self.ranks = ranks
        self.out = out
        self.folder = out / name
        self.output = self.folder  # or the one place in it that the stage writes, where that is known
        self.log = out / f"{name}.log"
        self.command = [type(self).__name__, *words]  # as it was typed, so that the folders may move
        self.words = [self.filled(word, earlier) for word in words]

        listed = [self.filled(path, earlier) for path in inputs]
        named = [*map(Path, listed), *self.read_command()]
        self.outside = [path for path in named if not self.is_made_here(path)]
        for path in self.outside:
            require(path.exists(), f"{path} does not exist. If the stage is to write it, put it in {{{name}}}")
        inside = [Path(word[word.index(str(out)) :]) for word in [*self.words, *listed] if str(out) in word]
        self.inside = [path for path in inside if self.owner(path) in earlier]
        self.sources = [self.owner(path) for path in self.inside]
        for path in self.inside:
            source = earlier[self.owner(path)]
            problem = f"it reads {self.label(path)}, and [{source.name}] writes {self.label(source.output)}"
            require(path.is_relative_to(source.output), problem)

    def filled(self, word: str, earlier: Mapping[str, Stage]) -> str:
        def folder(match: re.Match[str]) -> str:
            text, name = match.groups()
            problem = f"{match[0]} names no stage above this one. To mean it as text, double its braces"
            require(text or name in earlier or name == self.name, problem)
            return text or str(self.out / name)

        return REFERENCE.sub(folder, word)

    def is_made_here(self, path: Path | str) -> bool:
        return Path(path).is_relative_to(self.out)

    def owner(self, path: Path) -> str:
        """The name of the stage in whose folder a path lies, or ""."""
        return path.parts[len(self.out.parts)] if self.out in path.parents else ""

    def label(self, path: Path) -> str:
        """A path as the file spells it."""
        owner = self.owner(path)
        return str(Path(f"{{{owner}}}", path.relative_to(self.out / owner)) if owner else path)

    def inputs(self) -> dict[str, Path]:
        """By their labels. A word such as {code}/judge.py:check is no path, and stands for its whole folder."""
        inside = [path if path.exists() else self.out / self.owner(path) for path in self.inside]
        return {self.label(path): path for path in [*self.outside, *inside]}

    def read_command(self) -> list[Path]:
        """Refuse words that make no command, and return the files and folders that they name."""
        raise NotImplementedError

    def check(self) -> None:
        """Whatever else can be refused before any stage has run."""

    def needs_folder(self) -> bool:
        return True

    def launch(self) -> Launch:
        raise NotImplementedError


class PythonStage(Stage):
    """A script of the user's."""

    def read_command(self) -> list[Path]:
        script, *arguments = self.words
        values = (word.partition("=")[2] if word.startswith("-") else word for word in arguments)
        return [Path(script), *map(Path, filter(os.path.isfile, values))]

    def check(self) -> None:
        script = Path(self.words[0])
        if not self.is_made_here(script):
            try:
                compile(script.read_bytes(), script, "exec", dont_inherit=True)
            except (SyntaxError, ValueError, OSError) as error:
                raise user_error(f"{script} is no Python script: {error}") from None

    def launch(self) -> Launch:
        return Launch([sys.executable, *self.words])


class TrainStage(Stage):
    """A run of the training script, with exactly the knobs that are given."""

    goes_on = True
    PATH_KNOBS = "DATA_PATH", "TOKENIZER_PATH", "ARTIFACT", "REPLAY"

    def read_command(self) -> list[Path]:
        self.knobs = {}
        for word in self.words:
            name, equals, value = word.partition("=")
            require(equals, f"{word} is no KNOB=VALUE")
            require(name.upper() not in ("OUT_DIR", "RESUME"), f"the pipeline sets {name}: leave it out")
            self.knobs[name.upper()] = value
        named_script = self.knobs.pop("SCRIPT", "")
        require(not self.is_made_here(named_script), "SCRIPT must exist before the first stage, to be checked")
        self.script_path = chosen_script(named_script)
        paths = [self.script_path, *(Path(self.knobs[name]) for name in self.PATH_KNOBS if self.knobs.get(name))]
        datasets = Path(self.knobs.get("DATA_DIR", "data"), "datasets")  # where a run with no DATA_PATH looks
        return paths if self.knobs.get("DATA_PATH") or not datasets.exists() else [*paths, datasets]

    def check(self) -> None:
        script = load_script(self.script_path)
        for name in self.knobs:
            is_knob = name.lower() in script.KNOBS or name in knob_variables()
            require(is_knob, f"{name} is no knob: `python {self.script_path} --help` lists them")
        cfg = script.load_config(self.knobs)
        if not cfg.artifact:  # which brings its own shape
            script.check_config(cfg)

    def launch(self) -> Launch:
        knobs = self.knobs | {"OUT_DIR": str(self.folder), "RESUME": "1"}
        env = clean_environment(knobs, load_script(self.script_path).KNOBS)
        return Launch(launch_command(self.script_path.absolute(), self.ranks), env)


class Parser(argparse.ArgumentParser):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **{**options, "add_help": False})

    def error(self, message: str) -> NoReturn:
        raise user_error(f"{self.prog}: {message}")


class EltStage(Stage):
    """A command of the kit, which is read by that command's own parser.

    Its module may have `check_arguments(args)`, and `check_inputs(args, is_made_here)` for the files that exist.
    """

    CHOICES = [name for name in COMMANDS if name not in ("bench", "pipeline")]
    GO_ON_UNASKED = "sweep", "record"  # any other command that can go on has --resume
    # Arguments that may be paths, and may be something else, such as a name on the hub.
    MAYBE_PATHS = "model", "teacher", "tokenizer", "verifier", "groups", "settings"
    # With this kit first on the path, and not the folder of the pipeline's file, as `python -m` would have it.
    MAIN = "import sys; sys.path[0] = sys.argv.pop(1); from eltkit.cli import main; main()"

    def read_command(self) -> list[Path]:
        command, *words = self.words
        require(command in self.CHOICES, f"{command} is none of the commands {', '.join(self.CHOICES)}")
        self.module = importlib.import_module(f"eltkit.{COMMANDS[command].module}")
        parser = Parser(f"elt {command}")
        self.module.add_arguments(parser)
        self.args = parser.parse_args(words)
        self.goes_on = "resume" in self.args or command in self.GO_ON_UNASKED
        self.output = getattr(self.args, "out", None) or self.folder
        require(self.output.is_relative_to(self.folder), f"its output must be {{{self.name}}}, or a path in it")
        return list(self.named_paths())

    def named_paths(self) -> Iterator[Path]:
        typed = {Path(text) for word in self.words for text in (word, word.partition("=")[2])}
        for name, value in vars(self.args).items():
            for item in value if isinstance(value, list) else [value]:
                if name == "run" or isinstance(item, Path) and item in typed:
                    yield Path(item)
                elif name in self.MAYBE_PATHS and item:
                    spellings = item, item.partition("=")[2], item.rpartition(":")[0]  # NAME=PATH, FILE.py:FUNCTION
                    yield from map(Path, filter(os.path.exists, spellings))

    def check(self) -> None:
        if hasattr(self.module, "check_arguments"):
            self.module.check_arguments(self.args)
        if hasattr(self.module, "check_inputs"):
            self.module.check_inputs(self.args, self.is_made_here)

    def needs_folder(self) -> bool:
        """Given {NAME} itself, a command makes it, as a folder or as a file."""
        return any(f"{self.folder}{os.sep}" in word for word in self.words)

    def launch(self) -> Launch:
        resume = ["--resume"] if "resume" in self.args else []
        return Launch([sys.executable, "-c", self.MAIN, str(Path(__file__).parents[2]), *self.words, *resume])
