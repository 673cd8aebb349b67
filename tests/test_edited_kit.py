"""Every command computes an edited model's own function, or refuses with the way to get it."""

import contextlib
import functools
import hashlib
import io
import json
import re
import shutil
from pathlib import Path

import edits
import numpy as np
import pytest
import torch
from edits import edited_script, edited_source, in_block, lines
from harness import SMALL, read_json, small_env

pytest.importorskip("constriction")
pytest.importorskip("python_minifier")
pytest.importorskip("safetensors")
pytest.importorskip("jinja2")

import train_elt as elt
from eltkit import codec, kvcache
from eltkit.cli import dispatch
from eltkit.records import record as recorder
from eltkit.runs import open_run, released
from eltkit.sample import GREEDY, Sampling, generate

RELEASED = Path(__file__).parent / "fixtures" / "released"
TEXT = "def add(x, y):\n    return x + y  # naïve\n" * 5
EDITS = {
    "conv": edits.CAUSAL_CONVOLUTION,
    "swiglu": edits.SWIGLU,
    "activation": edits.ACTIVATION,
    "moe": edits.EXPERTS,
    "nn_linear": in_block("self.plain = nn.Linear(dim, dim)", "x = x + self.plain(x)"),
    "plain layers": edits.PLAIN_LAYERS,
    "rotary": {"    angles = positions[": "    speeds = speeds / 3\n    angles = positions["}
    | {"        partners = x.unflatten(": lines("x = 2 * x") + "        partners = x.unflatten("},
    "new context": {
        "        self.continues = (~opens).float()\n": lines("self.continues = (~opens).float()", "self.at = positions")
    }
    | in_block("self.wave = torch.linspace(0, 1, dim)", "x = x + (context.at[:, None] * self.wave).sin()"),
}
UNCACHED = {"conv", "plain layers", "new context"}


def slow_but(*quick):
    return [name if name in quick else pytest.param(name, marks=pytest.mark.slow) for name in EDITS]


def command(*words):
    kvcache.note.cache_clear()
    with contextlib.redirect_stdout(output := io.StringIO()), contextlib.redirect_stderr(output):
        return dispatch(list(map(str, words))), output.getvalue()


def succeeds(*words):
    status, output = command(*words)
    assert status == 0, output
    return output


def refusal(*words):
    status, output = command(*words)
    assert status == 1 and "damaged" not in output, output
    return output


@pytest.fixture(scope="module")
def trained(tmp_path_factory, data):
    """For an edit's name, the folder of a run. Tests only read it."""

    @functools.cache
    def train(name):
        folder = tmp_path_factory.mktemp("edited")
        script = edited_script(folder, EDITS[name])
        script.run(small_env(folder / "run", data, ZERO_INIT=0), script.World())
        return folder / "run"

    return train


def logits_of(model, row, loops=0):
    tokens = torch.tensor([row])
    return model.logits(model(tokens, loops), tokens)[0]


