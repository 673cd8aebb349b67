"""The four conditions of a valid score, under every scorer, and what a run reports."""

import itertools
import math
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from harness import SMALL as SMALL_RUN
from harness import flat, quick_compiler, read_json
from support import random_model, run_tiny, tiny_config, write_shard

import train_elt as elt

# More tokens than the mixer has candidates, some of them prefixes of others, and two with no bytes.
PIECES = [b"", b"", b"a", b"ab", b" ", *(bytes(range(65 + 8 * i, 73 + 8 * i)) for i in range(13))]
TOKENIZER, V = SimpleNamespace(pieces=PIECES, bos_id=1), len(PIECES)
SMALL = dict(
    vocab_size=V, num_layers=1, model_dim=8, num_heads=1, num_kv_heads=1, rope_dims=4, loop_start=0, loop_end=0,
    l_max=2, short_layers=(), mlp_only_layers=(), train_seq_len=4, attn_window=0, eval_stride=0, doc_attention=False,
    ppm_enabled=False, cache_enabled=False, ttt_enabled=False, ppm_memory_mb=1, ttt_chunk_tokens=28, ttt_epochs=1,
    ttt_optimizer="sgd", ttt_lr=0.1, ngram_heads=(1, 1, 2),
)  # fmt: skip
SWITCHES = ("ppm_enabled", "cache_enabled", "ttt_enabled")
every_scorer = pytest.mark.parametrize(
    "switches",
    [dict(zip(SWITCHES, values, strict=True)) for values in itertools.product([False, True], repeat=3)],
    ids=lambda switches: "+".join(name.split("_")[0] for name, on in switches.items() if on) or "network",
)
PATTERN = np.resize([1, 2, 3, 4, 9, 2, 3, 7, 4, 2, 3, 4, 9, 5, 2, 3, 4, 9, 6, 2, 3, 8, 4], 100).astype("<u2")


def random_tokens(count, seed=0):
    return np.random.default_rng(seed).integers(V, size=count).astype("<u2")


def scorer(model=None, **knobs):
    """A function from tokens to the headline's nats for each target."""
    cfg, model = tiny_config(**SMALL | knobs), model or random_model(**SMALL | knobs)
    return lambda tokens: elt.headline_nats(model, cfg, TOKENIZER, tokens, elt.World(), elt.Log())[0]


def uniform_network():
    """The hardest test of a scorer on random tokens: nothing that it might steal is hidden by the network's loss."""
    model = random_model(**SMALL)
    model.embed.weight.mul_(1e-3)
    return model


def published_scorer(tokens):
    """The published mixture, as two losses: of all targets but the last, and of the last."""
    cfg, nats = tiny_config(**SMALL | dict(ppm_memory_mb=8)), np.full(len(tokens), math.log(V))
    sizes = np.array([len(PIECES[token]) for token in tokens])
    totals = [elt.spread_score(cfg, PIECES, sizes[1:n], tokens[1:n], nats[1:n])[0] for n in (-1, len(tokens))]
    return np.diff([0, *totals])


def total_probability(score, prefix):
    return sum(math.exp(-score(np.append(prefix, token))[-1]) for token in np.arange(V, dtype="<u2"))


def nats_saved_on_random_tokens(score):
    """A code saves more than 10 nats on at most one random text in e^10."""
    return 2000 * math.log(V) - score(random_tokens(2001)).sum()


@every_scorer
def test_every_possible_next_token_sums_to_one(switches):
    assert total_probability(scorer(**switches), PATTERN[:63]) == pytest.approx(1, abs=1e-5)


@every_scorer
def test_every_possible_next_token_sums_to_one_with_ngram_logits_recall_and_a_damped_pass(switches):
    score = scorer(**switches, ngram_logits=True, recall_after=0, overrun_step=0.5, eval_l=3)
    assert total_probability(score, PATTERN[:63]) == pytest.approx(1, abs=1e-5)


