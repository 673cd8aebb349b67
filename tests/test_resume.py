"""A run that is stopped, however and wherever, ends as one that was not. A folder is never taken over."""

import errno
import functools
import hashlib
import io
import itertools
import os
import pickle
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from harness import (
    EVERY_STEP,
    SMALL,
    Clock,
    before,
    metrics,
    read_json,
    run_forked,
    run_small,
    signal_in_step,
    small_env,
    trained,
)
from support import write_shard

import train_elt as elt
from eltkit.bench import survive
from eltkit.bench.survive import fingerprint


class Crash(BaseException):
    """Ends a run in this process without any handler of the script seeing it."""


@pytest.fixture(scope="module")
def data(tmp_path_factory, data):
    """Shards so short that most rows cross an edge, and that six steps take two epochs."""
    folder = shutil.copytree(data, tmp_path_factory.mktemp("edges") / "data")
    for number, part in enumerate(np.split(np.array(elt.open_shard(folder / "demo_train_000000.bin")[:300]), 15)):
        write_shard(folder / f"demo_train_{number:06d}.bin", part)
    return folder


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory, data):
    folder = tmp_path_factory.mktemp("undisturbed")
    run_small(folder, data)
    assert {row["student_depth"] for row in metrics(folder, "step")} == {1, 2}
    return folder


def crash(folder, data, owner, name, when=lambda *_: True, **knobs):
    """Run until a call of `owner.name` whose arguments satisfy `when`."""

    def stop(*args):
        if when(*args):
            raise Crash

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Crash):
        before(owner, name, stop, patch.setattr)
        run_small(folder, data, **knobs)


def crash_after(steps, folder, data, **knobs):
    crash(folder, data, elt.Optimizer, "step", lambda _, step, progress: step == steps, **knobs)


@pytest.fixture(scope="module")
def halfway(tmp_path_factory, data):
    folder = tmp_path_factory.mktemp("halfway")
    crash_after(3, folder, data, **EVERY_STEP)
    return folder


@pytest.fixture
def stopped(tmp_path, halfway):
    """The folder of a run that died in step 4, with checkpoints of steps 1 to 3."""
    return shutil.copytree(halfway, tmp_path / "run")


def checkpoints(folder):
    return [int(path.name.split("_")[1].split(".")[0]) for path in sorted(folder.glob("checkpoint_*"))]


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.name != ".lock"}


def losses(folder):
    return [(row["step"], row["terms"]) for row in metrics(folder, "step")]


def test_six_steps_equal_three_and_three(stopped, data, undisturbed):
    run_small(stopped, data, RESUME=1)
    assert fingerprint(stopped) == fingerprint(undisturbed) and losses(stopped) == losses(undisturbed)
    assert "resuming after step 3" in (stopped / "train.log").read_text()


def test_a_run_stopped_before_its_first_checkpoint_starts_again(tmp_path, data, undisturbed):
    crash_after(3, tmp_path, data, CHECKPOINT_SECONDS=0)
    run_small(tmp_path, data, RESUME=1)
    assert fingerprint(tmp_path) == fingerprint(undisturbed) and losses(tmp_path) == losses(undisturbed)


def test_a_crash_before_each_file_appears_loses_nothing(tmp_path, data, undisturbed):
    names = "config.json", "tokenizer.model", ".ckpt", "schedule.json", "training.json", "model.elt", "result.json"
    for name in names:
        crash(tmp_path, data, type(tmp_path), "replace", lambda _, path, name=name: path.name.endswith(name), RESUME=1)
        assert not list(tmp_path.glob(f"*{name}"))
    run_small(tmp_path, data, RESUME=1)
    assert fingerprint(tmp_path) == fingerprint(undisturbed) and not list(tmp_path.glob("*partial"))


