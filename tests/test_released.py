"""What version 0.1.0 stored still opens, and what it computed is still computed. See fixtures/released/README.md."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import train_elt as elt
from eltkit.cli import dispatch
from eltkit.runs import open_run

RELEASED = Path(__file__).parent / "fixtures" / "released"
PRESETS = ["golf", "elt", "cpu", "demo", "tiny", "sp8192-ppm", "domination-v2"]

# Each tolerance leaves room for another CPU's rounding.
FLOAT_TOLERANCE = 2e-5  # in a loss or a score, from the same weights or the same steps
QUANTIZED_TOLERANCE = 2e-3  # in a score after quantizing anew, where one last bit can change many roundings
GRADIENT_TOLERANCE = 1e-4  # relative, in a gradient's norm
CACHE_TOLERANCE = 1e-3  # in a target's nats


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    """The fixtures name one another by relative paths, and resuming writes to them."""
    monkeypatch.chdir(shutil.copytree(RELEASED, tmp_path / "released"))


def read_json(path):
    return json.loads(Path(path).read_bytes())


def events(folder, name):
    rows = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
    return [row for row in rows if row["event"] == name]


def steps_of(folder):
    return [dict(loops=row["loops"], grad_norm=row["grad_norm"], **row["terms"]) for row in events(folder, "step")]


def read_tokens(name):
    return np.fromfile(RELEASED / "data" / name, "<u2", offset=1024).astype(np.int64)


def variables_of(stored_config):
    """Every knob of today, set to mean what a stored config meant, whatever its preset has become."""
    cfg = elt.config_from_json(stored_config)
    return {name.upper(): elt.show(getattr(cfg, name)) for name in elt.KNOBS}


def assert_same_steps(folder, expected):
    for step, pinned in zip(steps_of(folder), expected, strict=True):
        assert step["grad_norm"] == pytest.approx(pinned["grad_norm"], rel=GRADIENT_TOLERANCE)
        assert_close(step, pinned, pinned.keys() - {"grad_norm"}, FLOAT_TOLERANCE)


def assert_close(found, expected, names, tolerance):
    wanted = {name: expected[name] for name in names}
    assert {name: found[name] for name in names} == pytest.approx(wanted, abs=tolerance)


# ---- A finished run and a record ----


@pytest.mark.parametrize("folder", ["finished", "record"])
def test_a_stored_model_predicts_as_it_did(folder):
    model = open_run(folder).model
    expected = read_json("expected.json")["first_nats"][folder]
    tokens = torch.from_numpy(read_tokens("text_val_000000.bin")[: len(expected) + 1])
    nats = F.cross_entropy(model.logits(model(tokens[None, :-1]))[0], tokens[1:], reduction="none")
    assert nats.tolist() == pytest.approx(expected, abs=FLOAT_TOLERANCE)


def test_a_stored_artifact_scores_as_it_did():
    stored = read_json("finished/result.json")
    variables = variables_of(stored["config"]) | dict(ARTIFACT="finished/model.elt", OUT_DIR="scored")
    result = elt.run(variables, elt.World())
    assert_close(result, stored, ["val_tokens", "val_bytes", "nn_bpb", "ttt_bpb"], FLOAT_TOLERANCE)
    assert result["val_bpb"] < result["ttt_bpb"]  # under the installed mixer
    assert_close(result["bpb_by_loops"], stored["bpb_by_loops"], stored["bpb_by_loops"], FLOAT_TOLERANCE)


def test_resuming_a_finished_run_gives_its_result():
    stored = read_json("finished/result.json")
    variables = read_json("expected.json")["variables"] | dict(OUT_DIR="finished", RESUME="1")
    result = elt.run(variables, elt.World())
    assert (result["val_bpb"], result["model_sha256"]) == (stored["val_bpb"], stored["model_sha256"])


@pytest.mark.parametrize("file", ["finished/result.json", "record/submission.json"])
def test_compare_gives_the_stored_score(file, capsys):
    pytest.importorskip("scipy")
    assert dispatch(["compare", str(Path(file).parent)]) == 0
    assert f"{read_json(file)['val_bpb']:.4f}" in capsys.readouterr().out


def test_report_gives_the_stored_scores(capsys):
    pytest.importorskip("jinja2")
    assert dispatch(["report", "finished", "unfinished", "unfinished_sft", "record"]) == 0
    assert "warning" not in capsys.readouterr().err
    page = Path("report.html").read_text("utf-8")
    for result in read_json("finished/result.json"), *read_json("record/submission.json")["seed_results"].values():
        assert f"{result['val_bpb']:.4f}" in page


def test_the_record_verifies_and_scores_as_it_did(capsys):
    assert dispatch(["verify", "record", "--data", "data"]) == 0
    assert "0 failed, 0 skipped" in capsys.readouterr().out


@pytest.mark.parametrize("flags, outcome", [([], "0 failed, 1 skipped"), (["--run-script"], "0 failed, 0 skipped")])
def test_an_unknown_script_with_an_earlier_mixer_runs_only_when_asked(flags, outcome, capsys, monkeypatch):
    monkeypatch.setattr("eltkit.records.submission.RELEASED_SCRIPTS", set())
    monkeypatch.setattr("eltkit.records.verify.check_causality", lambda *_: [])  # the fixture's source is a comment
    assert dispatch(["verify", "record", "--data", "data", *flags]) == 0
    assert outcome in capsys.readouterr().out


def test_the_record_is_listed():
    pytest.importorskip("python_minifier")
    shutil.copytree("record", "records/released")
    assert dispatch(["record", "--leaderboard", "records"]) == 0
    assert f"{read_json('record/submission.json')['val_bpb']:.4f}" in Path("records/README.md").read_text("utf-8")


# ---- Checkpoints ----


def test_an_unfinished_run_resumes_to_the_end_of_the_unbroken_one(capsys):
    variables = read_json("expected.json")["variables"] | dict(OUT_DIR="unfinished", RESUME="1")
    result = elt.run(variables, elt.World())
    assert "after step 4" in capsys.readouterr().out
    unbroken = read_json("finished/result.json")
    assert_same_steps("unfinished", steps_of("finished"))
    assert_close(result, unbroken, ["steps", "pre_quant_bpb"], FLOAT_TOLERANCE)
    assert_close(result, unbroken, ["nn_bpb", "ttt_bpb"], QUANTIZED_TOLERANCE)


def test_an_unfinished_run_resumes_twice_with_the_old_meaning_of_its_variables(monkeypatch):
    old_floor = read_json("unfinished/config.json")["config"]["min_lr"]
    variables = read_json("expected.json")["variables"] | dict(OUT_DIR="unfinished", RESUME="1", MIN_LR=str(old_floor))
    monkeypatch.setitem(elt.PRESETS[variables["PRESET"]], "canonical_pairs", True)  # a default that has changed since
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(elt.Trainer, "train", lambda _: 1 / 0)
        elt.run(variables, elt.World())
    elt.run(variables, elt.World())
    assert_same_steps("unfinished", steps_of("finished"))


def test_an_unfinished_fine_tuning_resumes_to_the_end_of_the_unbroken_one(capsys):
    pytest.importorskip("webencodings")
    unbroken = read_json("expected.json")["sft"]
    assert dispatch([*unbroken["command"].split(), "--out", "unfinished_sft", "--resume"]) == 0
    assert "after step 3" in capsys.readouterr().out
    assert_same_steps("unfinished_sft", unbroken["steps"])
    validation = events("unfinished_sft", "validation")[-1]
    assert validation["loss"] == pytest.approx(unbroken["val_loss"], abs=FLOAT_TOLERANCE)
    assert open_run("unfinished_sft").model.shape == open_run("finished").model.shape


# ---- Arithmetic ----


def mixer_nats(knobs):
    """Each target's nats over the first training shard, under a network that is a formula of the last token."""
    tokenizer = elt.Tokenizer((RELEASED / "data" / "tokenizer.model").read_bytes())
    tokens = read_tokens("text_train_000000.bin")
    counts = np.bincount(read_tokens("text_train_000001.bin"), minlength=tokenizer.size)
    ripples = np.sin(np.outer(tokens[:-1] + 1, np.arange(tokenizer.size)))  # so that no two candidates tie
    log_probs = torch.from_numpy(np.log(counts + 0.1) + ripples).log_softmax(-1).float()

    cfg = elt.config_from_json(read_json(RELEASED / "finished" / "config.json")["config"] | knobs)
    mixer = elt.Mixer(cfg, tokenizer.pieces, tokenizer.bos_id, int(tokens[0]))
    proposal = mixer.propose(tokens[1:])
    evidence = elt.network_evidence(log_probs, torch.from_numpy(proposal.tokens).long(), torch.from_numpy(tokens[1:]))
    return mixer.score(proposal, evidence.numpy())


def test_the_bigram_cache_charges_what_it_did():
    nats = mixer_nats(dict(ppm_enabled=False, cache_enabled=True))
    np.testing.assert_allclose(nats, np.load("mixer_nats.npz")["cache"], atol=CACHE_TOLERANCE)


@pytest.mark.parametrize("preset", PRESETS)
def test_a_narrowed_preset_trains_and_scores_as_it_did(preset):
    pinned = read_json(f"presets/{preset}.json")
    result = elt.run(variables_of(pinned["config"]), elt.World())
    assert_same_steps(pinned["config"]["out_dir"], pinned["steps"])
    assert_close(result, pinned, ["parameters", "val_tokens", "val_bytes", "pre_quant_bpb"], FLOAT_TOLERANCE)
    without_mixer = pinned["quantized"].keys() - {"val_bpb"}
    assert_close(result, pinned["quantized"], without_mixer, QUANTIZED_TOLERANCE)
    assert_close(result["bpb_by_loops"], pinned["bpb_by_loops"], pinned["bpb_by_loops"], QUANTIZED_TOLERANCE)
