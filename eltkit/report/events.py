"""Runs' metrics as TensorBoard's event files, which Weights & Biases imports too."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.event_file_writer import EventFileWriter

from eltkit.report.history import History
from eltkit.runs.folder import Row

SUFFIX = ".elt-report"  # of our event files, which are the only ones that we replace
SECTIONS = {"step": "train", "validation": "validation"}  # of the tags, by event


def scalars(values: Row, section: str) -> Iterator[Summary.Value]:
    for key, value in values.items():
        if isinstance(value, dict):
            yield from scalars(value, f"{section}/{key}")
        elif isinstance(value, int | float) and key != "step":
            yield Summary.Value(tag=f"{section}/{key}", simple_value=value)


def events_of(run: History) -> list[Event]:
    """Rows have no dates, so an event's time is that on the training clock, which is taken to have stopped just now."""
    began = time.time() - run.last_step.get("seconds", 0)

    def event(place: Row, values: Row, section: str) -> Event:
        summary = Summary(value=scalars(values, section))
        return Event(wall_time=began + place.get("seconds", 0), step=place.get("step", 0), summary=summary)

    events = [event(row, row, section) for name, section in SECTIONS.items() for row in run.rows[name]]
    if run.finished:
        scores = {key: value for key, value in run.figures.items() if "bpb" in key or key == "val_loss"}
        events.append(event(run.last_step, scores, "result"))
    return sorted(events, key=lambda event: event.step)


def write_events(runs: Sequence[History], out: Path) -> None:
    """A folder for each run. Writing it again replaces its events, since a resumed run takes back some steps."""
    for run in runs:
        folder = out / run.name
        folder.mkdir(parents=True, exist_ok=True)
        earlier = list(folder.glob(f"events.out.tfevents.*{SUFFIX}"))
        writer = EventFileWriter(str(folder.absolute()), filename_suffix=SUFFIX)  # never taken for a cloud's address
        for event in events_of(run):
            writer.add_event(event)
        writer.close()
        for path in earlier:
            path.unlink()
