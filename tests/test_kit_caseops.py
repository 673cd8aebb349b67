"""Preparing, sampling, compressing and fine-tuning under CaseOps and canonical pairs."""

import dataclasses
import json
import math

import pytest
from support import run_tiny
from test_prepare import command, json_lines, prepare, prose, read_back

import train_elt as elt
from eltkit import sample
from eltkit.artifact import model_byte_breakdown
from eltkit.cli import dispatch
from eltkit.finetune.reward import Problem, Reward
from eltkit.finetune.sft import encode_pairs
from eltkit.prepare import shards
from eltkit.runs import open_run, read_runs

AWKWARD = f"McDonald's USAs DON'T ÉCOLE I, a literal {elt.TITLE}marker and {elt.LITERAL * 3}More\u2581{elt.ALLCAPS}"
TEXTS = [f"{prose(seed).title()} {prose(-seed)} {prose(seed, 9).upper()} {AWKWARD}" for seed in range(30)]
KNOBS = dict(CANONICAL_PAIRS=1, LANE_START=2, INPUT_SMEAR=1, TTT_LORA_RANK=4, ITERATIONS=4, VOCAB_SIZE=0)


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    files = {"a.jsonl": json_lines(TEXTS)}
    return prepare(tmp_path_factory.mktemp("caseops"), files, "--caseops", "--vocab-size", 400)


@pytest.fixture(scope="module")
def run(tmp_path_factory, prepared):
    folder = tmp_path_factory.mktemp("caseops") / "run"
    run_tiny(folder, prepared, **KNOBS)
    return open_run(folder)


def test_prepared_text_comes_back_and_a_run_counts_its_bytes(prepared, run):
    train, val = read_back(prepared)
    assert sorted(train + val) == sorted(TEXTS)
    assert run.tokenizer.folds_case and run.cfg.canonical_pairs
    assert not any(piece != piece.lower() for piece in run.tokenizer.pieces if len(piece) > 1)
    assert read_runs(run.folder)[0].figures["val_bytes"] == len("".join(val).encode())


def test_a_given_tokenizer_decides_whether_case_is_folded(prepared, data, tmp_path, capsys):
    files = {"a.jsonl": json_lines(TEXTS)}
    assert dispatch(command(tmp_path, files, ["--caseops", "--tokenizer", data / "tokenizer.model"])) == 1
    assert "no markers for --caseops" in capsys.readouterr().err
    again = prepare(tmp_path, files, "--tokenizer", prepared / "tokenizer.model")
    assert (again / "text_val_000000.bin").read_bytes() == (prepared / "text_val_000000.bin").read_bytes()
    assert "lossy" not in capsys.readouterr().err


def test_caseops_fits_the_smallest_vocabulary(tmp_path):
    out = prepare(tmp_path, {"a.jsonl": json_lines(TEXTS)}, "--caseops", "--vocab-size", 270)
    assert sorted(sum(read_back(out), [])) == sorted(TEXTS)


def test_cutting_a_long_text_changes_no_fold_and_between_words_no_token(run, monkeypatch):
    monkeypatch.setattr(shards, "PART_CHARS", 20)
    unspaced = "ABCDEFGabcdefg-" * 9 + "X" * 70 + "y,Z" + "Q" * 50
    for text in TEXTS[0], unspaced:
        parts = list(shards.parts(text, folds_case=True))
        assert len(parts) > 5 and "".join(map(elt.fold_case, parts)) == elt.fold_case(text)
    parts = list(shards.parts(prose(0), folds_case=True))
    assert sum(run.tokenizer.encode(parts), []) == run.tokenizer.encode([prose(0)])[0]


@pytest.mark.parametrize(("prompt", "rest"), [("", AWKWARD), ("The NA", "SA is"), ("Mc", "Donald"), ("A", "pple")])
def test_sampled_text_has_its_capitals(run, monkeypatch, prompt, rest):
    folded_rest = elt.fold_case(prompt + rest).removeprefix(elt.fold_case(prompt))
    tokens = run.tokenizer.processor.encode(folded_rest) if prompt else run.tokenizer.encode([rest])[0]
    monkeypatch.setattr(sample, "stream_tokens", lambda *_, **__: ({0: token} for token in tokens))
    assert sample.complete(run, [prompt]) == [rest]


def test_compression_restores_the_text_at_the_score_without_lora(run, tmp_path, capsys):
    pytest.importorskip("tqdm")
    from eltkit.codec import HEADER_BYTES

    text, packed, back = (tmp_path / name for name in ("a.txt", "a.elz", "back.txt"))
    text.write_bytes(TEXTS[0].encode())
    assert dispatch(["compress", str(run.folder), str(text), str(packed)]) == 0
    assert "files leave test-time training out" in capsys.readouterr().err
    assert dispatch(["decompress", str(run.folder), str(packed), str(back)]) == 0
    assert back.read_bytes() == text.read_bytes()
    cfg = dataclasses.replace(run.cfg, ttt_enabled=False)
    nats = elt.headline_nats(run.model, cfg, run.tokenizer, run.tokenizer.stream(TEXTS[:1]), elt.World(), elt.Log())
    assert packed.stat().st_size - HEADER_BYTES == pytest.approx(nats.headline.sum() / math.log(2) / 8, abs=8)


@pytest.mark.parametrize(
    ("prompt", "response"),
    [("Name:", " McDonald"), ("Z", "Z"), ("ZZ", "ZQ"), ("ZZ", "zq"), ("ZZ", "Zq"), ("zz", "ZQ"), ("a ", AWKWARD)],
)
def test_a_response_is_spelt_and_rewarded_as_it_was_written(run, prompt, response):
    [example] = encode_pairs(run.tokenizer, [(prompt, response)])
    assert run.tokenizer.decode(example.prompt + example.response).decode() == prompt + response
    for answer, correct in (response, 1), (response.swapcase(), 0):
        mark = Reward(max_tokens=999).mark(run.tokenizer, Problem("", prompt, answer, {}), example.response)
        assert mark.correct == correct


@pytest.mark.parametrize(("prompt", "response", "stays"), [("a small", " model", True), ("a small ", "model", False)])
def test_canonical_pairs_are_given_up_for_prompts_that_end_within_a_token(run, tmp_path, prompt, response, stays):
    pairs = tmp_path / "pairs.jsonl"
    pairs.write_text(json.dumps({"prompt": prompt, "response": response}))
    options = "--steps", 12, "--batch", 1, "--lr-scale", 2, "--set", "CALIBRATION_TOKENS=64", "--out", tmp_path / "sft"
    assert dispatch(["finetune", "sft", *map(str, [run.folder, pairs, *options])]) == 0
    tuned = open_run(tmp_path / "sft")
    assert tuned.model.shape.canonical_pairs == stays
    assert ("CANONICAL_PAIRS is turned off" in (tuned.folder / "train.log").read_text()) != stays
    assert sample.complete(tuned, [prompt], 9, sampling=sample.GREEDY) == [response]
    assert elt.layout_of(tuned.model).items() <= read_runs(tuned.folder)[0].figures.items()


def test_the_report_divides_a_model_with_lanes_and_a_smear_gate(run):
    pytest.importorskip("jinja2")
    from eltkit.report.history import model_parts

    parts = model_parts(read_runs(run.folder)[0])
    assert "MLP" in parts and parts == model_byte_breakdown((run.folder / "model.elt").read_bytes())
