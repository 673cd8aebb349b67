"""Test-time training for each document: against a plain loop, and the four conditions of a valid score."""

import itertools
import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from harness import flat, read_json, run_forked, run_small
from support import EVERY_PIECE, random_model, tiny_config

import train_elt as elt

V, BOS, CHUNK = 18, 1, 4
TOKENIZER = SimpleNamespace(pieces=[b"", b"", *(bytes([97 + i]) for i in range(V - 2))], bos_id=BOS)
LORA = dict(ttt_enabled=True, ttt_lora_rank=3, ttt_lora_alpha=6.0, ttt_lora_lr=0.01, ttt_chunk_size=CHUNK)
SMALL = LORA | dict(vocab_size=V, model_dim=16, rope_dims=4, l_max=2, train_seq_len=6, doc_attention=True)
SMALL |= dict(ttt_batch_size=2, ttt_piece_tokens=18, ppm_enabled=False, ppm_memory_mb=1)
RICH = EVERY_PIECE | dict(short_window=3, num_heads=4, num_kv_heads=2, lane_start=3, input_smear=True)


def text(*lengths, seed=0):
    rng = np.random.default_rng(seed)
    return np.concatenate([[BOS, *rng.integers(2, 6, length - 1)] for length in lengths]).astype("<u2")


def scorer(**knobs):
    cfg, model = tiny_config(**SMALL | knobs), random_model(**SMALL | knobs)
    if cfg.canonical_pairs:
        model.forbidden = torch.rand(V, V) < 0.2
    return lambda tokens: elt.headline_nats(model, cfg, TOKENIZER, tokens, elt.World(), elt.Log()).headline


@pytest.mark.parametrize("knobs", [{}, RICH, dict(ttt_batch_size=1), dict(ttt_chunk_size=1), dict(ttt_chunk_size=50)])
def test_at_rate_zero_it_is_the_network_alone(knobs):
    tokens = text(9, 1, 18, 4, 5, 13, 2, 17)
    model, row = random_model(**SMALL | knobs), torch.tensor(tokens[None].astype(int))
    expected = elt.token_nats(model.logits(model(row[:, :-1])), row[:, 1:])[0]
    assert scorer(**knobs, ttt_lora_lr=0.0)(tokens) == pytest.approx(expected.numpy(), abs=1e-4)


def test_it_equals_torchs_adamw_on_one_document_at_a_time():
    """Without attention no key is kept, so a plain pass over each chunk computes the same."""
    knobs = SMALL | dict(mlp_only_layers=(0, 1, 2), ttt_weight_decay=5.0, ttt_beta2=0.9)
    cfg, model, tokens = tiny_config(**knobs), random_model(**knobs), text(14, 7, 11, 3)
    expected = []
    for start, stop in itertools.pairwise([0, 14, 21, 32, len(tokens) - 1]):
        learner = elt.DocumentLearner(model, cfg)
        for adapter in learner.adapters:
            adapter.up = torch.zeros(1, 3, adapter.outputs, requires_grad=True)
        optimizer = torch.optim.AdamW([each.up for each in learner.adapters], 0.01, (0.0, 0.9), weight_decay=5.0)
        for at in range(start, stop, CHUNK):
            chunk = torch.tensor(tokens[None, at : min(at + CHUNK, stop) + 1].astype(int))
            inputs = torch.nn.functional.pad(chunk[:, :-1], (0, CHUNK + 1 - chunk.size(1)))
            nats = elt.token_nats(learner.model.logits(learner.model(inputs))[:, : chunk.size(1) - 1], chunk[:, 1:])
            expected += nats[0].tolist()
            optimizer.zero_grad()
            nats.sum().backward()
            optimizer.step()
    weights = flat(model.parameters())
    found = elt.headline_nats(model, cfg, TOKENIZER, tokens, elt.World(), elt.Log()).headline
    assert found == pytest.approx(expected, abs=1e-3) and torch.equal(flat(model.parameters()), weights)


def test_with_a_huge_rate_each_documents_first_chunk_scores_as_without_it():
    tokens = text(11, 9, 14)
    same = np.isclose(scorer(**RICH, ttt_lora_lr=1.0)(tokens), scorer(**RICH, ttt_lora_lr=0.0)(tokens), atol=1e-5)
    assert np.flatnonzero(same).tolist() == [start + i for start in (0, 11, 20) for i in range(CHUNK)]


