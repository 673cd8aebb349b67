"""The benchmarks of training and scoring, for real, at the tiny size."""

import dataclasses
import json
import re
import shutil

import pytest
import torch
from support import random_model, tiny_env, write_shard
from torch.utils.flop_counter import FlopCounterMode

pytest.importorskip("scipy")
pytest.importorskip("joblib")

import train_elt as elt
from eltkit.bench import ablate, gpu, step
from eltkit.bench.step import warm_trainer
from eltkit.cli import dispatch
from eltkit.runs import clean_environment


def bench(*words):
    return dispatch(["bench", *map(str, words)])


def table_rows(text):
    """A Markdown table's cells, by the first cell of each row."""
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in text.splitlines() if line.startswith("|")]
    return {row[0]: row[1:] for row in rows[2:]}


def test_step_times_each_kind_of_step_and_a_launch(data, capsys):
    assert bench("step", "PRESET=tiny", f"DATA_PATH={data}", "--repeats", 2) == 0
    rows = table_rows(out := capsys.readouterr().out)
    assert list(rows) == ["flat", "looped", "looped with ILSD"]
    for milliseconds, speed in rows.values():
        assert 512_000 / float(speed.replace(",", "")) == pytest.approx(float(milliseconds), rel=0.01, abs=0.06)
    assert re.search(r"ILSD adds -?[\d.]+% .*\nLaunch to the end of step 1.*: [\d.]+ s", out)


def test_eval_gives_the_runs_own_score_at_its_own_window(tiny_run, capsys):
    assert bench("eval", tiny_run, "--lengths", 64, 128, "--stride", 16, "--targets", 0) == 0
    rows, result = table_rows(out := capsys.readouterr().out), json.loads((tiny_run / "result.json").read_bytes())
    assert list(rows) == ["64", "128"] and f"{result['val_tokens']:,} targets" in out
    assert rows["64"][2] == f"{result['nn_bpb']:.4f}"
    assert float(rows["64"][0]) == pytest.approx(result["nn_bpb"], abs=0.05)


def test_eval_refuses_data_of_another_tokenizer(tiny_run, data, tmp_path, capsys):
    shutil.copy(data / "demo_val_000000.bin", tmp_path)
    (tmp_path / "other.model").write_bytes(elt.train_tokenizer(elt.demo_documents(200_000)[0][:2], 400).proto)
    assert bench("eval", tiny_run, "--data", tmp_path) == 1
    assert "another tokenizer" in capsys.readouterr().err
    (tmp_path / "other.model").unlink()
    write_shard(tmp_path / "demo_val_000000.bin", [1, 5, 60000])
    assert bench("eval", tiny_run, "--data", tmp_path) == 1
    assert "holds token 60000" in capsys.readouterr().err


def test_gpu_check_rehearses_every_phase(data, tmp_path):
    assert bench("gpu", "PRESET=tiny", f"DATA_PATH={data}", "--cpu", "--peak-tflops", 1, "--out", tmp_path) == 0
    report, result = (json.loads((tmp_path / name).read_bytes()) for name in ("gpu-check.json", "result.json"))
    assert report["recompiles"] == 0 and report["bytes_total"] == result["bytes_total"]
    assert {"train", "calibration", "export", "eval"} <= report["phase_seconds"].keys()
    assert report["gradients"]["wrong"] == [] and "embed.weight" in report["gradients"]["errors"]
    steps = report["steps_on_one_device"]
    flops = {name: step["flop_utilisation"] * 1e12 / step["tokens_per_second"] for name, step in steps.items()}
    model = elt.load_model((tmp_path / "model.elt").read_bytes())
    assert (flops["flat"], flops["looped"]) == pytest.approx([gpu.flops_per_token(model, loops) for loops in (1, 3)])


@pytest.mark.parametrize("factor", [1.0, 0.0, float("nan")])
def test_gpu_check_names_a_gradient_that_the_compiler_got_wrong(factor, data, tmp_path, monkeypatch):
    trainer = warm_trainer(tiny_env(tmp_path, data, PRECISION="bfloat16"), elt.World())
    trainer.cfg = dataclasses.replace(trainer.cfg, compile=True)
    monkeypatch.setattr(elt, "compiled", lambda function: function)
    trainer.model.blocks[1].scales.register_hook(lambda gradient: gradient * (factor if trainer.model.compiles else 1))
    compared = gpu.compare_gradients(trainer)
    assert compared["wrong"] == ([] if factor == 1 else ["blocks.1.scales"])
    assert len(compared["errors"]) == len(list(trainer.model.parameters()))


