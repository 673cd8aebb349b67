"""`elt sweep`, with real processes. Most tests replace the script's training, and keep its knobs and its checks."""

import csv
import fcntl
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
from harness import SMALL, read_json, run_small

pytest.importorskip("scipy")
pytest.importorskip("joblib")

from eltkit.cli import dispatch
from eltkit.experiments import slots
from eltkit.experiments.grid import Arm
from eltkit.runs import SCRIPT

ROOT = Path(__file__).parents[1]
SMALL_WORDS = [f"{name}={value}" for name, value in SMALL.items()]

# Its score is MATRIX_LR and a little noise. A file in the current folder makes it fail.
QUICK = """
from train_elt import *

def quick():
    cfg = load_config(os.environ)
    with open("started", "a") as file:
        print(cfg.matrix_lr, cfg.seed, file=file)
    if cfg.matrix_lr > 10:
        sys.exit("error: training diverged by step 1")
    if Path(f"crash{cfg.seed}").exists():
        raise ZeroDivisionError("by the edit")
    score = cfg.matrix_lr + cfg.seed * (1 + cfg.matrix_lr / 1000)
    result = {"val_bpb": score, "val_split": cfg.val_split, "config": dataclasses.asdict(cfg)}
    write_json(Path(cfg.out_dir, "result.json"), result | {"script_sha256": sha256(Path(__file__).read_bytes())})

if __name__ == "__main__":
    quick()
"""
WITHOUT_VAL_SPLIT = QUICK + 'KNOBS = {name: field for name, field in KNOBS.items() if name != "val_split"}\n'

# The real script, but while the file `hold` exists, step 3 of seed 2 waits for SIGTERM.
HOLDING = """
from train_elt import *

def learn(trainer, step, progress, learn=Pretrainer.learn):
    while (trainer.cfg.seed, step) == (2, 2) and Path("hold").exists() and not trainer.terminated:
        Path("holding").touch()
        time.sleep(0.01)
    return learn(trainer, step, progress)

if __name__ == "__main__":
    Pretrainer.learn = learn
    main()
"""


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("quick.py").write_text(QUICK)


@pytest.fixture
def sweep(data, capsys):
    """Gives the exit status, and all that was printed."""

    def call(words):
        status = dispatch(["sweep", "tiny", f"DATA_PATH={data}", "PPM_ENABLED=0", *words.split(), "--out", "out"])
        return status, "".join(capsys.readouterr())

    return call


def table():
    with open("out/sweep.csv", newline="") as file:
        return list(csv.DictReader(file))


def started():
    """The runs that quick.py has begun since this was last asked."""
    lines = sorted(Path("started").read_text().splitlines())
    Path("started").write_text("")
    return lines


def test_a_grid_ends_with_a_row_for_each_run_a_verdict_and_a_report(sweep, capsys):
    status, printed = sweep("SCRIPT=quick.py --vary MATRIX_LR 2 1 99 --vary L_MAX 2 --seeds 1,2 --steps 7")
    assert status == 0 and "3 settings × 2 seeds at equal steps (7)" in printed and "[6/6]" in printed
    assert [[row[key] for key in ("seed", "MATRIX_LR", "L_MAX", "status", "val_bpb")] for row in table()] == [
        ["1", "2", "2", "finished", "3.002"],
        ["2", "2", "2", "finished", "4.004"],
        ["1", "1", "2", "finished", "2.001"],
        ["2", "1", "2", "finished", "3.002"],
        ["1", "99", "2", "diverged", ""],
        ["2", "99", "2", "diverged", ""],
    ]
    config = read_json(Path("out", table()[0]["folder"], "result.json"))["config"]
    assert (config["iterations"], config["max_wallclock_seconds"], config["val_split"]) == (7, 0, "train")
    verdict = "MATRIX_LR=1 L_MAX=2 is better than MATRIX_LR=2 L_MAX=2, by 1."
    assert verdict in printed and verdict in Path("out/report.html").read_text()
    assert "MATRIX_LR=99 L_MAX=2 diverged in 2 of 2 seeds" in printed

    assert dispatch(["compare", "out"]) == 0
    assert set(capsys.readouterr().out.splitlines()) <= set(printed.splitlines())