def test_checkpoints_roll_by_training_time_and_clear_away_half_written_ones(tmp_path, data, monkeypatch):
    Clock(100, patch=monkeypatch.setattr)
    (tmp_path / "checkpoint_000000001.ckpt.elt-partial").touch()
    (mine := tmp_path / "checkpoint_000000002_keep.ckpt").touch()
    trained(tmp_path, data, ITERATIONS=13)
    mine.unlink()  # it is the user's, so it is still there
    assert [row["step"] for row in metrics(tmp_path, "checkpoint")] == [3, 6, 9, 12, 13]
    assert checkpoints(tmp_path) == [9, 12, 13]


def test_the_clock_goes_on_from_where_it_stopped(tmp_path, data, monkeypatch):
    Clock(1, patch=monkeypatch.setattr)
    knobs = dict(ITERATIONS=1000, MAX_WALLCLOCK_SECONDS=8, **EVERY_STEP)
    crash_after(4, tmp_path, data, **knobs)
    result = run_small(tmp_path, data, **knobs, RESUME=1)
    assert result["steps"] == 7 and 7 < result["train_seconds"] <= 8


def test_sigterm_in_training_saves_the_step_in_progress(tmp_path, data, undisturbed):
    folder = tmp_path / "run"
    ends, printed = run_forked(folder, data, setup=functools.partial(signal_in_step, signal.SIGTERM, 4))
    assert ends == [143] and "RESUME=1" in printed and checkpoints(folder) == [4]
    run_small(folder, data, RESUME=1)
    assert fingerprint(folder) == fingerprint(undisturbed)


@pytest.mark.parametrize("phase, skipped", [("export", "learn"), ("scoring", "calibrate")])
def test_sigterm_after_training_loses_no_finished_work(phase, skipped, tmp_path, data, undisturbed, monkeypatch):
    folder = tmp_path / "run"
    assert run_forked(folder, data, setup=survive.Tripwire(phase, 20, signal.SIGTERM))[0] == [-signal.SIGTERM]
    monkeypatch.delattr(elt.Pretrainer, skipped)
    result = run_small(folder, data, RESUME=1)
    assert fingerprint(folder) == fingerprint(undisturbed) and result["steps"] == 6


def test_ctrl_c_says_how_to_go_on(tmp_path, data):
    ends, printed = run_forked(tmp_path / "run", data, setup=interrupt_in_step_two)
    assert ends == [130] and "RESUME=1" in printed and "Traceback" not in printed


def interrupt_in_step_two():
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    signal_in_step(signal.SIGINT, 2)


def test_a_timed_run_that_failed_in_export_takes_no_further_step_and_may_get_another_cap(tmp_path, data, monkeypatch):
    crash(tmp_path, data, elt.Trainer, "export", MAX_WALLCLOCK_SECONDS=10**6)
    monkeypatch.delattr(elt.Trainer, "backward")
    assert run_small(tmp_path, data, MAX_WALLCLOCK_SECONDS=10**6, RESUME=1, MAX_MODEL_BYTES=10**6)["steps"] == 6


def test_what_an_error_in_scoring_advises_can_be_done_on_resume(tmp_path, data):
    knobs = dict(TTT_ENABLED=1, TTT_OPTIMIZER="sgd", TTT_CHUNK_TOKENS=100, TTT_EPOCHS=3, RESUME=1)
    with pytest.raises(elt.UserError, match="lower TTT_LR"):
        run_small(tmp_path, data, **knobs, TTT_LR=1e38)
    assert run_small(tmp_path, data, **knobs, TTT_LR=1e-3)["config"]["ttt_lr"] == 1e-3
    with pytest.raises(elt.UserError, match="TTT_LR was 0.001 and is now 0.01"):
        run_small(tmp_path, data, **knobs, TTT_LR=1e-2)


@pytest.mark.parametrize(
    "damage",
    [lambda d: b"", lambda d: d[:-100], lambda d: d[:9000] + bytes([d[9000] ^ 1]) + d[9001:]],
    ids=["empty", "cut", "bit"],
)
def test_a_damaged_newest_checkpoint_gives_way_to_the_one_before(damage, stopped, data, undisturbed):
    newest = max(stopped.glob("*.ckpt"))
    newest.write_bytes(damage(newest.read_bytes()))
    run_small(stopped, data, RESUME=1)
    log = (stopped / "train.log").read_text()
    assert f"{newest.name} is damaged" in log and "resuming after step 2" in log
    assert fingerprint(stopped) == fingerprint(undisturbed) and losses(stopped) == losses(undisturbed)