@pytest.mark.parametrize("loops", [1, 3])
@pytest.mark.parametrize("recall_after", [-1, 0, 1])
def test_flops_are_those_that_torch_counts(loops, recall_after):
    # With more positions, torch counts the masked half of attention too.
    model = random_model(train_seq_len=1, recall_after=recall_after)
    with FlopCounterMode(display=False) as counter:
        model.logits(model(torch.ones(1, 1, dtype=torch.int64), loops))
    assert gpu.flops_per_token(model, loops) == 3 * counter.get_total_flops()


@pytest.mark.parametrize("preset", ["cpu", "elastic"])
def test_every_arm_is_a_valid_and_different_setting(preset):
    def config(knobs):
        return elt.load_config(clean_environment({"PRESET": preset, "TTT_ENABLED": 0, **knobs}))

    configs = [config(arm.knobs) for arm in ablate.ablations_of(config({})).values()]
    assert len(set(configs)) == len(configs)
    for cfg in configs:
        elt.check_config(cfg)
        assert elt.least_cap(elt.hollow_model(cfg)) < elt.model_cap(cfg)


def test_a_gain_is_worth_the_steps_in_which_the_base_would_make_it():
    assert [ablate.steps_worth(2.0, 2.1, bpb) for bpb in (1.9, 2.0, 2.1)] == pytest.approx([2, 1, 0.5])


def test_the_mean_step_weighs_each_kind_by_how_often_the_run_takes_it(data, monkeypatch):
    knobs = dict(PRESET="tiny", DATA_PATH=str(data), ITERATIONS="1000", ENABLE_LOOPING_AT="0.5", ILSD_SHARE="0.5")
    trainers = {"looped": warm_trainer(knobs, elt.World())}
    monkeypatch.setattr(step, "take_step", lambda trainer, number, plan: plan.loops + 10 * bool(plan.depth))
    assert step.mean_step_seconds(trainers, 1) == {"looped": pytest.approx(1 / 2 + 3 / 2 + 10 / 4, abs=0.3)}


def test_ablate_is_a_sweep_at_equal_steps_that_times_each_arm_apart(data, tmp_path, capsys, monkeypatch):
    def result(arm):
        return json.loads((tmp_path / arm / "seed1" / "result.json").read_bytes())

    monkeypatch.setattr(step, "take_step", lambda trainer, number, plan: 0.2 if trainer.cfg.layer_grain else 0.1)
    knobs = "PRESET=tiny", f"DATA_PATH={data}", "TTT_CHUNK_TOKENS=128", "PPM_ENABLED=0"
    options = "--out", tmp_path, "--steps", 4, "--held-out", 300, "--seeds", 1
    assert bench("ablate", *knobs, *options, "--arms", "layer-grain", "half-steps", "ttt") == 0
    scores, times = (out := capsys.readouterr().out).split("\n| arm ")
    rows = table_rows(scores)
    assert list(rows) == ["base", "layer-grain", "half-steps", "ttt"]
    assert result("ttt")["model_sha256"] == result("base")["model_sha256"] and result("ttt")["ttt_bpb"]
    assert f"{result('ttt')['val_bpb'] - result('base')['val_bpb']:+.4f}" in rows["ttt"]
    assert (result("ttt")["val_split"], result("ttt")["val_tokens"]) == ("train", 300)
    assert (result("base")["steps"], result("half-steps")["steps"]) == (4, 2)

    base, halved, grain = (result(arm)["val_bpb"] for arm in ("base", "half-steps", "layer-grain"))
    speed_up = ablate.steps_worth(base, halved, grain) / 2
    expected = {"base": [f"{base:.4f}", "100.0", "1.00"], "layer-grain": [f"{grain:.4f}", "200.0", f"{speed_up:.2f}"]}
    assert table_rows("| arm " + times) == expected
    assert re.search(r"layer-grain, mean λ: embed [\d.]+, .*layer1\.pass3 [\d.]+", out)


@pytest.mark.parametrize(
    "words, cause",
    [
        ("step --repeats 0", "--repeats"),
        ("step ARTIFACT=model.elt", "ARTIFACT"),
        ("eval nowhere", "no model.elt"),
        ("eval nowhere --lengths 32", "--stride 64"),
        ("gpu", "no CUDA GPU"),
        ("ablate PRESET=tiny DATA_PATH={data} --arms base --jobs 100000", "--jobs"),
        ("ablate PRESET=tiny DATA_PATH={data} --arms nothing", "choose from base"),
        ("ablate PRESET=tiny SCRIPT=mine.py", "elt sweep"),
        ("ablate PRESET=tiny DATA_PATH={data} L_MIN=2 --arms flat", "L_MIN=2 with L_MAX=1"),
    ],
)
def test_bad_arguments_are_named_before_anything_is_written(words, cause, data, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert bench(*(word.format(data=data) for word in words.split())) == 1
    assert cause in capsys.readouterr().err and not any(tmp_path.iterdir())