@every_scorer
@pytest.mark.parametrize("stride", [0, 3])
def test_later_tokens_never_change_an_earlier_loss(switches, stride):
    score = scorer(**switches, eval_stride=stride, ttt_chunk_tokens=20)
    nats = score(PATTERN[:70])
    for kept in 2, 33, 69:
        edited = score(np.append(PATTERN[:kept], (PATTERN[kept:70] + 1) % V))
        assert np.array_equal(edited[: kept - 1], nats[: kept - 1]) and edited[kept - 1] != nats[kept - 1]
    assert score(PATTERN[:50]) == pytest.approx(nats[:49], abs=1e-4)


@every_scorer
def test_random_tokens_never_compress(switches):
    score = scorer(uniform_network(), **switches, train_seq_len=16, ttt_chunk_tokens=400)
    assert nats_saved_on_random_tokens(score) < 10


def test_the_published_formula_fails_the_same_tests():
    assert total_probability(published_scorer, PATTERN[:63]) > 1.1
    assert nats_saved_on_random_tokens(published_scorer) > 10


@pytest.mark.parametrize("knobs", [*({name: True} for name in SWITCHES), dict(ttt_enabled=True, ttt_optimizer="adam")])
def test_each_scorer_gains_on_text_that_repeats(knobs):
    tokens = np.resize(PATTERN[1:23], 300)
    assert scorer(**knobs, ttt_lr=0.02)(tokens).sum() < 0.99 * scorer()(tokens).sum()


def test_a_neutral_mixer_equals_the_network():
    assert scorer(cache_enabled=True, cache_alpha=0.0)(PATTERN) == pytest.approx(scorer()(PATTERN), abs=1e-6)


@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
def test_with_a_huge_rate_the_first_chunk_scores_as_without_ttt(optimizer):
    model, chunk = random_model(**SMALL), 4 + 28  # a window and TTT_CHUNK_TOKENS
    weights = flat(model.parameters())
    taught, plain = (
        scorer(model, ttt_enabled=True, ttt_lr=10.0, ttt_optimizer=optimizer)(PATTERN),
        scorer(model)(PATTERN),
    )
    assert taught[:chunk] == pytest.approx(plain[:chunk], abs=1e-5) and abs(taught[chunk] - plain[chunk]) > 1e-3
    assert torch.equal(flat(model.parameters()), weights)


def test_divided_spans_keep_the_chunks_and_a_whole_window():
    whole = elt.Windows.plan(elt.load_config(dict(PRESET="golf", TTT_LORA_RANK="0")), 100_000)
    divided = whole.divided(4)
    assert [divided.first(4 * index) for index in range(6)] == [whole.first(index) for index in range(6)]
    assert divided.span - divided.stride == whole.attention


def test_ttt_that_diverges_is_an_error_and_not_a_score():
    with pytest.raises(elt.UserError, match="TTT_LR"):
        scorer(ttt_enabled=True, ppm_enabled=True, ttt_lr=1e38, ttt_epochs=3)(PATTERN)


@pytest.mark.parametrize("stride", [0, 1, 3, 4])
def test_each_target_is_scored_once_from_its_own_window(stride):
    model, span = random_model(**SMALL), 4 if stride else 4 * elt.CARRIED_WINDOWS
    tokens, step, expected = random_tokens(2 * span + 4), stride or span - 4, []
    for target in range(2 * span + 3):
        start = next(start for start in itertools.count(0, step) if target < start + span)
        hidden = model(torch.tensor(tokens[None, start : target + 1].astype(int)))[0, -1]
        expected.append(-model.logits(hidden).log_softmax(-1)[int(tokens[target + 1])].item())
    for count, batch in itertools.product([1, span - 1, span, span + 1, 2 * span + 3], [1, 16]):
        nats = scorer(model, eval_stride=stride, sliding_batch_seqs=batch)(tokens[: count + 1])
        assert nats == pytest.approx(expected[:count], abs=1e-4)


def test_with_one_layer_carried_keys_equal_a_stride_of_one():
    model = random_model(
        **SMALL | dict(l_max=1, smear_gate=False, token_shift=False, bigram_vocab_size=0, ngram_heads=())
    )
    assert scorer(model, l_max=1)(PATTERN) == pytest.approx(scorer(model, l_max=1, eval_stride=1)(PATTERN), abs=1e-4)