def test_with_every_checkpoint_damaged_nothing_starts_again_by_itself(stopped, data):
    for path in stopped.glob("*.ckpt"):
        path.write_bytes(b"damaged")
    with pytest.raises(elt.UserError, match="every checkpoint .* is damaged"):
        run_small(stopped, data, RESUME=1)


def test_metrics_that_lost_their_end_in_a_power_cut_stay_readable(stopped, data):
    os.truncate(stopped / "metrics.jsonl", (stopped / "metrics.jsonl").read_bytes().index(b"\n") + 10)
    run_small(stopped, data, RESUME=1)
    assert [step for step, _ in losses(stopped)] == [1, 4, 5, 6]


def in_format_1(body):
    return elt.FORMAT_1_MAGIC + hashlib.sha256(body).digest() + body


def in_format_2(body):
    return body + elt.CHECKPOINT_MAGIC + hashlib.sha256(body).digest()


def test_a_checkpoint_of_format_1_resumes(stopped, data, undisturbed):
    torch.save(elt.read_checkpoint(stopped), payload := io.BytesIO())
    max(stopped.glob("*.ckpt")).write_bytes(in_format_1(payload.getvalue()))
    run_small(stopped, data, RESUME=1)
    assert "resuming after step 3" in (stopped / "train.log").read_text()
    assert fingerprint(stopped) == fingerprint(undisturbed)