def write_pairs(folder):
    rows = [{"prompt": f"{n} + 1 =", "response": f" {n + 1}", "answer": str(n + 1)} for n in range(4)]
    (folder / "pairs.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return folder / "pairs.jsonl"


# ---- Runs ----


@pytest.mark.parametrize("name", slow_but("activation"))
def test_without_the_flag_each_command_refuses_and_runs_nothing_of_the_folder(name, trained, tmp_path):
    run = shutil.copytree(trained(name), tmp_path / "run")
    (run / "run_script.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    pairs = write_pairs(tmp_path)
    out = tmp_path / "out"
    for words in (
        ["sample", run],
        ["export", run, out],
        ["compress", run, pairs, out],
        ["decompress", run, Path(__file__).parent / "fixtures/released/empty.elz", out],
        ["finetune", "sft", run, pairs, "--out", out],
        ["finetune", "grpo", run, pairs, "--out", out],
        ["finetune", "eval", run, pairs],
        ["bench", "sample", "--run", run],
        ["bench", "eval", run],
        ["bench", "quant", run],
    ):
        output = refusal(*words)
        assert "add --run-script" in output and f"runs the code in {run / 'run_script.py'}" in output
    assert not out.exists() and not (tmp_path / "ran").exists()
    assert "damaged" not in succeeds("report", run, "--out", tmp_path / "report.html")
    assert "cannot drive it" in refusal("sample", run, "--run-script")


def test_a_kept_script_that_was_changed_or_lost_is_named(trained, tmp_path):
    run = shutil.copytree(trained("activation"), tmp_path / "run")
    (run / "run_script.py").write_text(edited_source(edits.SWIGLU), "utf-8")
    assert "does not compute the model beside it" in refusal("sample", run, "--run-script")
    (run / "run_script.py").write_text("def (")
    assert "cannot be loaded: SyntaxError" in refusal("sample", run, "--run-script")
    (run / "run_script.py").unlink()
    assert "ARTIFACT=" in refusal("sample", run, "--run-script")


@pytest.mark.parametrize("name", slow_but("conv"))
def test_samples_are_those_of_the_full_pass(name, trained):
    model = open_run(trained(name), run_script=True).model
    prompts = [[1, 7, 9, 200, 31], [1], [1, 5, 6], [1]]
    expected = []
    for prompt in prompts:
        row = list(prompt)
        for _ in range(14):
            row.append(int(logits_of(model, row, 2)[-1].argmax()))
        expected.append(row[len(prompt) :])
    assert generate(model, prompts, 14, loops=2, sampling=GREEDY) == expected
    assert generate(model, prompts[:1], 14, loops=2, sampling=Sampling(0, lookahead=3)) == expected[:1]

    tokens = torch.tensor([[0, 0, 1, 9, 4, 8], [1, 3, 3, 7, 2, 6]])
    cache = kvcache.open_cache(model)
    cache.feed(tokens[:, :-1], tokens[:, :-1] > 0)
    found = model.logits(cache.feed(tokens[:, -1:])[:, 0], tokens[:, -1])
    expected = torch.stack([logits_of(model, row[row > 0].tolist())[-1] for row in tokens])
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)

    output = succeeds("sample", trained(name), "--run-script", "--samples", 65, "--max-tokens", 2)
    assert output.count("note: the cache cannot serve") == (name in UNCACHED)


def test_a_table_of_positions_slides_where_it_ends(tmp_path):
    edit = {
        edits.MODEL_INIT: edits.MODEL_INIT + lines("self.positions = nn.Embedding(shape.train_seq_len, dim)"),
        edits.LOOKUP: edits.LOOKUP + lines("x = x + self.positions(torch.arange(tokens.size(1)))"),
    }
    script = edited_script(tmp_path, edit)
    model = script.new_model(script.load_config({"PRESET": "tiny", "TRAIN_SEQ_LEN": "8", "ZERO_INIT": "0"}))
    tokens = torch.arange(12)[None]
    cache = kvcache.open_cache(model)
    hidden = torch.cat([cache.feed(part) for part in tokens.split([6, 5, 1], 1)], 1)
    expected = [model(tokens[:, max(end - 8, 0) : end])[:, -1] for end in range(1, 13)]
    torch.testing.assert_close(hidden, torch.stack(expected, 1), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", slow_but("conv"))
def test_compression_charges_the_runs_own_score_and_restores_the_text(name, trained, tmp_path):
    run = open_run(trained(name), run_script=True)
    tokens = run.tokenizer.stream([TEXT])[:90]
    expected = run.script.headline_nats(run.model, run.cfg, run.tokenizer, tokens, elt.World(), elt.Log())[0]
    nats = []

    def charge(probs):
        token = int(tokens[len(nats) + 1])
        nats.append(-np.log(probs[token]))
        return token

    codec.replay(run, len(tokens) - 1, charge)
    np.testing.assert_allclose(nats, expected, atol=1e-3)
    (tmp_path / "text").write_text(TEXT[:50], "utf-8")
    output = succeeds("compress", run.folder, tmp_path / "text", tmp_path / "code", "--run-script")
    succeeds("decompress", run.folder, tmp_path / "code", tmp_path / "again", "--run-script")
    assert (tmp_path / "again").read_text("utf-8") == TEXT[:50]
    assert output.count("which is slower") == (name == "new context")


@pytest.mark.parametrize("name", slow_but("conv"))
def test_fine_tuning_trains_the_runs_own_model_and_keeps_its_script(name, trained, tmp_path):
    pairs = write_pairs(tmp_path)
    options = "--run-script", "--steps", 1, "--batch", 2, "--lr-scale", 0.001, "--set", "CALIBRATION_TOKENS=32"
    succeeds("finetune", "sft", trained(name), pairs, "--val", pairs, "--out", tmp_path / "sft", *options)
    succeeds("finetune", "grpo", tmp_path / "sft", pairs, "--max-tokens", 3, "--out", tmp_path / "grpo", *options)
    assert (tmp_path / "grpo/run_script.py").read_text("utf-8") == edited_source(EDITS[name])
    assert "--run-script" in refusal("sample", tmp_path / "grpo")
    before, after = (open_run(folder, run_script=True).model for folder in (trained(name), tmp_path / "grpo"))
    torch.testing.assert_close(logits_of(after, [1, 7, 9]), logits_of(before, [1, 7, 9]), atol=0.05, rtol=0)
    assert "accuracy" in succeeds("finetune", "eval", tmp_path / "grpo", pairs, "--max-tokens", 3, "--run-script")


@pytest.mark.slow
@pytest.mark.parametrize("name", EDITS)
def test_the_export_holds_the_runs_own_model(name, trained, tmp_path):
    pytest.importorskip("transformers")
    from eltkit.export.check import load_folder

    succeeds("export", trained(name), tmp_path / "model", "--run-script")
    model = open_run(trained(name), run_script=True).model
    exported = load_folder(tmp_path / "model")
    assert exported.config.rereads == (name in UNCACHED)
    prompts = torch.tensor([[0, 0, 1, 9], [1, 3, 3, 7]])
    options = dict(max_new_tokens=5, eos_token_id=None, output_logits=True, return_dict_in_generate=True)
    written = exported.generate(prompts, attention_mask=prompts > 0, **options)
    for row, padding in enumerate([2, 0]):
        expected = logits_of(model, written.sequences[row, padding:-1].tolist())[-5:]
        torch.testing.assert_close(torch.stack(written.logits)[:, row], expected, atol=1e-4, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("statement", "cause"),
    [("GAIN = [1.0]\nGAIN.append(50.0)", "logits are off by"), ("Tape = GAIN = [50.0]", "Tape has a meaning in")],
)
def test_an_export_that_would_be_wrong_does_not_appear(statement, cause, tmp_path, data):
    pytest.importorskip("transformers")
    edit = {
        "class Block(nn.Module):": f"{statement}\nclass Block(nn.Module):",
        edits.MLP_END: lines("return GAIN[-1] * self.down(hidden * hidden)"),
    }
    script = edited_script(tmp_path, edit)
    script.run(small_env(tmp_path / "run", data, ZERO_INIT=0), script.World())
    assert cause in refusal("export", tmp_path / "run", tmp_path / "out/model", "--run-script")
    assert not list(tmp_path.glob("out/*"))


@pytest.mark.slow
def test_the_benchmarks_measure_the_runs_own_model(trained, data):
    run = trained("conv")
    assert "100.0%" in succeeds("bench", "sample", "--run", run, "--tokens", 4, "--batch", 2, "--run-script")
    output = succeeds("bench", "eval", run, "--lengths", 16, "--stride", 8, "--targets", 300, "--run-script")
    assert f"{read_json(run / 'result.json')['nn_bpb']:.4f}" in output
    assert "fisher / rowwise" in succeeds("bench", "quant", run, "--bits", 8, "--tokens", 64, "--run-script")
    mixer = "bench", "mixer", "gain", "--run", run, "--data", data, "--max-bytes", 1300
    assert "--run-script" in refusal(*mixer) and "network" in succeeds(*mixer, "--run-script")


# ---- Records ----


def record_words(edit, name, data, *settings):
    Path("mine.py").write_text(edited_source(edit), "utf-8")
    knobs = [f"{knob}={value}" for knob, value in SMALL.items() if knob != "VAL_MAX_TOKENS"]
    words = "tiny", "SCRIPT=mine.py", f"DATA_PATH={data}", *knobs, *settings
    return "record", *words, "--seeds", 1, "--out", f"records/{name}"


@pytest.mark.slow
@pytest.mark.parametrize("name", ["conv", "swiglu", "activation", "moe", "nn_linear"])
def test_an_edited_record_is_ranked_verified_and_reproduced(name, data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(RELEASED / "record", "records/released")
    succeeds(*record_words(EDITS[name], name, data, *["SWIGLU=1"] * (name == "swiglu")))
    board = Path("records/README.md").read_text("utf-8")
    assert "(released/README.md) |" in board and f"({name}/README.md) |" in board
    record = Path("records", name)
    assert "FAIL  causality: not checked" in refusal("verify", record, "--data", data)
    assert "0 failed, 0 skipped" in succeeds("verify", record, "--data", data, "--run-script")
    assert "--run-script" in refusal("reproduce", record, "--data", data)
    assert "byte for byte" in succeeds("reproduce", record, "--data", data, "--run-script")
    assert Path("mine.py").read_bytes() == open_run(record, run_script=True).script.SCRIPT


@pytest.mark.slow
def test_a_leak_is_not_recorded_and_fails_verify_where_its_proof_was_cut_out(data, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    leak = edits.convolution(2, 1)
    refusal(*record_words(leak, "leak", data))
    assert "not causal" in capfd.readouterr().err and not Path("records/leak").exists()
    unproved = {"    if probe.drift(model) == 0:\n": "    if True:\n", "    prove_network_pass(model, cfg)\n": ""}
    succeeds(*record_words(leak | unproved, "leak", data))
    assert "FAIL  causality: the model is not causal" in refusal("verify", "records/leak", "--run-script")


def test_a_record_takes_the_knobs_of_the_script_that_is_named(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("train_elt.py").write_text(edited_source(edits.SWIGLU), "utf-8")
    assert "say which to run" in refusal("record", "tiny")
    assert "is no file" in refusal("record", "tiny", "SCRIPT=other.py")
    assert "SWIGLOO is no KNOB" in refusal("record", "tiny", "SCRIPT=train_elt.py", "SWIGLOO=1")
    _, settings = recorder.script_and_settings(["swiglu=0", "SCRIPT=train_elt.py", "ITERATIONS=3"])
    assert settings == {"SWIGLU": "0", "ITERATIONS": "3"}


# ---- Version 0.1.0 ----


def released_record(folder, source):
    """The released record, with another train_elt.py."""
    record = shutil.copytree(RELEASED / "record", folder / "records" / "old")
    (record / "train_elt.py").write_bytes(source)
    submission = read_json(record / "submission.json")
    submission["sha256"]["train_elt.py"] = hashlib.sha256(source).hexdigest()
    elt.write_json(record / "submission.json", submission)
    return record


def test_an_edited_record_of_the_first_release_is_not_opened_passed_or_ranked(tmp_path):
    record = released_record(tmp_path, b"class Model: ...")
    for flag in [], ["--run-script"]:
        output = refusal("sample", record, *flag)
        assert "edited script of version 0.1.0" in output and "ARTIFACT=" in output
    for flag in [], ["--no-score"]:
        output = refusal("verify", record, *flag)
        assert "FAIL  causality: not checked" in output and "--run-script" in output and "1 failed" in output
    succeeds("record", "--leaderboard", record.parent)
    ranked, unranked = (record.parent / "README.md").read_text("utf-8").split("## Not ranked")
    assert "(old/README.md)" in unranked and "(old/README.md)" not in ranked


NAME_THE_LOADER = b"""
def is_loader(value):
    return hasattr(value, "__code__") and "the artifact is damaged: a weight is not finite" in value.__code__.co_consts
load_model = next(filter(is_loader, list(globals().values())))
"""


def test_the_proof_reaches_a_leak_in_a_script_of_the_first_release(tmp_path):
    """The fixture has that script only in its packed form, where functions have lost their names."""
    unpacked = {}
    exec((RELEASED / "record/train_gpt.py").read_bytes().replace(b"\nexec(", b"\nsource=("), unpacked)
    source = unpacked["source"] + NAME_THE_LOADER
    assert "ok    causality" in succeeds("verify", released_record(tmp_path / "a", source), "--run-script")
    leaky = re.sub(rb"\w+\.leaky_relu\(", b"(lambda x,slope:x+x.roll(-1,1))(", source)
    output = refusal("verify", released_record(tmp_path / "b", leaky), "--run-script")
    assert "FAIL  causality: the model is not causal" in output


def test_a_run_of_the_first_release_with_a_changed_script_is_held_to_its_scores(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASED, tmp_path / "released"))
    sample = "sample", "finished", "--max-tokens", 1
    result = read_json(Path("finished/result.json")) | {"bytes_code": 184_897}
    elt.write_json(Path("finished/result.json"), result)
    assert "warning" not in succeeds(*sample)
    result["anytime"]["3"]["bpb"] -= 0.1
    elt.write_json(Path("finished/result.json"), result)
    assert "scores +0.1000 bpb" in refusal(*sample)
    shutil.rmtree("data")
    assert "its scores cannot be checked" in succeeds(*sample)


def test_an_edit_of_the_installed_script_does_not_open_a_model_of_the_first_release(monkeypatch):
    monkeypatch.setattr(elt, "fingerprint", elt.fingerprint.__wrapped__)
    monkeypatch.setattr(elt.Block, "mlp", lambda block, x: block.down(block.up(x).sin()))
    assert "the installed script has been edited" in refusal("sample", RELEASED / "finished")


def test_a_model_of_the_first_release_opens_once_a_ported_script_has_scored_it(tmp_path):
    script = edited_script(tmp_path, edits.ACTIVATION)
    knobs = dict(PRESET="tiny", DATA_PATH=RELEASED / "data", ARTIFACT=RELEASED / "record/model.elt", PPM_ENABLED=0)
    script.run({name: str(value) for name, value in knobs.items()} | {"OUT_DIR": str(tmp_path / "run")}, script.World())
    assert "add --run-script" in refusal("sample", tmp_path / "run")
    assert open_run(tmp_path / "run", run_script=True).script.SCRIPT == script.SCRIPT


def test_comments_do_not_make_a_model_an_edited_one():
    source = b"class Model:\n    size = 1\n"
    commented = b"import os\n\nclass Model:  # mine\r\n\r\n    # why\r\n    size = 1\r\n"
    assert released.model_digest(commented) == released.model_digest(source)
    assert released.model_digest(source.replace(b"1", b"2")) != released.model_digest(source)
