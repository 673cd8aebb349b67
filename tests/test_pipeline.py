"""`elt pipeline`: mostly with stages that are small scripts, which start at once."""

import json
import re
import runpy
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

pytest.importorskip("tomllib" if sys.version_info >= (3, 11) else "tomli")

from eltkit.cli import dispatch
from eltkit.pipeline.plan import read_stages

ROOT = Path(__file__).parents[1]
FIRST_WORD = """
import pathlib, sys
source, target = map(pathlib.Path, sys.argv[1:3])
word = source.read_text().split()[0]
assert word != "bad" or pathlib.Path("mended").exists()
with target.open("x") as file:
    file.write(word)
"""
STAGES = """
[one]
python = "first_word.py 'my text.txt' {one}/word"
[two]
python = "first_word.py {one}/word {two}/word"
[show]
python = 'show.py {two}/word "\\d{2} {{two}} $HOME"'
"""


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "first_word.py").write_text(FIRST_WORD)
    (tmp_path / "show.py").write_text("import sys; print('shown:', open(sys.argv[1]).read(), sys.argv[2])")
    (tmp_path / "my text.txt").write_text("red fox")
    (tmp_path / "p.toml").write_text(STAGES)
    return tmp_path


def pipeline(folder, *words):
    return dispatch(["pipeline", str(folder / "p.toml"), "--out", str(folder / "the out"), *words])


def stages_run(folder, capfd):
    assert pipeline(folder) == 0
    return re.findall(r"\] (\w+): finished in", capfd.readouterr().out)


def test_a_stage_runs_again_only_if_it_or_its_inputs_changed(folder, capfd):
    assert stages_run(folder, capfd) == ["one", "two", "show"]
    (folder / "my text.txt").touch()
    (folder / "p.toml").write_text(STAGES.replace(" {one}/word", "   {one}/word") + "# a comment", "utf-8-sig")
    assert stages_run(folder, capfd) == []
    (folder / "my text.txt").write_text("red hen")
    assert stages_run(folder, capfd) == ["one"]  # whose output is as before
    (folder / "my text.txt").write_text("big hen")
    assert stages_run(folder, capfd) == ["one", "two", "show"]
    (folder / "p.toml").write_text(STAGES.replace("$HOME", "other"), "utf-16")
    assert stages_run(folder, capfd) == ["show"]
    shutil.rmtree(folder / "the out/two")
    assert stages_run(folder, capfd) == ["two"]
    words = {path.parent.name: path.read_text() for path in (folder / "the out").glob("*/word")}
    assert words == {"one": "big", "one.old1": "red", "one.old2": "red", "two": "big", "two.old1": "red"}


def test_a_finished_pipeline_shows_its_report_again_even_after_a_move(folder, capfd):
    assert pipeline(folder) == 0
    moved = shutil.copytree(folder, folder.with_name(folder.name + "-moved"))
    assert pipeline(moved) == 0
    out = capfd.readouterr().out
    assert out.count("shown: red \\d{2} {two} $HOME\n") == 2 and out.count("finished already") == 3


def test_a_failure_stops_it_and_the_same_command_goes_on(folder, capfd):
    (folder / "p.toml").write_text(STAGES.replace("first_word.py {one}/word", "first_word.py bad.txt"))
    (folder / "bad.txt").write_text("bad")
    assert pipeline(folder) == 1
    assert "[two] ended with status 1" in capfd.readouterr().err
    (folder / "mended").touch()
    assert stages_run(folder, capfd) == ["two", "show"]


@pytest.mark.parametrize(
    "last, edited",
    [
        ("python = 'show.py show.py notes'", "notes/a.txt"),
        ("python = 'show.py show.py notes=notes/a.txt'", "notes/a.txt"),
        ("python = 'show.py show.py notes.judge:check'", "notes/judge.py"),
        ("python = 'show.py show.py {show},{two}/word'", "my text.txt"),
    ],
)
def test_an_input_counts_however_it_is_named(last, edited, folder, capfd):
    (folder / "p.toml").write_text(f"{STAGES}[last]\n{last}")
    (folder / "notes").mkdir()
    (folder / edited).write_text("red")
    assert pipeline(folder) == 0
    capfd.readouterr()
    (folder / edited).write_text("big")
    assert stages_run(folder, capfd)[-1:] == ["last"]


