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
TEXT = rf"\{{(?P<text>\{{{NAME}\}})\}}"  # {{word}} is the text {word}
REFERENCE = re.compile(rf"{TEXT}|\{{(?P<stage>{NAME})\}}(?P<within>[/\w.-][^{{]*)?")
BETWEEN_PATHS = ",:; "


def existing_paths(word: str) -> Iterator[Path]:
    """What a word names if it is a path, NAME=PATH, FILE.py:FUNCTION or MODULE:FUNCTION. A mere / or . is none."""
    source = word.rpartition(":")[0]
    for text in word, word.partition("=")[2], source, source.replace(".", "/") + ".py":
        if text.strip("./") and os.path.exists(text):
            yield Path(text)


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
        self.inside = [path for word in [*words, *inputs] for path in self.referred_to(word, earlier)]
        self.sources = [self.owner(path) for path in self.inside]
        self.words = [self.filled(word) for word in words]

        named = [*(Path(self.filled(path)) for path in inputs), *self.read_command()]
        self.outside = [path for path in named if not self.is_made_here(path)]
        for path in self.outside:
            require(path.exists(), f"{path} does not exist. If the stage is to write it, put it in {{{name}}}")
        for path in self.inside:
            source = earlier[self.owner(path)]
            problem = f"it reads {self.label(path)}, and [{source.name}] writes {self.label(source.output)}"
            require(path.is_relative_to(source.output), problem)

    def referred_to(self, word: str, earlier: Mapping[str, Stage]) -> Iterator[Path]:
        """The paths in earlier stages' folders that a word names."""
        for match in REFERENCE.finditer(word):
            name = match["stage"]
            within = match["within"] or "/"
            problem = f"{{{name}}} names no stage above this one. To mean it as text, double its braces"
            require(match["text"] or name in earlier or name == self.name, problem)
            require(within.startswith("/"), f"{match[0]} lies beside a stage's folder: put it in {{{name}}}/")
            if name in earlier:
                yield self.out / name / within.lstrip("/").rstrip(BETWEEN_PATHS)

    def filled(self, word: str) -> str:
        return REFERENCE.sub(lambda match: match["text"] or f"{self.out / match['stage']}{match['within'] or ''}", word)

    def is_made_here(self, path: Path | str) -> bool:
        return self.owner(Path(path)) in (self.name, *self.sources)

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
        return [Path(script), *(path for word in arguments for path in existing_paths(word))]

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


def flattened(value: Any) -> list[Any]:
    return [item for part in value for item in flattened(part)] if isinstance(value, list) else [value]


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
    MAYBE_PATHS = "model", "models", "teacher", "tokenizer", "verifier", "groups", "settings", "vary", "arm"
    OUTPUTS = "tensorboard", "output", "out"  # the first that is given counts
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
        require(command != "record" or self.args.out, f"give it --out {{{self.name}}}")
        self.output = next(filter(None, map(vars(self.args).get, self.OUTPUTS)), self.folder)
        require(self.output.is_relative_to(self.folder), f"its output must be {{{self.name}}}, or a path in it")
        return list(self.named_paths())

    def named_paths(self) -> Iterator[Path]:
        typed = {Path(text) for word in self.words for text in (word, word.partition("=")[2])}
        for name, value in vars(self.args).items():
            if name in ("cache", "runs") and isinstance(value, Path):  # where it keeps its work, which is no input
                continue
            for item in flattened(value):
                if name == "run" or isinstance(item, Path) and item in typed:
                    yield Path(item)
                elif name in self.MAYBE_PATHS and item:
                    yield from existing_paths(item)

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
