"""`elt verify` on made-up records in the formats of other projects."""

import json

import pytest

from eltkit.cli import dispatch

LOG = """val_tokens: 40540160
step:4000/20000 val_loss:2.9000 val_bpb:1.1000 train_time:510000ms step_avg:127.50ms
stopping_early: wallclock_cap train_time: 600040ms step: 4700/20000
pre-quantization post-ema val_loss:2.80000000 val_bpb:1.08700000 eval_time:7000ms
Code size: 16 bytes
Total submission size quantized+brotli: 15990001 bytes
quantized_sliding_window val_loss:2.79123456 val_bpb:{} eval_time:390000ms
"""
SCORES = {"1": 1.08012345, "2": 1.08212345}


@pytest.fixture(params=[("seed_results", "artifact_bytes"), ("seeds", "bytes")])
def record(request, tmp_path):
    results_key, size_key = request.param
    results = {seed: {"val_bpb": bpb, "val_loss": 2.7912, size_key: 15990001} for seed, bpb in SCORES.items()}
    (tmp_path / "submission.json").write_text(
        json.dumps({"val_bpb": 1.0811, "val_bpb_std": 0.0014, results_key: results})
    )
    (tmp_path / "train_gpt.py").write_text("open('ran', 'w')")
    for seed, bpb in SCORES.items():
        (tmp_path / f"train_seed{seed}.log").write_text(LOG.format(bpb))
    return tmp_path


def test_a_sound_record_passes_and_is_not_run(record, capsys, monkeypatch):
    monkeypatch.chdir(record)
    assert dispatch(["verify", ".", "--run-script"]) == 0
    assert "9 passed, 0 failed, 1 skipped" in capsys.readouterr().out and not (record / "ran").exists()


@pytest.mark.parametrize(
    ("name", "old", "new", "check"),
    [
        ("submission.json", "1.0811", "1.0791", "headline"),
        ("submission.json", "0.0014", "0.0004", "spread"),
        ("submission.json", "1.08012345", "1.08012245", "seed 1 log"),
        ("submission.json", "2.7912", "2.7902", "seed 1 log"),
        ("submission.json", "15990001", "15990000", "seed 1 log"),
        ("train_seed2.log", "15990001", "16000001", "bytes_total"),
        ("train_seed2.log", "600040ms", "601000ms", "train_seconds"),
        ("train_seed2.log", "390000ms", "600001ms", "eval_seconds"),
        ("train_gpt.py", "ran", "longer", "script"),
    ],
)
def test_each_figure_is_checked(record, capsys, name, old, new, check):
    (record / name).write_text((record / name).read_text().replace(old, new))
    assert dispatch(["verify", str(record)]) == 1
    assert f"FAIL  {check}" in capsys.readouterr().out


@pytest.mark.parametrize(("content", "cause"), [(None, "holds no"), ("{", "is no JSON"), ("[]", "no JSON object")])
def test_what_is_no_record_is_named(tmp_path, capsys, content, cause):
    if content:
        (tmp_path / "submission.json").write_text(content)
    assert dispatch(["verify", str(tmp_path)]) == 1
    assert cause in capsys.readouterr().err