@pytest.mark.parametrize(
    "command, inputs",
    [
        ("score gpt2 --data {one} --cache kept", ["{one}"]),
        ("report {one} --tensorboard {last}", ["{one}"]),
        ("sweep tiny --vary TOKENIZER_PATH show.py --arm a SCRIPT=p.toml --out {last}", ["show.py", "p.toml"]),
    ],
)
def test_the_inputs_of_a_command(command, inputs, folder, monkeypatch):
    for package in "transformers", "scipy", "tqdm":
        pytest.importorskip(package)
    monkeypatch.chdir(folder)
    stages = read_stages(f"{STAGES}[last]\nelt = '{command}'".encode(), Path("p.toml"), folder / "out")
    assert list(stages[-1].inputs()) == inputs


def test_a_users_copy_of_a_stage_keeps_its_name(folder, capfd):
    assert pipeline(folder) == 0
    shutil.copytree(folder / "the out/one", folder / "the out/one.best")
    (folder / "my text.txt").write_text("big")
    assert pipeline(folder) == 0
    assert (folder / "the out/one.best/word").read_text() == "red"


def test_it_goes_on_when_nobody_reads_its_output(folder):
    command = [sys.executable, "-m", "eltkit", "pipeline", folder / "p.toml", "--out", folder / "the out"]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE) as process:
        process.stdout.close()
    assert process.returncode == 0 and "shown: red" in (folder / "the out/show.log").read_text()


def test_a_dry_run_says_why_and_writes_nothing(folder, capfd):
    assert pipeline(folder, "--dry-run") == 0
    assert not (folder / "the out").exists()
    assert pipeline(folder) == 0
    (folder / "my text.txt").write_text("other")
    assert pipeline(folder, "--dry-run") == 0
    assert "one: would run (my text.txt has changed)\ntwo: would run (if one" in capfd.readouterr().out


@pytest.mark.parametrize(
    "last, cause",
    [
        ("elt = prepare", "no TOML.*line 9"),
        ("steps = 3", "exactly one of the keys"),
        ("python = 'show.py'\nsteps = 3", "steps is none of its keys"),
        ("python = 'show.py \"a'", "No closing quotation"),
        ("python = 'show.py {later}'", "{later} names no stage above"),
        ("python = 'show.py {last}.txt'", "{last}.txt lies beside"),
        ("python = 'show.py \"#\" \\| > {last}/a'", "holds >, and cannot have"),
        ("python = '''show.py\n # --fast\n'''", "holds #, and cannot have comments"),
        ("elt = 'compress {one} show.py {one}/a.elz'", "output must be {last}"),
        ("elt = 'record tiny'", "give it --out {last}"),
        ("python = 'absent.py'", "absent.py does not exist"),
        ("python = '\"my text.txt\"'", "no Python script"),
        ("python = 'show.py'\ninputs = ['absent']", "absent does not exist"),
        ("train = 'PRESET=tiny ITERATION=3'", "ITERATION is no knob"),
        ("train = 'PRESET=tiny ITERATIONS=few'", "ITERATIONS='few' cannot be read"),
        ("train = 'PRESET=tiny L_MIN=9'", "L_MIN=9"),
        ("train = 'DATA_PATH=absent'", "absent does not exist"),
        ("train = 'OUT_DIR=x'", "the pipeline sets OUT_DIR"),
        ("elt = 'pipeline p.toml'", "pipeline is none of the commands"),
        ("elt = 'sample absent'", "absent does not exist"),
        ("elt = 'prepare {one} --out elsewhere'", "output must be {last}"),
        ("elt = 'prepare {one} --out {last} --vocab-size 3'", "--vocab-size 3: give 270"),
        ("elt = 'finetune sft {one} {two}/word --out {last} --step-count 3'", "unrecognized arguments: --step-count"),
        ("elt = 'finetune sft {one} {two}/word --out {last} --set MODEL_DIM=8'", "MODEL_DIM cannot be set"),
        ("elt = 'finetune sft {one} show.py --out {last}'", "show.py, line 1: broken JSON"),
        ("elt = 'finetune eval {one} {two}/word --format ('", "no regular expression"),
        ("elt = 'finetune eval {one} {two}/word --verifier show:absent'", "--verifier show:absent"),
        ("elt = 'finetune eval . {two}/word'", "holds no model.elt"),
        ("elt = 'finetune distill ./a/b/c {two}/word --out {last}'", "no name of a model"),
        ("elt = 'finetune distill {one} {two} --out {last}/a'\n[more]\nelt = 'sample {last}'", "writes {last}/a"),
    ],
)
def test_the_last_stage_is_checked_before_the_first_runs(last, cause, folder, capfd, monkeypatch):
    if last.startswith(("elt = 'prepare", "elt = 'finetune", "elt = 'record")):
        for package in "transformers", "sourmash", "tqdm", "webencodings", "python_minifier":
            pytest.importorskip(package)
    monkeypatch.setattr("sys.path", list(sys.path))
    (folder / "p.toml").write_text(f"{STAGES}[last]\n{last}")
    assert pipeline(folder) == 1
    assert re.search(f"p.toml.*{cause}", capfd.readouterr().err)
    assert not (folder / "the out").exists()