def test_the_padded_batches_of_a_compiled_model_score_the_same():
    model = random_model(**SMALL)
    expected, model.compiles = scorer(model)(PATTERN), True
    with quick_compiler():
        assert scorer(model, sliding_batch_seqs=24)(PATTERN) == pytest.approx(expected, abs=1e-4)


def test_editing_one_isolated_document_leaves_the_next_alone():
    score = scorer(doc_attention=True, smear_gate=True, bigram_vocab_size=64, token_shift=True)
    edited = np.concatenate([PATTERN[:1], PATTERN[22:0:-1], PATTERN[23:]])
    assert np.array_equal(score(edited)[23:], score(PATTERN)[23:])


def test_text_without_bos_scores_as_one_document():
    tokens = PATTERN[PATTERN != 1]
    assert scorer(doc_attention=True)(tokens) == pytest.approx(scorer(doc_attention=False)(tokens), abs=1e-5)


def test_anytime_metrics_follow_their_definitions():
    model, tokens = random_model(**SMALL), random_tokens(201)
    cfg = tiny_config(**SMALL | dict(eval_seq_len=200, anytime_max_tokens=0))
    tokenizer = SimpleNamespace(byte_counts=lambda tokens: np.full(len(tokens) - 1, 2))
    table = elt.Validation(
        cfg, elt.Corpus(tokenizer, None, elt.Stream(dict(val=tokens))), elt.World(), elt.Log()
    ).anytime(model)
    assert list(table) == [1, 2, 3]
    inputs, targets, rights, bpbs = (
        torch.tensor(tokens[None, :-1].astype(int)),
        torch.tensor(tokens[1:].astype(int)),
        [],
        [],
    )
    for loops, (_, reported) in table.items():
        logits = model.logits(model(inputs, loops, model.context(inputs, 200)))[0]
        predicted = torch.distributions.Categorical(logits=logits)
        rights.append(logits.argmax(-1) == targets)
        bpbs.append(-predicted.log_prob(targets).mean().item() / math.log(2) / 2)
        expected = dict(
            bpb=bpbs[-1], loop_gain=bpbs[0] - bpbs[-1], marginal_gain=bpbs[max(loops - 2, 0)] - bpbs[-1], tokens=200,
            accuracy=rights[-1].sum() / 200, self_correction_rate=(rights[-1] & ~rights[0]).sum() / 200,
            overthinking_rate=(rights[0] & ~rights[-1]).sum() / 200, entropy_nats=predicted.entropy().mean(),
        )  # fmt: skip
        assert {name: reported[name] for name in expected} == pytest.approx(
            {n: float(v) for n, v in expected.items()}, abs=1e-5
        )
        assert reported["tokens_per_second"] > 0 and reported["peak_memory_mb"] > 0


def test_a_runs_headline_covers_every_target_and_every_byte(tiny_run, data):
    result, nats = read_json(tiny_run / "result.json"), np.load(tiny_run / "nll.npy")
    tokens = np.asarray(elt.open_shard(data / "demo_val_000000.bin"))
    text = elt.Tokenizer((data / "tokenizer.model").read_bytes()).processor.decode(tokens.tolist())
    assert (result["val_tokens"], result["val_bytes"], result["val_subset"]) == (
        len(tokens) - 1,
        len(text.encode()),
        False,
    )
    assert len(nats) == result["val_tokens"] and result["val_loss"] == pytest.approx(nats.mean())
    assert result["val_bpb"] == pytest.approx(nats.sum() / math.log(2) / result["val_bytes"])
    assert result["val_bpb"] < result["nn_bpb"] == pytest.approx(result["bpb_by_loops"][str(result["config"]["l_max"])])


@pytest.fixture
def rescore(tmp_path, tiny_run, data):
    folders = (tmp_path / str(number) for number in itertools.count())
    knobs = {name: value for name, value in SMALL_RUN.items() if name.lower() not in elt.SHAPE_KNOBS}
    knobs |= dict(ARTIFACT=tiny_run / "model.elt", SAVE_NLL=1)
    return lambda data=data, **more: run_tiny(next(folders), data, **knobs | more)