def test_only_new_runs_and_failed_ones_are_started_again(sweep):
    Path("crash2").touch()
    status, printed = sweep("SCRIPT=quick.py --vary MATRIX_LR 1 99 --seeds 1,2")
    assert status == 1 and "failed: ZeroDivisionError: by the edit" in printed
    assert [row["status"] for row in table()] == ["finished", "failed", "diverged", "diverged"]
    assert len(started()) == 4
    Path("crash2").unlink()
    assert sweep("SCRIPT=quick.py --vary MATRIX_LR 1 99 --seeds 1,2,3")[0] == 0
    assert started() == ["1.0 2", "1.0 3", "99.0 3"]


def test_an_arm_never_mixes_two_settings(sweep):
    Path("crash1").touch()
    assert sweep("SCRIPT=quick.py BETA1=0.7 --seeds 1")[0] == 1
    Path("crash1").unlink()
    assert sweep("SCRIPT=quick.py BETA1=0.8 --seeds 1")[0] == 0  # the failed run had nothing to lose
    assert "BETA1 was 0.8 and is now 0.9" in sweep("SCRIPT=quick.py --seeds 1,2")[1]
    Path("quick.py").write_text(QUICK + "# edited")
    assert "SCRIPT was" in sweep("SCRIPT=quick.py BETA1=0.8 --seeds 1,2")[1]
    assert len(started()) == 2


def test_scripts_may_differ_in_their_knobs_and_be_edited_meanwhile(sweep):
    lacking = 'KNOBS = {name: field for name, field in KNOBS.items() if name != "beta1"}\n'
    vandal = 'if __name__ == "__main__": Path("quick.py").write_text("half an edit")\n'
    Path("plain.py").write_text(QUICK + lacking + vandal)
    status, printed = sweep("--vary SCRIPT plain.py quick.py --vary BETA1 0.7 0.8 --seeds 1 --jobs 1")
    assert status == 0 and "SCRIPT=plain.py runs without BETA1" in printed
    assert [(row["SCRIPT"], row["BETA1"]) for row in table()] == [
        ("plain.py", ""),
        ("quick.py", "0.7"),
        ("quick.py", "0.8"),
    ]


def test_a_script_that_cannot_hold_text_out_needs_the_validation_split(sweep):
    Path("old.py").write_text(WITHOUT_VAL_SPLIT)
    assert "SCRIPT=old.py has no knob VAL_SPLIT" in sweep("--vary SCRIPT old.py quick.py")[1]
    status, printed = sweep("VAL_SPLIT=val --arm old SCRIPT=old.py --arm new SCRIPT=quick.py --seeds 1")
    assert status == 0 and "bytes of the validation split" in printed
    assert [(row["arm"], row["val_split"]) for row in table()] == [("old", "val"), ("new", "val")]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--vary MATRIX_LRR 1 2", "did you mean MATRIX_LR?"),
        ("--vary NUM_HEADS 2 x", "NUM_HEADS=x: NUM_HEADS='x' cannot be read"),
        ("--vary MAX_MODEL_BYTES 0 100", "raise the cap"),
        ("--vary MATRIX_LR 0.1 0.10", "the same setting"),
        ("--vary VAL_MAX_TOKENS 100 200", "different text: val_bytes"),
        ("--vary VAL_SPLIT train val", "different text: one has VAL_SPLIT=train"),
        ("--vary SCRIPT quick.py broken.py", "SCRIPT=broken.py cannot be loaded: SyntaxError"),
        ("ARTIFACT={run}/model.elt", "may know the held-out text"),
        ("SCRIPT=nowhere.py", "is no file"),
        ("--vary SEED 1 2", "use --seeds"),
        ("--vary L_MAX", "give a knob and its values"),
        ("--vary L_MAX 1 2 BETA1=0.8", "before the options"),
        ("L_MAX=2 --vary L_MAX 1 3", "both set and varied"),
        ("ITERATIONS=5 --seconds 9", "set ITERATIONS themselves"),
        ("--arm L_MAX=1", "give a name first"),
    ],
)
def test_all_of_the_grid_is_checked_before_anything_is_written(words, cause, sweep, tiny_run):
    Path("broken.py").write_text("def f(:")
    status, printed = sweep(words.format(run=tiny_run))
    assert status == 1 and cause in printed and not Path("out").exists()


