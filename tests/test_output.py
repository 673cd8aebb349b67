"""Whatever happens to a run's output or its disk, it loses no work, removes only its own files and tells the truth."""

import functools
import json
import math
import os
import shutil
import signal

import pytest
from harness import EVERY_STEP, run_forked, run_small, signal_in_step

import train_elt as elt


def close_the_reader():
    reader, writer = os.pipe()
    os.close(reader)
    for descriptor in 1, 2:
        os.dup2(writer, descriptor)


def write_to_a_full_device():
    os.dup2(os.open("/dev/full", os.O_WRONLY), 1)


@pytest.mark.parametrize("setup", [close_the_reader, write_to_a_full_device])
def test_a_closed_or_full_output_does_not_end_a_run(setup, tmp_path, data):
    ends, _ = run_forked(tmp_path / "run", data, setup=setup)
    assert ends == [0] and "val_bpb" in (tmp_path / "run/train.log").read_text()


def stop_with_a_full_disk(step):
    signal_in_step(signal.SIGTERM, step)
    elt.write_checkpoint = lambda *_: elt.require(False, "No space left on device")


def test_sigterm_with_no_room_for_a_checkpoint_says_where_the_run_would_go_on(tmp_path, data):
    ends, printed = run_forked(tmp_path / "run", data, setup=functools.partial(stop_with_a_full_disk, 3))
    assert ends == [143] and "goes on from step 1" in printed


def test_files_that_only_resemble_ours_are_kept(tmp_path, data):
    names = ["checkpoint_000000002_keep.ckpt", "model.elt.partial", "checkpoint_000000001.ckpt.partial", "train_elt.py"]
    run_small(tmp_path, data)
    for name in "result.json", "model.elt", "checkpoint_000000006.ckpt":
        (tmp_path / name).unlink()
    for name in names:
        (tmp_path / name).write_text("mine")
    run_small(tmp_path, data, **EVERY_STEP, RESUME=1, CHECKPOINT_KEEP=1)
    assert [(tmp_path / name).read_text() for name in names] == ["mine"] * len(names)


@pytest.mark.parametrize("name, remedy", [("result.json", "result.json"), ("training.json", "model.elt")])
def test_a_truncated_file_is_named_with_a_remedy_that_works(name, remedy, tmp_path, data):
    first = run_small(tmp_path / "run", data)
    folder = shutil.copytree(tmp_path / "run", tmp_path / "copy")
    (folder / "result.json").unlink()
    (folder / name).write_bytes((tmp_path / "run" / name).read_bytes()[:50])
    with pytest.raises(elt.UserError, match=f"{name} is damaged: delete"):
        run_small(folder, data, RESUME=1)
    (folder / remedy).unlink()
    assert run_small(folder, data, RESUME=1)["val_bpb"] == first["val_bpb"]


def test_a_number_that_is_not_finite_is_valid_json(tmp_path):
    elt.Log(tmp_path).metric("step", terms={"loss": math.nan}, norm=math.inf, step=1)
    row = json.loads((tmp_path / "metrics.jsonl").read_text())
    assert row == {"event": "step", "terms": {"loss": None}, "norm": None, "step": 1}