@pytest.mark.parametrize("name, cause", [("notes.txt", "other than a pipeline"), ("pipeline.json", "is damaged")])
def test_a_folder_of_the_users_is_left_alone(name, cause, folder, capfd):
    (folder / "the out").mkdir()
    (folder / "the out" / name).write_text("mine")
    assert pipeline(folder) == 1
    assert cause in capfd.readouterr().err
    assert {path.name: path.read_text() for path in (folder / "the out").iterdir()} == {name: "mine"}


# ---- Real commands ----


@pytest.mark.slow
def test_a_killed_pipeline_goes_on_from_the_runs_checkpoint(folder, data, capfd):
    knobs = f"PRESET=tiny DATA_PATH={data} ITERATIONS=150 PPM_ENABLED=0"
    (folder / "p.toml").write_text(f"{STAGES}[base]\ntrain = '{knobs}'")
    command = [sys.executable, "-m", "eltkit", "pipeline", folder / "p.toml", "--out", folder / "the out"]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as first:
        next(line for line in first.stdout if line.startswith("step:5/"))
        first.send_signal(signal.SIGKILL)
    assert stages_run(folder, capfd) == ["base"]
    log = (folder / "the out/base/train.log").read_text()
    assert log.count("step:1/") == log.count("step:150/") == 1 and "resum" in log
    for checkpoint in (folder / "the out/base").glob("*.ckpt"):
        checkpoint.unlink()
    assert stages_run(folder, capfd) == []


def test_the_examples_problems_are_right_and_in_one_file_each(tmp_path):
    runpy.run_path(str(ROOT / "examples/arithmetic.py"))["main"](tmp_path)
    records = [json.loads(line) for path in tmp_path.iterdir() if path.stem != "sums" for line in path.open()]
    assert len({record["prompt"] for record in records}) == len(records)
    for record in records[::20]:
        totals = np.cumsum([int(number) for number in record.pop("prompt").removesuffix("=").split("+")])
        assert record in ({"response": "{},{},{}".format(*totals[1:])}, {"answer": str(totals[-1])})


@pytest.mark.slow
def test_the_example_ends_with_the_accuracy_at_each_depth(tmp_path, capfd):
    pytest.importorskip("transformers")
    script = (ROOT / "examples/arithmetic.py").read_text()
    (tmp_path / "arithmetic.py").write_text(re.sub(r"\(\d{4}, ", "(200, ", script))
    stages = (ROOT / "examples/arithmetic.toml").read_text().replace("--batch 1000", "--unverified")
    stages = re.sub(r"--steps \d+", "--steps 2 --set CALIBRATION_TOKENS=256", stages)
    (tmp_path / "p.toml").write_text(stages.replace("--lr-scale 1 ", "--lr-scale 1 --steps 50 "))  # to learn the format
    assert pipeline(tmp_path) == 0
    rows = re.findall(r"/(\w+) +\| (\d) +\| [\d.]+%", capfd.readouterr().out)
    assert rows == [(model, loops) for model in ("sft", "taught", "grpo") for loops in "1234"]
    assert stages_run(tmp_path, capfd) == []
