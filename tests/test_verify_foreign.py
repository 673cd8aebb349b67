"""`elt verify` on made-up records in the formats of other projects."""

import json
import os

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


def log(val_bpb, eval_ms=900, code="Code size: 5 bytes", total=9000, targets=40540160):
    return (
        f"val_tokens: {targets}\nstep:9/9 val_bpb:1.1500 train_time:590000ms step_avg:80ms\n"
        f"pre-quantization post-ema val_bpb:1.1600\n{code}\nTotal submission size: {total} bytes\n"
        f"final val_bpb:{val_bpb} eval_time:{eval_ms}ms\n"
    )


def seeds(*scores, **more):
    return {"val_bpb": 1.2001, "seed_results": dict(enumerate(scores, 1)), **more}


@pytest.fixture
def verify(tmp_path, capsys):
    """Write a record with a script of five bytes, and give its status and all that is printed."""

    def run(claims, files, track="track_10min_16mb"):
        folder = tmp_path / track / "record"
        named = {"submission.json": json.dumps(claims), "train_gpt.py": "pass\n", **files}
        for name, content in named.items():
            if content is not None:
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        status = dispatch(["verify", str(folder)])
        return status, "".join(capsys.readouterr())

    return run


ONE = {"val_bpb": 1.2001}
PACKED_CODE = "Code size (uncompressed): {} bytes\nCode size (compressed): 2 bytes"
SOUND = {
    "scored again": (seeds(1.2001), {"train_seed1.log": log(1.2044), "again/seed1.log": log(1.2001)}),
    "quoted": ({"val_bpb": "1.2001", "bytes_total": "9,000", "bytes_code": "5"}, {"train.log": log(1.2001)}),
    "unknown sizes": (ONE | {"bytes_total": "TBD", "bytes_code": None}, {"train.log": log(1.2001)}),
    "round size": (ONE | {"bytes_total": 15_900_000}, {"train.log": log(1.2001, total=15_930_000)}),
    "unnamed logs": (seeds(1.2, 1.2002), {"logs/a.txt": log("1.2000"), "logs/b.txt": log(1.2002)}),
    "listed seeds": (ONE | {"seeds": [{"seed": 1, "val_bpb": 1.2001}]}, {"seed_1.out": log(1.2001)}),
    "mean of logs": (ONE, {"a.log": log(1.1991), "copy.log": log(1.1991), "b.log": log(1.2011)}),
    "slow ablation": (ONE, {"train.log": log(1.2001), "ablation.log": log(1.3001, 5_000_000)}),
    "spread of rounded scores": (
        seeds(1.19974, 1.20046, val_bpb_std=0.00056569),
        {"seed1.log": log(1.19974), "seed2.log": log(1.20046)},
    ),
    "largest size for all": (
        seeds(*[{"val_bpb": 1.2001, "bytes": 9000}] * 2),
        {"seed1.log": log(1.2001), "seed2.log": log(1.2001, total=8000)},
    ),
    "own key": (ONE, {"train.log": log(1.3001) + "ppm mix_bpb=1.200112\n"}),
    "saved on Windows": (
        ONE,
        {"train.log": log(1.2001).replace("\n", "\r\n").encode("utf-16"), "train_gpt.py": "pass\r\n"},
    ),
    "other names": (
        None,
        {"submission.json": None, "submission_a.json": json.dumps(ONE), "train_gpt.py": None, "train_a.py": "pass\n"}
        | {"a_log.txt": log(1.2001)},
    ),
    "packed script, edited": (ONE, {"train.log": log(1.2001, code=PACKED_CODE.format(3))}),
}
UNSOUND = {
    "slow": (ONE, {"train_v0.txt": log(1.2001, 5_000_000)}, "eval_seconds"),
    "slow when scored again": (
        seeds(1.2001),
        {"train_seed1.log": log(1.2044), "again/seed1.log": log(1.2001, 700_000)},
        "eval_seconds",
    ),
    "slow in seconds": (ONE, {"train.log": log(1.2001) + "total_eval_time:700.5s"}, "eval_seconds"),
    "slow by its own word": (ONE | {"train_time_seconds": 700}, {"train.log": log(1.2001)}, "train_seconds"),
    "no log": (ONE | {"bytes_total": 9000}, {}, "headline: no log"),
    "no score": ({"val_bpb": "pending"}, {"train.log": log(1.2001)}, "headline: the submission states no"),
    "huge exponent": ({"val_bpb": "1e999999999"}, {"train.log": log(1.2001)}, "headline: the submission states no"),
    "score during training": ({"val_bpb": 1.15}, {"train.log": log(1.2001)}, "headline"),
    "score before quantization": ({"val_bpb": 1.16}, {"train.log": log(1.2001)}, "headline"),
    "digits dropped": ({"val_bpb": 1.2}, {"train.log": log(1.2401)}, "headline"),
    "seed with no log": (seeds(1.2, 1.2002), {"train_seed1.log": log("1.2000")}, "seed 2 log"),
    "another seed's score": (seeds(1.2001, 1.2001), {"seed1.log": log(1.2001), "seed2.log": log(1.3)}, "seed 2 log"),
    "size understated": (ONE | {"bytes_total": 8999}, {"train.log": log(1.2001)}, "summary"),
    "subset": (ONE, {"train.log": log(1.2001, targets=524288)}, "coverage"),
    "no script": (ONE, {"train.log": log(1.2001), "train_gpt.py": None}, "script"),
    "edit passes the cap": (ONE, {"train.log": log(1.2001, code=PACKED_CODE.format(3), total=15_999_999)}, "script"),
}


@pytest.mark.parametrize("case", SOUND)
def test_the_forms_that_sound_records_take_pass(verify, case):
    status, output = verify(*SOUND[case])
    assert status == 0 and "ok    headline" in output and "ok    script" in output, output


@pytest.mark.parametrize("case", UNSOUND)
def test_what_the_logs_do_not_bear_out_fails(verify, case):
    claims, files, check = UNSOUND[case]
    status, output = verify(claims, files)
    assert status == 1 and f"FAIL  {check}" in output and "wrong form" not in output, output


def test_a_caseops_record_gets_every_check(verify):
    caseops = log(1.2001, code=PACKED_CODE.format(5), targets=47851520)
    status, output = verify(seeds(1.2001), {"train_seed1.log": caseops})
    assert status == 0 and "whole split under sp8192 with CaseOps" in output and "0 failed, 1 skipped" in output


def test_a_non_record_track_has_no_time_limit(verify):
    assert verify(ONE, {"train.log": log(1.2001, 5_000_000)}, "track_non_record_16mb")[0] == 0


@pytest.mark.parametrize("name", ["submission.json", "train_seed1.log", "train_gpt.py"])
def test_a_huge_file_is_refused_unread(record, capsys, name):
    os.truncate(record / name, 10**11)
    assert dispatch(["verify", str(record)]) == 1
    assert "the limit for such a file is 100,000,000" in "".join(capsys.readouterr())
