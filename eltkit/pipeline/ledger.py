"""What a pipeline's folder knows of its stages: the command and inputs that each began with, and what it left."""

from __future__ import annotations

import contextlib
import dataclasses
import fcntl
import itertools
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from eltkit.errors import require, user_error
from eltkit.outputs import staged_file
from eltkit.pipeline.digests import Digests, files_in
from eltkit.pipeline.process import say
from eltkit.pipeline.stages import Stage

LEDGER = "pipeline.json"
STOPPED = "it was stopped"


@dataclasses.dataclass
class Entry:
    command: list[str]
    inputs: dict[str, str]  # their hashes
    files: list[str] | None = None  # those that it made, once it has finished


class Ledger:
    lock: int  # a descriptor, once `open_ledger` holds the folder

    def __init__(self, out: Path) -> None:
        """It only reads."""
        self.out = out
        self.path = out / LEDGER
        self.entries: dict[str, Entry] = {}
        self.digests = Digests(out, {})
        self.read()

    def read(self) -> None:
        out = self.out
        if not self.path.exists():
            is_free = not out.exists() or out.is_dir() and not any(out.glob("[!.]*"))
            require(is_free, f"--out {out} holds something other than a pipeline: name a new folder")
            return
        try:
            stored = json.loads(self.path.read_bytes())
            self.entries = {name: Entry(**entry) for name, entry in stored["stages"].items()}
            self.digests.known = stored["files"] | self.digests.known
        except (ValueError, KeyError, TypeError, AttributeError):
            raise user_error(f"{self.path} is damaged: restore it, or name a new folder with --out") from None

    def save(self) -> None:
        stages = {name: vars(entry) for name, entry in self.entries.items()}
        with staged_file(self.path, force=True) as path, path.open("w", encoding="utf-8") as file:
            json.dump({"stages": stages, "files": self.digests.known}, file, indent=1)
            file.flush()
            os.fsync(file.fileno())

    def inputs_of(self, stage: Stage) -> dict[str, str]:
        return {label: self.digests.of(path) for label, path in stage.inputs().items()}

    def is_finished(self, stage: Stage) -> bool:
        """With the command that it has now, whatever its inputs were."""
        entry = self.entries.get(stage.name)
        return bool(entry and entry.command == stage.command and entry.files is not None)

    def reason_to_run(self, stage: Stage) -> str:
        """Empty if there is none."""
        entry = self.entries.get(stage.name)
        if not entry:
            return "it has not run yet"
        if entry.command != stage.command:
            return "its command has changed"
        for label, digest in self.inputs_of(stage).items():
            if entry.inputs.get(label) != digest:
                return f"{label} has changed"
        if entry.files is None:
            return STOPPED
        made = [self.out / name for name in entry.files] or [stage.log]
        return next((f"{path} is gone" for path in made if not path.exists()), "")

    def set_aside(self, stage: Stage) -> None:
        """Nothing that a stage has made is ever deleted."""
        names = (self.out / f"{stage.name}.old{number}" for number in itertools.count(1))
        old = next(path for path in names if not os.path.lexists(path) and not Path(f"{path}.log").exists())
        if stage.folder.is_file() or any(stage.folder.glob("*")):
            stage.folder.rename(old)
            say(f"what it made before is now in {old}")
        elif stage.folder.exists():
            stage.folder.rmdir()
        for path in [stage.log, *self.out.glob(f"{stage.name}.elt-*")]:  # such as the progress of `distill`
            if path.exists():
                path.rename(f"{old}{path.name.removeprefix(stage.name)}")

    def begin(self, stage: Stage) -> None:
        if not (stage.goes_on and self.reason_to_run(stage) == STOPPED):
            self.set_aside(stage)
        self.entries[stage.name] = Entry(stage.command, self.inputs_of(stage))
        self.save()
        if stage.needs_folder():
            stage.folder.mkdir(exist_ok=True)

    def finish(self, stage: Stage) -> None:
        made = [stage.folder] if stage.folder.is_file() else files_in(stage.folder)
        self.entries[stage.name].files = [str(path.relative_to(self.out)) for path in made]
        self.save()


@contextlib.contextmanager
def open_ledger(ledger: Ledger) -> Iterator[Ledger]:
    """Hold its folder. A stage of a pipeline that was killed may still be saving its checkpoint, so this waits."""
    ledger.out.mkdir(parents=True, exist_ok=True)
    with (ledger.out / ".lock").open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            say(f"waiting for another process that is working in {ledger.out}")
            fcntl.flock(file, fcntl.LOCK_EX)
        ledger.lock = file.fileno()
        ledger.read()
        for half_written in ledger.out.glob(".elt-*"):  # the staging folder of a stage that was killed
            shutil.rmtree(half_written)
        yield ledger
        ledger.save()  # with the hashes of files that were only touched
