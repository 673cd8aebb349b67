"""A run on little text stops repeating it, and exports the weights that did best on held-out training text."""

import shutil
import signal
from functools import partial

import numpy as np
import pytest
from harness import metrics, run_forked, run_small, signal_in_step, small_trainer
from support import write_shard

import train_elt as elt

# A model that learns 2,500 tokens by heart within 30 steps.
OVERFITS = dict(MODEL_DIM=48, TRAIN_SEQ_LEN=32, TRAIN_BATCH_TOKENS=1280, ITERATIONS=40, MATRIX_LR=0.06, L_MAX=1)
OVERFITS |= dict(TIED_EMBED_LR=0.1, NUM_LAYERS=2, VAL_MAX_TOKENS=2000)


@pytest.fixture(scope="module")
def little(tmp_path_factory, data):
    folder = shutil.copytree(data, tmp_path_factory.mktemp("little") / "data")
    write_shard(folder / "demo_train_000000.bin", np.asarray(elt.open_shard(data / "demo_train_000000.bin"))[:2500])
    (folder / "demo_train_000001.bin").unlink()
    return folder


def test_the_best_average_is_exported_and_outlasts_a_stop(tmp_path, little):
    kept = run_small(tmp_path / "kept", little, **OVERFITS)
    last = run_small(tmp_path / "last", little, **OVERFITS, KEEP_BEST=0)
    best = min(metrics(tmp_path / "kept", "held_out"), key=lambda row: row["loss"])
    assert kept["kept_step"] == best["step"] < 30 and kept["pre_quant_bpb"] < 0.99 * last["pre_quant_bpb"]
    assert f"epochs:{kept['epochs']:.2f}" in (tmp_path / "kept/train.log").read_text()

    run_forked(tmp_path / "stopped", little, setup=partial(signal_in_step, signal.SIGTERM, 35), **OVERFITS)
    assert run_small(tmp_path / "stopped", little, **OVERFITS, RESUME=1)["model_sha256"] == kept["model_sha256"]


def test_max_epochs_ends_the_whole_schedule_unless_the_steps_are_given(tmp_path, little):
    result = run_small(tmp_path, little, TRAIN_BATCH_TOKENS=800, ITERATIONS=1000, MAX_EPOCHS=2)
    assert 2 <= result["epochs"] < 2.4 and metrics(tmp_path, "step")[-1]["lr_scale"] == pytest.approx(0.01)
    assert elt.load_config({"PRESET": "cpu"}).max_epochs > elt.load_config({"ITERATIONS": "9"}).max_epochs == 0


def test_held_out_text_that_is_also_trained_on_does_not_count(tmp_path, little):
    twice = shutil.copytree(little, tmp_path / "data")
    shutil.copy(twice / "demo_train_000000.bin", twice / "demo_train_000001.bin")
    shares = [small_trainer(tmp_path / "run", text, **OVERFITS).guard.is_new.float().mean() for text in (little, twice)]
    assert shares[0] > 0.8 and shares[1] < 0.1


def test_a_run_too_short_to_repeat_its_text_trains_on_all_of_it(tmp_path, data):
    trainer = small_trainer(tmp_path, data)
    assert trainer.guard is None and len(trainer.text) == len(elt.load_corpus(trainer.cfg).train)