def test_an_edited_copy_in_the_current_folder_is_not_passed_over(sweep):
    Path("train_elt.py").write_text(QUICK)
    assert f"with SCRIPT=train_elt.py or SCRIPT={SCRIPT}" in sweep("")[1]


def test_the_users_files_and_a_live_sweep_are_left_alone(sweep):
    Path("out").mkdir()
    Path("out/sweep.csv").write_text("mine")
    assert "this sweep did not make it" in sweep("SCRIPT=quick.py")[1]
    with open("out/.lock") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert "holds a live sweep" in sweep("SCRIPT=quick.py")[1]
    assert Path("out/sweep.csv").read_text() == "mine"


@pytest.mark.slow
def test_a_killed_sweep_goes_on_and_scores_as_plain_runs_do(data, tmp_path):
    Path("holding.py").write_text(HOLDING)
    Path("hold").touch()
    words = ["sweep", "tiny", f"DATA_PATH={data}", "SCRIPT=holding.py", *SMALL_WORDS]
    words += ["--seeds", "1,2", "--jobs", "1", "--out", "out"]
    env = os.environ | {"PYTHONPATH": str(ROOT)}
    with subprocess.Popen([sys.executable, "-m", "eltkit", *words], env=env) as process:
        while not Path("holding").exists() and process.poll() is None:
            time.sleep(0.02)
        process.kill()
    assert [row["status"] for row in table()] == ["finished", "unfinished"]

    assert dispatch(words) == 0
    assert "resuming after step 3" in Path("out/base/seed2/train.log").read_text()
    plain = run_small(tmp_path / "plain", data, SEED=2, VAL_SPLIT="train")
    assert read_json(Path("out/base/seed2/result.json"))["model_sha256"] == plain["model_sha256"]
    assert float(table()[1]["val_bpb"]) == plain["val_bpb"]


@pytest.mark.slow
def test_a_run_may_have_several_ranks(sweep):
    assert sweep(f"{' '.join(SMALL_WORDS)} --ranks 2 --seeds 1")[0] == 0
    assert read_json(Path("out/base/seed1/result.json"))["hardware"]["ranks"] == 2


def test_slots_share_the_gpus_and_cores_equally(monkeypatch):
    monkeypatch.setattr(slots, "cores_present", lambda: 9)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(9)), raising=False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    assert slots.divide_machine(jobs=2, ranks=2, gpus=4, is_timed=True) == [
        slots.Slot(2, 2, ("4", "5"), (0, 1, 2, 3)),
        slots.Slot(2, 2, ("6", "7"), (4, 5, 6, 7)),
    ]
    shared = slots.divide_machine(jobs=3, ranks=2, gpus=4, is_timed=False)
    assert [slot.env["CUDA_VISIBLE_DEVICES"] for slot in shared] == ["4,5", "6,7", "4,5"]
    assert slots.divide_machine(jobs=3, ranks=1, gpus=0, is_timed=False) == [slots.Slot(3, 1, (), ())] * 3


def test_an_arms_folder_is_one_short_name():
    names = [Arm({}, label).folder for label in ("../up", "a b", "x" * 300, "x" * 301)]
    assert names[:2] == ["_._up", "a,b"] and names[2] != names[3] and len(names[2]) < 200


def test_a_huge_grid_is_refused_before_it_is_laid_out(capsys):
    axes = [word for knob in "ABCDEFGHI" for word in ("--vary", knob, *"0123456789")]
    assert dispatch(["sweep", "tiny", *axes, "--out", "unused"]) == 1
    assert "1,000,000,000 settings, and the limit is 10,000" in capsys.readouterr().err