def test_a_shape_knob_that_contradicts_the_artifact_is_refused(rescore):
    with pytest.raises(elt.UserError, match="L_MAX=5, but ARTIFACT was trained with 3"):
        rescore(L_MAX=5)


def test_an_artifact_alone_scores_the_same_and_a_subset_says_so(rescore, tmp_path, tiny_run):
    config = read_json(tiny_run / "result.json")["config"]
    result = rescore(
        VAL_MAX_TOKENS=300, **{name.upper(): elt.show(config[name]) for name in (*SWITCHES, "ppm_memory_mb")}
    )
    assert np.load(tmp_path / "0/nll.npy") == pytest.approx(np.load(tiny_run / "nll.npy")[:300], abs=1e-3)
    assert (result["val_tokens"], result["val_subset"], result["steps"]) == (300, True, 0)
    assert "SUBSET" in (tmp_path / "0/train.log").read_text()


def test_every_scorer_has_one_denominator_and_one_network_score(rescore):
    stride = dict(EVAL_SEQ_LEN=64, EVAL_STRIDE=32, TTT_CHUNK_TOKENS=100, VAL_MAX_TOKENS=200)
    plain = rescore(**stride)
    full = rescore(**stride, PPM_ENABLED=1, CACHE_ENABLED=1, TTT_ENABLED=1, PPM_SPREAD=1, ANYTIME_MAX_TOKENS=50)
    for key in "val_tokens", "val_bytes", "nn_bpb", "quant_bpb":
        assert full[key] == pytest.approx(plain[key], rel=1e-6)
    assert plain["val_bpb"] == plain["nn_bpb"] != plain["quant_bpb"]
    assert len({full[key] for key in ("val_bpb", "nn_bpb", "ttt_bpb", "spread_bpb", "ppm_only_bpb")}) == 5


def test_eval_l_picks_the_depth_of_the_headline(rescore):
    result = rescore(EVAL_L=1, VAL_MAX_TOKENS=100)
    assert result["val_bpb"] == pytest.approx(result["bpb_by_loops"]["1"]) != result["bpb_by_loops"]["2"]


def test_an_artifact_refuses_another_tokenizer_of_the_same_name_and_size(rescore, tmp_path, data):
    folder = shutil.copytree(data, tmp_path / "data")
    other = elt.train_tokenizer(elt.demo_documents(200_000)[1], 400)
    (folder / "tokenizer.model").write_bytes(other.proto)
    assert other.size == 400
    with pytest.raises(elt.UserError, match="tokenizer"):
        rescore(folder)


def test_one_target_is_enough_and_none_is_refused(rescore, tmp_path, data):
    folder = shutil.copytree(data, tmp_path / "data")
    write_shard(folder / "demo_val_000000.bin", [1, 300])
    result = rescore(folder, PPM_ENABLED=1, TTT_ENABLED=1)
    assert result["val_tokens"] == 1 and 0 < result["val_bpb"] < math.inf
    write_shard(folder / "demo_val_000000.bin", [1])
    with pytest.raises(elt.UserError, match="under two validation tokens"):
        rescore(folder)


def test_a_finished_scoring_run_is_not_shown_for_an_artifact_that_has_changed(tmp_path, tiny_run, data):
    artifact = shutil.copy(tiny_run / "model.elt", tmp_path / "mine.elt")
    knobs = dict(ARTIFACT=artifact, RESUME=1, VAL_MAX_TOKENS=50, PPM_ENABLED=0)
    run_tiny(tmp_path / "scored", data, **knobs)
    run_tiny(tmp_path / "other", data, **knobs | dict(ARTIFACT="", ITERATIONS=1))
    shutil.copy(tmp_path / "other" / "model.elt", artifact)
    with pytest.raises(elt.UserError, match="has changed since"):
        run_tiny(tmp_path / "scored", data, **knobs)


def test_validation_targets_without_text_are_refused(tmp_path, data):
    folder = shutil.copytree(data, tmp_path / "data")
    write_shard(folder / "demo_val_000000.bin", [1, 1, 1])
    with pytest.raises(elt.UserError, match="hold no text"):
        run_tiny(tmp_path / "run", folder)