@pytest.mark.parametrize("knobs", [{}, dict(ppm_enabled=True, cache_enabled=True, canonical_pairs=True)])
def test_every_possible_next_token_sums_to_one(knobs):
    score, prefix = scorer(**knobs), text(7, 23)
    assert sum(math.exp(-score(np.append(prefix, token))[-1]) for token in range(V)) == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize("kept", [3, 20, 37, 49])
def test_later_documents_move_no_earlier_loss_though_they_decide_the_rows(kept):
    score, tokens = scorer(**RICH), text(5, 45, 8)
    edited = np.concatenate([tokens[:kept], text(3, 31, 2, 19, seed=1)])
    assert score(edited)[: kept - 1] == pytest.approx(score(tokens)[: kept - 1], abs=1e-3)


def test_a_document_is_not_moved_by_the_one_before():
    score = scorer(**RICH)
    assert score(np.append(text(9), text(40, seed=2)))[9:] == pytest.approx(score(text(40, seed=2)), abs=1e-3)


def test_it_gains_on_a_long_document_and_never_on_random_tokens():
    repeating = np.resize([2, 3, 4, 5, 6, 7, 8], 200).astype("<u2")
    assert scorer(ttt_lora_lr=0.05)(repeating).sum() < 0.9 * scorer(ttt_lora_lr=0.0)(repeating).sum()
    noise = np.random.default_rng(0).integers(V, size=601).astype("<u2")
    assert scorer(ttt_batch_size=16)(noise).sum() > 600 * math.log(V) - 10


@pytest.mark.parametrize("ranks", [1, 3, 8])
def test_ranks_share_every_target_once_and_the_work_evenly(ranks):
    lengths = np.random.default_rng(0).lognormal(5.5, 1.1, 2000).astype(int) + 1
    tokens, cfg = text(*lengths), tiny_config(**SMALL | dict(ttt_chunk_size=48, ttt_batch_size=8))
    pieces = list(elt.document_pieces(tokens, BOS, 1536, 512))
    shares = [elt.lay_out(pieces, tokens, cfg, elt.World(rank, ranks)) for rank in range(ranks)]
    places = np.concatenate([rows.places[rows.places >= 0] for rows in shares])
    targets = np.concatenate([rows.targets[rows.places >= 0] for rows in shares])
    assert np.array_equal(np.sort(places), np.arange(len(tokens) - 1)) and np.array_equal(targets, tokens[places + 1])
    widths = [rows.tokens.shape[1] for rows in shares]
    assert max(widths) - min(widths) <= 48 and 8 * sum(widths) < 1.25 * len(tokens)


def test_a_rate_that_diverges_is_an_error():
    with pytest.raises(elt.UserError, match="TTT_LORA_LR"):
        scorer(ttt_lora_lr=1e30)(text(40))


@pytest.mark.parametrize("targets", [1500, 10], ids=["several rounds", "a rank with no document"])
def test_two_ranks_score_as_one(targets, tmp_path, data, tiny_run):
    env = dict(ARTIFACT=tiny_run / "model.elt", TTT_ENABLED=1, TTT_LORA_RANK=4, TTT_BATCH_SIZE=2, TTT_LORA_LR=3e-4)
    env |= dict(
        VAL_MAX_TOKENS=targets,
        TTT_PIECE_TOKENS=192,
        PPM_ENABLED=1,
        MODEL_DIM="",
        ROPE_DIMS="",
        MLP_MULT="",
        TRAIN_SEQ_LEN="",
    )
    one = run_small(tmp_path / "one", data, **env)
    ends, printed = run_forked(tmp_path / "two", data, 2, **env)
    assert ends == [0, 0], printed
    two = read_json(tmp_path / "two/result.json")
    assert (two["ttt_bpb"], two["val_bpb"]) == pytest.approx((one["ttt_bpb"], one["val_bpb"]), abs=1e-4)
    assert (one["ttt_bpb"] < one["nn_bpb"] - 1e-3) == (targets > 48)


def test_in_bfloat16_a_documents_place_in_its_row_does_not_show():
    cfg, model = tiny_config(**SMALL | dict(ttt_batch_size=1)), random_model(**SMALL)
    model.dtype = torch.bfloat16
    first, second = (np.append(text(9), text(length, seed=1)) for length in (3, 17))  # the longer one is read first
    nats = [elt.headline_nats(model, cfg, TOKENIZER, t, elt.World(), elt.Log()).headline[:8] for t in (first, second)]
    assert nats[0] == pytest.approx(nats[1], abs=1e-3)
