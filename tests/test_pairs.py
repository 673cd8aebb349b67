"""Canonical pairs: the table against the tokenizer itself, and the scores that it gives."""

import math
import shutil

import numpy as np
import pytest
import torch
from harness import metrics, read_json, run_small
from support import random_model, run_tiny, write_shard
from torch.testing import assert_close

import train_elt as elt
from eltkit.runs import open_run


@pytest.fixture(scope="module")
def tokenizer(data):
    return elt.read_tokenizer(data / "tokenizer.model")


def test_the_table_is_what_encoding_every_pair_gives(tokenizer):
    sp = tokenizer.processor
    merged = [token for token in range(tokenizer.size) if tokenizer.pieces[token] and not sp.is_byte(token)]
    pairs = [[left, right] for left in merged for right in merged]
    encoded = tokenizer.encode([tokenizer.decode(pair).decode() for pair in pairs])
    expected = np.zeros_like(tokenizer.forbidden_pairs)
    for pair, tokens in zip(pairs, encoded, strict=True):
        expected[tuple(pair)] = tokens != pair
    assert expected.sum() > 100 and np.array_equal(tokenizer.forbidden_pairs, expected)


@pytest.mark.parametrize("caseops", [False, True])
def test_no_text_holds_a_forbidden_pair(caseops):
    train, other = elt.demo_documents(200_000)
    tokenizer = elt.train_tokenizer(train[::3], 1000, caseops)
    tokens = tokenizer.stream([*train, *other, "aaaaaaa" + " " * 37 + "=" * 41 + f"s{elt.SPACE_MARK}elf"])
    assert tokenizer.forbidden_pairs.any() and not tokenizer.forbidden_pairs[tokens[:-1], tokens[1:]].any()


def test_a_forbidden_logit_loses_twelve_and_needs_the_tokens(tokenizer):
    plain, masked = (random_model(vocab_size=tokenizer.size, canonical_pairs=on) for on in (False, True))
    masked.use_tokenizer(tokenizer)
    tokens = torch.arange(260, 400)[None]
    expected = plain.logits(plain(tokens)) - 12 * torch.from_numpy(tokenizer.forbidden_pairs[260:400])
    assert_close(masked.logits(masked(tokens), tokens), expected)
    with pytest.raises(ValueError, match=r"logits\(hidden, tokens\)"):
        masked.logits(masked(tokens))


def test_training_with_the_table_lowers_the_loss_and_the_artifact_remembers_it(tmp_path, data):
    plain, masked = (run_small(tmp_path / str(on), data, CANONICAL_PAIRS=on) for on in (0, 1))
    first_losses = [metrics(tmp_path / name, "step")[0]["terms"]["teacher"] for name in "01"]
    assert first_losses[1] < first_losses[0] and masked["val_bpb"] < plain["val_bpb"]
    assert run_small(tmp_path / "again", data, ARTIFACT=tmp_path / "1/model.elt")["val_bpb"] == masked["val_bpb"]


def test_a_stored_model_scores_as_before_under_any_preset_unless_the_table_is_asked_for(tmp_path, tiny_run, data):
    stored = dict(ARTIFACT=tiny_run / "model.elt", PPM_ENABLED=0)
    before = read_json(tiny_run / "result.json")["nn_bpb"]
    env = {name: str(value) for name, value in dict(stored, OUT_DIR=tmp_path / "demo", DATA_PATH=data).items()}
    assert elt.run(env | {"PRESET": "demo"}, elt.World())["nn_bpb"] == pytest.approx(before)
    assert run_tiny(tmp_path / "asked", data, **stored, CANONICAL_PAIRS=1)["nn_bpb"] < before - 1e-3
    assert open_run(tmp_path / "asked").model.forbidden.any()


def test_a_stream_of_forbidden_pairs_has_a_finite_score_and_turns_the_table_off_in_training(tmp_path, data, tokenizer):
    folder, forbidden = shutil.copytree(data, tmp_path / "data"), np.argwhere(tokenizer.forbidden_pairs).ravel()
    run_small(tmp_path / "plain", data, CANONICAL_PAIRS=1, PPM_ENABLED=1)
    run = open_run(tmp_path / "plain")
    nats = elt.headline_nats(run.model, run.cfg, tokenizer, forbidden[:300], elt.World(), elt.Log())
    assert math.log(400) < nats.headline.mean() < 20
    write_shard(folder / "demo_train_000000.bin", forbidden)
    assert not run_small(tmp_path / "trained", folder, CANONICAL_PAIRS=1)["config"]["canonical_pairs"]
    assert "CANONICAL_PAIRS is off" in (tmp_path / "trained/train.log").read_text()