@pytest.mark.parametrize("sealed", [in_format_1, in_format_2])
def test_loading_a_checkpoint_runs_no_code(sealed, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save(MakesAFolder(), payload := io.BytesIO())
    (tmp_path / "checkpoint_000000001.ckpt").write_bytes(sealed(payload.getvalue()))
    with pytest.raises(pickle.UnpicklingError):
        elt.read_checkpoint(tmp_path)
    assert not (tmp_path / "ran").exists()


def fill_disk(patch, writes):
    """These writes, counted from 0 after the run's config, script and tokenizer, find the disk full."""
    numbers = itertools.count(-3)

    def sync(descriptor):
        if next(numbers) in writes:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    patch.setattr(os, "fsync", sync)


def test_a_disk_that_is_full_for_a_while_does_not_stop_training(tmp_path, data, undisturbed, monkeypatch):
    fill_disk(monkeypatch, range(1, 5))
    run_small(tmp_path, data, **EVERY_STEP)
    assert (tmp_path / "train.log").read_text().count("no checkpoint was saved") == 4
    assert checkpoints(tmp_path) == [1, 6] and fingerprint(tmp_path) == fingerprint(undisturbed)


def test_a_disk_that_stays_full_keeps_the_older_checkpoints(tmp_path, data, undisturbed):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(elt.UserError, match="No space left"):
        fill_disk(patch, range(2, 100))
        run_small(tmp_path, data, **EVERY_STEP, CHECKPOINT_KEEP=1)
    assert checkpoints(tmp_path) == [2] and not list(tmp_path.glob("*partial")) and not list(tmp_path.glob("*.elt"))
    run_small(tmp_path, data, RESUME=1)
    assert fingerprint(tmp_path) == fingerprint(undisturbed)


@pytest.mark.parametrize("name, value", [("SEED", 1), ("ITERATIONS", 7), ("MATRIX_LR", 0.123), ("MODEL_DIM", 32)])
def test_other_settings_are_refused_by_name(name, value, stopped, data):
    kept = contents(stopped)
    with pytest.raises(elt.UserError, match=rf"began with: {name} was \S+ and is now {value}$"):
        run_small(stopped, data, RESUME=1, **{name: value})
    assert contents(stopped) == kept


def test_a_run_cannot_change_to_a_replay_halfway(stopped, data, undisturbed):
    with pytest.raises(elt.UserError, match="REPLAY was"):
        run_small(stopped, data, RESUME=1, REPLAY=undisturbed / "schedule.json")


@pytest.mark.parametrize("split", ["train", "val"])
def test_other_data_is_refused_by_name(split, stopped, tmp_path, data):
    folder = shutil.copytree(data, tmp_path / "data")
    write_shard(
        folder / f"demo_{split}_000000.bin", elt.read_tokenizer(folder / "tokenizer.model").stream(["other text"])
    )
    with pytest.raises(elt.UserError, match=f"the hash of the {split} data was"):
        run_small(stopped, folder, RESUME=1)


def test_moved_data_and_other_logging_are_accepted(stopped, tmp_path, data, undisturbed):
    moved = shutil.copytree(data, tmp_path / "data")
    run_small(stopped, moved, RESUME=1, TRAIN_LOG_EVERY=5, VAL_LOSS_EVERY=5, CHECKPOINT_KEEP=1)
    assert fingerprint(stopped) == fingerprint(undisturbed)


def test_a_stopped_or_finished_run_is_never_overwritten(halfway, undisturbed, data):
    for folder in halfway, undisturbed:
        kept = contents(folder)
        with pytest.raises(elt.UserError, match="holds a run.*RESUME=1"):
            run_small(folder, data)
        assert contents(folder) == kept


def test_resuming_a_finished_run_only_reports_it(undisturbed, data):
    kept = contents(undisturbed)
    assert run_small(undisturbed, data, RESUME=1) == read_json(undisturbed / "result.json")
    assert contents(undisturbed) == kept


@pytest.mark.parametrize("name", ["model.elt", "tokenizer.model", "schedule.json", "training.json", "result.json"])
@pytest.mark.parametrize("resume", [0, 1])
def test_a_users_file_with_one_of_our_names_is_never_overwritten(name, resume, tmp_path, data):
    (tmp_path / name).write_bytes(b"mine")
    with pytest.raises(elt.UserError, match="holds a run or its files"):
        run_small(tmp_path, data, RESUME=resume)
    assert contents(tmp_path) == {name: b"mine"}


@pytest.mark.parametrize("resume", [0, 1])
def test_a_second_run_with_the_id_of_a_live_one_is_refused(resume, tmp_path, data, monkeypatch):
    monkeypatch.chdir(tmp_path)
    env = small_env("", data, RUN_ID="same")
    cfg, _, hashes = elt.prepare(env, elt.World())
    live = elt.RunFolder(Path("runs/same"), elt.World()).claimed(cfg, hashes, "result.json")
    with live, pytest.raises(elt.UserError, match="OUT_DIR=runs/same holds a live run"):
        run_small("", data, RUN_ID="same", RESUME=resume)


def test_two_runs_with_one_id_never_read_each_others_losses(tmp_path, data, undisturbed, monkeypatch):
    def run_another(*_):
        monkeypatch.undo()
        run_small(tmp_path / "inner", data, RUN_ID="same", SEED=1)

    before(elt, "headline_nats", run_another, monkeypatch.setattr)
    run_small(tmp_path / "outer", data, RUN_ID="same")
    assert fingerprint(tmp_path / "outer") == fingerprint(undisturbed) != fingerprint(tmp_path / "inner")


def test_real_kills_at_random_moments(tmp_path, data):
    subject = survive.Subject(tmp_path, dict(PRESET="tiny", DATA_PATH=data, **SMALL, **EVERY_STEP), ranks=1, seed=1)
    assert set(survive.NAMES) < set(subject.lines)
    outcomes = list(subject.kills(10))
    assert sum(len(outcome.stops) for outcome in outcomes) == 10 and all(outcome.same for outcome in outcomes)
    subject.knobs = {**subject.knobs, "SEED": 1}
    different = subject.disturb([])
    assert survive.table(dict(control=[different])).endswith("| 1 | 0 |"), "the benchmark must be able to fail"
