"""The reader of runs and records, the launcher, and what commands share."""

import argparse
import json
import shutil
from pathlib import Path

import pytest

import train_elt as elt
from eltkit.arguments import seed_list
from eltkit.runs import clean_environment, find_runs, launch, open_run, parse_settings, read_runs
from eltkit.tables import table

RECORD = Path(__file__).parent / "fixtures" / "released" / "record"


def test_a_finished_run_has_its_result_its_metrics_and_its_model(tiny_run):
    [run] = read_runs(tiny_run)
    result = json.loads((tiny_run / "result.json").read_bytes())
    assert run.finished and run.figures.items() >= result.items() and run.model_path == tiny_run / "model.elt"
    assert run.get("config.seed") == result["config"]["seed"] and run.get("val_bpb.nothing") is None
    assert run.read_metrics().rows["step"][-1]["step"] == result["steps"]


def test_a_run_that_died_gives_what_it_wrote(tiny_run, tmp_path):
    shutil.copy(tiny_run / "config.json", tmp_path)
    (tmp_path / "training.json").write_text("{")
    (tmp_path / "metrics.jsonl").write_text('{"event": "step", "step": 1}\nbroken\n{"event": "st')
    [run] = read_runs(tmp_path)
    assert (run.finished, run.model_path, run.damaged_files) == (False, None, ["training.json"])
    assert run.get("config.preset") == "tiny"
    assert run.read_metrics() == ({"step": [{"event": "step", "step": 1}]}, [2])


def test_a_record_is_a_run_for_each_seed():
    first, second = read_runs(RECORD)
    assert [first.get("config.seed"), second.get("config.seed")] == [1, 2]
    assert (first.model_path, second.model_path) == (RECORD / "model.elt", None)
    assert first.get("val_bpb") != second.get("val_bpb")
    assert second.read_metrics().rows["step"][-1]["step"] == second.get("steps")


def test_runs_are_found_to_a_depth(tmp_path):
    for name in "a/result.json", "b/c/metrics.jsonl", "exported/config.json":
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text("{}")
    assert find_runs(tmp_path) == [tmp_path / "a", tmp_path / "b/c"]
    assert find_runs(tmp_path, depth=1) == find_runs(tmp_path / "a/result.json") == [tmp_path / "a"]


def test_damaged_settings_are_named(tiny_run, tmp_path):
    folder = shutil.copytree(tiny_run, tmp_path / "run")
    (folder / "config.json").write_text('{"config": 1}')
    with pytest.raises(elt.UserError, match="config.json is damaged"):
        open_run(folder)


def test_no_knob_leaks_in_from_the_shell(monkeypatch):
    for name in "MATRIX_LR", "RETIRED_KNOB", "UNRELATED":
        monkeypatch.setenv(name, "1")
    env = clean_environment({"short_layers": [0, 2]}, other_knobs=["retired_knob"])
    assert {"MATRIX_LR", "RETIRED_KNOB", "UNRELATED"} & set(env) == {"UNRELATED"}
    assert env["SHORT_LAYERS"] == "0,2"


@pytest.mark.parametrize(("source", "cause"), [("raise SystemExit(3)", "status 3"), ("", "without a result")])
def test_a_launch_that_fails_says_so(tmp_path, source, cause):
    (tmp_path / "script.py").write_text(source)
    with pytest.raises(elt.UserError, match=cause):
        launch(Path("run"), {}, tmp_path / "script.py", cwd=tmp_path)


def test_a_synonym_sets_its_knob_and_may_not_contradict_it():
    assert parse_settings(["smear_gate_enabled=1", "SEED=1", "SEED=2"]) == {"INPUT_SMEAR": "1", "SEED": "2"}
    with pytest.raises(elt.UserError, match="SMEAR_GATE_ENABLED and INPUT_SMEAR are one knob"):
        parse_settings(["INPUT_SMEAR=0", "SMEAR_GATE_ENABLED=1"])


def test_seeds_are_different_numbers_with_commas():
    assert seed_list("3,1,2") == [3, 1, 2]
    for text in "1 2", "1,1", "-1", "":
        with pytest.raises(argparse.ArgumentTypeError, match="such as 1,2,3"):
            seed_list(text)


def test_a_table_keeps_a_bar_within_its_cell():
    rows = [["x|y", 1], [r"x\|y", 2]]
    assert table(["a", "b"], rows) == "| a    | b   |\n| ---- | --- |\n| x\\|y | 1   |\n| x\\|y | 2   |"
    assert table(["a", "b"], rows[:1], aligned=False) == "| a | b |\n| --- | --- |\n| x\\|y | 1 |"
