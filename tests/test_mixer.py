"""The mixer is a code length: normalised, causal and unable to compress noise. The published formula is none."""

import base64
import ctypes
import json
import math
import os
import re
import subprocess
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
import zstandard

import train_elt as elt
from eltkit.cli import dispatch

SHARED_DATA = Path(__file__).resolve().parents[2] / "shared" / "data"
BOS = 1
# Not prefix-free, as real vocabularies are not, with empty tokens and a long one, and more than the gate's candidates.
PIECES = [b"", b"", *(bytes([byte]) for byte in b" .abcdeAB\0\xff"), b" a", b" ab", b" abc", b" Ab", b"ab", b"cd"]
PIECES += [b"abcd", b"de", b" de", b"e.", b"ba", b" bad", b" cab", b" deadbeefdeadbeef"]
VOCAB = len(PIECES)
VALID = {
    "mixer": dict(),
    "cache": dict(ppm_enabled=False, cache_enabled=True),
    "both": dict(cache_enabled=True),
    "full tables": dict(cache_enabled=True, ppm_memory_mb=1),
}


def config(**knobs):
    return elt.Config(**{"ppm_memory_mb": 16, **knobs})


def repetitive(count, seed=0):
    """Documents drawn from a few phrases, so that every context has something to say."""
    rng = np.random.default_rng(seed)
    phrases = [[BOS], *(rng.integers(2, VOCAB, rng.integers(2, 12)) for _ in range(30))]
    return np.concatenate([[BOS], *(phrases[i] for i in rng.integers(len(phrases), size=count))])[: count + 1]


def network(tokens, vocab=VOCAB, sharpness=1.0):
    """Log-probabilities [n, V] from a random table of bigrams: causal, and wrong enough to be worth mixing."""
    table = torch.randn(vocab, vocab, generator=torch.Generator().manual_seed(0)) * sharpness
    return table.log_softmax(1)[torch.from_numpy(tokens[:-1])]


def score(knobs, tokens, log_probs, pieces=PIECES, chunk=2**20):
    """Each target's nats, as the run computes them. `knobs` of None selects the published formula, as one total."""
    if knobs is None:
        nats = -log_probs[range(len(log_probs)), tokens[1:]].numpy()
        byte_counts = np.array([len(piece) for piece in pieces])[tokens[1:]]
        return np.array(elt.spread_score(config(ppm_order=4), pieces, byte_counts, tokens[1:], nats)[:1])
    mixer, parts = elt.Mixer(config(**knobs), pieces, BOS, int(tokens[0])), []
    for targets, rows in zip(torch.from_numpy(tokens[1:]).split(chunk), log_probs.split(chunk), strict=True):
        proposal = mixer.propose(targets.numpy())
        evidence = elt.network_evidence(rows, torch.from_numpy(proposal.tokens).long(), targets)
        parts.append(mixer.score(proposal, evidence.numpy()))
    return np.concatenate(parts)


def mass_after(knobs, prefix):
    """The probabilities of every next token, summed. Each comes from its own replay, so it may use the target."""
    before = score(knobs, prefix, network(prefix)).sum()
    replays = (np.append(prefix, token) for token in range(VOCAB))
    return sum(math.exp(before - score(knobs, tokens, network(tokens)).sum()) for tokens in replays)


def noise_over_entropy(knobs, count=20_000):
    tokens = np.random.default_rng(1).integers(VOCAB, size=count + 1)
    return score(knobs, tokens, network(tokens, sharpness=0)).sum() / (count * math.log(VOCAB))


@pytest.mark.parametrize("name", VALID)
@pytest.mark.parametrize("length", [1, 700])
def test_every_next_token_sums_to_one(name, length):
    assert mass_after(VALID[name], repetitive(length)) == pytest.approx(1, abs=1e-6)


@pytest.mark.parametrize("name", VALID)
def test_later_tokens_change_no_earlier_loss(name):
    tokens = repetitive(1500)
    changed = np.append(tokens[:1001], repetitive(499, seed=1))
    first, second = (score(VALID[name], stream, network(stream)) for stream in (tokens, changed))
    assert (first[:1000] == second[:1000]).all() and (first[1000:] != second[1000:]).any()


@pytest.mark.parametrize("name", VALID)
def test_random_tokens_do_not_compress(name):
    assert 1 <= noise_over_entropy(VALID[name]) < 1.03


def test_a_gate_that_is_far_wrong_costs_a_bounded_loss(monkeypatch):
    size = elt.mixer_settings(config(), PIECES, 1).first_gate_bytes
    monkeypatch.setattr(elt, "FIRST_GATE", base64.b85encode(np.random.default_rng(0).bytes(size)).decode())
    count = 2000
    excess_nats = (noise_over_entropy({}, count) - 1) * count * math.log(VOCAB)
    assert 1 < excess_nats <= -math.log(1e-5) + count * 1.01e-5


def test_the_published_formula_fails_the_same_checks():
    assert mass_after(None, repetitive(700)) > 1.5
    assert noise_over_entropy(None) < 0.97


def test_it_learns_what_repeats_and_full_tables_only_weaken_it():
    rng = np.random.default_rng(0)
    tokens = np.tile(rng.integers(2, VOCAB, 20_000), 2)
    roomy, full = (score(dict(ppm_memory_mb=size), tokens, network(tokens))[30_000:].mean() for size in (64, 1))
    alone = score(dict(ppm_enabled=False), tokens, network(tokens))[30_000:].mean()
    assert roomy < alone / 10 < full < alone


def test_options_that_were_useless_for_long_still_come_back():
    tokens = np.tile(np.random.default_rng(0).integers(2, VOCAB, 150_000), 2)  # at first, only the pools gain
    assert score(dict(ppm_memory_mb=256), tokens, network(tokens), chunk=4096)[-50_000:].mean() < 0.2


@pytest.mark.parametrize("knobs", [dict(), dict(ppm_enabled=False), dict(ppm_enabled=False, cache_enabled=True)])
def test_a_mixer_that_has_learnt_nothing_equals_the_network(knobs, monkeypatch):
    monkeypatch.setattr(elt, "FIRST_GATE", "")
    tokens = np.arange(1, 6)
    expected = -network(tokens)[range(4), tokens[1:]].numpy()
    assert score(knobs, tokens, network(tokens)) == pytest.approx(expected, abs=0.01 if not knobs else 1e-12)


def test_the_first_gate_has_a_byte_for_each_weight_and_gains_from_the_start(monkeypatch):
    fit = pytest.importorskip("eltkit.bench.mixer.fit")
    assert elt.mixer_settings(config(), PIECES, 1).first_gate_bytes == fit.constant(fit.library(), "weights_count")
    tokens = repetitive(300)
    fitted = score({}, tokens, network(tokens)).sum()
    monkeypatch.setattr(elt, "FIRST_GATE", "")
    assert fitted < 0.9 * score({}, tokens, network(tokens)).sum()


def test_the_echoes_are_the_last_distinct_tokens_of_the_document():
    vocab = 3 * elt.ECHOES
    targets = np.random.default_rng(0).integers(2, vocab, 3000)
    targets[[40, 41, 2500]] = BOS
    mixer = elt.Mixer(config(), [b" %d" % token for token in range(vocab)], BOS, BOS)
    rows = np.concatenate([mixer.propose(part).tokens for part in np.split(targets, [1, 3, 3, 700])])
    echoes = []
    for row, target in zip(rows, targets, strict=True):
        assert row[elt.PROPOSALS - len(echoes) :].tolist() == echoes
        if target == BOS:
            echoes = []
        elif target not in echoes:
            echoes = [*echoes, target][-elt.ECHOES :]


def test_echoes_gain_on_a_topic_that_no_context_predicts_and_sum_to_one_after_their_ring_wraps():
    vocab = 20_000
    rng = np.random.default_rng(0)
    topics = [rng.choice(rng.integers(2, vocab, size), 1200) for size in (300, 900)]
    log_probs = torch.randn(vocab, generator=torch.Generator().manual_seed(0)).log_softmax(0)
    mixer = elt.Mixer(config(), [b" %d" % token for token in range(vocab)], BOS, BOS)
    tokens = torch.from_numpy(np.concatenate([topics[0], [BOS], topics[1]]))
    gains = []
    for targets in tokens.split(100):
        proposal = mixer.propose(targets.numpy())
        evidence = elt.network_evidence(log_probs.expand(len(targets), -1), torch.from_numpy(proposal.tokens), targets)
        gains.append((-log_probs[targets].numpy() - mixer.score(proposal, evidence.numpy())).mean())
    assert min(gains[8:12]) > 1.5  # 16 candidates would hold a twentieth of the topic

    mixer.predict(log_probs)
    probs = log_probs.double().exp().numpy()
    mixer.library.mixer_distribution(mixer.state, probs, vocab)  # `predict` would normalise them again
    assert probs.sum() == pytest.approx(1, abs=2e-6)


def test_chunks_change_nothing():
    tokens = repetitive(2000)
    whole, chunked = (score(VALID["both"], tokens, network(tokens), chunk=chunk) for chunk in (2000, 77))
    assert (whole == chunked).all()


@pytest.mark.parametrize("knobs", [*VALID.values(), dict(ppm_enabled=False)], ids=[*VALID, "off"])
def test_a_decoder_follows_the_scorer_and_repeats_itself(knobs):
    tokens = repetitive(1000)

    def decode():
        mixer, nats = elt.Mixer(config(**knobs), PIECES, BOS, BOS), []
        for log_probs, token in zip(network(tokens), tokens[1:], strict=True):
            probs = mixer.predict(log_probs)
            assert probs.min() > 0 and probs.sum() == pytest.approx(1, abs=1e-12)
            nats.append(-math.log(probs[token]))
            mixer.update(token)
        return nats

    decoded = decode()
    assert decoded == decode()
    assert decoded == pytest.approx(score(knobs, tokens, network(tokens)), abs=1e-4)


@pytest.mark.parametrize("vocab, sharpness", [(2, 1.0), (5, 1.0), (VOCAB, 100.0)])
def test_tiny_vocabularies_and_overconfident_networks_stay_finite(vocab, sharpness):
    tokens = repetitive(3000) % vocab
    log_probs = network(tokens, vocab, sharpness)
    nats = score(VALID["both"], tokens, log_probs, PIECES[:vocab])
    assert np.isfinite(nats).all() and nats.min() > -1e-6
    assert nats.sum() < score(dict(ppm_enabled=False), tokens, log_probs).sum()


def test_the_bigram_cache_is_the_published_formula():
    tokens, alpha, tau, power = repetitive(3000), 0.3, 5.0, 1.5
    followers, expected = defaultdict(Counter), []
    for previous, target, log_probs in zip(tokens, tokens[1:], network(tokens).double(), strict=False):
        if previous == BOS:
            followers.clear()
        seen, entropy = followers[previous].total(), -float(log_probs.exp() @ log_probs)
        weight = alpha * seen / (seen + tau) * (entropy / math.log(VOCAB)) ** power
        cached = followers[previous][target] / max(seen, 1)
        expected.append(-math.log((1 - weight) * math.exp(log_probs[target]) + weight * cached))
        followers[previous][target] += 1
    knobs = dict(VALID["cache"], cache_alpha=alpha, cache_tau=tau, cache_entropy_power=power)
    assert score(knobs, tokens, network(tokens)) == pytest.approx(expected, abs=1e-6)


class PlainPpm:
    def __init__(self, order):
        self.order, self.followers = order, defaultdict(Counter)

    def contexts(self, history):
        """The counts after each suffix of the history that has been seen, longest first."""
        suffixes = (history[len(history) - length :] for length in range(min(self.order, len(history)), -1, -1))
        return [self.followers[suffix] for suffix in suffixes]

    def learn(self, history, byte):
        for counts in self.contexts(history):
            counts[byte] += 1

    def method_c(self, history, byte):
        escape = 1.0
        for counts in filter(None, self.contexts(history)):
            if counts[byte]:
                return escape * counts[byte] / (counts.total() + len(counts))
            escape *= len(counts) / (counts.total() + len(counts))
        return escape / 256

    def blended_method_d(self, history, byte):
        probability = 1 / 256
        for counts in filter(None, reversed(self.contexts(history))):
            probability = (max(2 * counts[byte] - 1, 0) + len(counts) * probability) / (2 * counts.total())
        return probability


@pytest.mark.parametrize("order", [0, 4, 6])
def test_the_spread_is_the_published_formula(order):
    targets, ppm, history, mixed, alone = repetitive(1000)[1:], PlainPpm(order), b"", 0.0, 0.0
    nats = np.random.default_rng(0).uniform(0, 6, len(targets))
    for target, loss in zip(targets, nats, strict=True):
        for byte in PIECES[target]:
            deepest = next(filter(None, ppm.contexts(history)), None)
            weight = 0.1 if deepest and max(deepest.values()) / (deepest.total() + len(deepest)) >= 0.7 else 0.8
            probability = ppm.method_c(history, byte)
            mixed -= math.log(weight * math.exp(-loss / len(PIECES[target])) + (1 - weight) * probability)
            alone -= math.log(probability)
            ppm.learn(history, byte)
            history += bytes([byte])
    cfg = config(ppm_order=order, ppm_lambda_hi=0.8, ppm_lambda_lo=0.1, ppm_conf_threshold=0.7)
    byte_counts = np.array([len(PIECES[target]) for target in targets])
    assert elt.spread_score(cfg, PIECES, byte_counts, targets, nats) == pytest.approx((mixed, alone), rel=1e-9)


@pytest.mark.skipif(not SHARED_DATA.is_dir(), reason="needs the FineWeb sample")
@pytest.mark.parametrize("vocab, targets, mixture", [(1024, 504_572, 1.64334453), (8192, 329_377, 1.13124205)])
def test_the_spread_matches_the_published_scorer(vocab, targets, mixture):
    tokenizer = elt.Tokenizer((SHARED_DATA / f"fineweb_{vocab}_bpe.model").read_bytes())
    with zstandard.open(SHARED_DATA / "fineweb_val.jsonl.zst", "rt", encoding="utf-8") as lines:
        tokens = tokenizer.stream([json.loads(line)["text"] for line in lines])
    cfg, byte_counts = config(ppm_order=4, ppm_memory_mb=64), tokenizer.byte_counts(tokens)
    totals = elt.spread_score(cfg, tokenizer.pieces, byte_counts, tokens[1:], np.full(targets, 3.0))
    assert (len(byte_counts), byte_counts.sum()) == (targets, 1_209_539)
    assert np.array(totals) / math.log(2) / 1_209_539 == pytest.approx([mixture, 2.64631666], abs=1e-6)


def test_the_spread_refuses_to_lose_counts():
    targets, pieces = np.random.default_rng(0).integers(256, size=50_000), [bytes([byte]) for byte in range(256)]
    with pytest.raises(elt.UserError, match="PPM_MEMORY_MB=1 "):
        elt.spread_score(config(ppm_memory_mb=1), pieces, np.ones(50_000), targets, np.ones(50_000))


# The whole life of a mixer with the smallest tables, as a program of its own, since a sanitizer needs to own `main`.
SANITIZED_MAIN = r"""
#include <stdio.h>
#include <stdlib.h>
static void *read_file(const char *name, size_t *size) {
    FILE *file = fopen(name, "rb");
    fseek(file, 0, SEEK_END), *size = ftell(file), rewind(file);
    void *data = malloc(*size);
    if (fread(data, 1, *size, file) != *size) abort();
    return fclose(file), data;
}
int main(void) {
    size_t size;
    Settings *settings = read_file("settings", &size);
    settings->starts = read_file("starts", &size), settings->bytes = read_file("pieces", &size);
    settings->first_gate = read_file("first_gate", &size);
    Evidence *evidence = read_file("evidence", &size);
    int32_t *targets = read_file("targets", &size), count = size / 4, *lengths = malloc(size);
    size = mixer_bytes + settings->memory_bytes;
    void *mixer = memset(aligned_alloc(64, size), 0, size), *counts = calloc(settings->memory_bytes, 1);
    void *buckets = malloc(count * CONTEXTS * sizeof(Bucket)), *votes = malloc(count * VOTES * 4);
    void *echoes = malloc((ECHOES + count) * 4), *first_echoes = malloc(count * 4);
    double *nats = malloc(count * 8), total = 0, spread[2] = {0}, probs[VOCAB] = {0};
    mixer_start(mixer, settings);
    mixer_propose(mixer, targets, count, buckets, votes, echoes, first_echoes);
    mixer_score(mixer, targets, count, buckets, evidence, nats);
    if (count) mixer_predict(mixer, evidence, buckets), mixer_distribution(mixer, probs, VOCAB);
    EACH(i, count) total += nats[i], lengths[i] = settings->starts[targets[i] + 1] - settings->starts[targets[i]];
    spread_score(settings, counts, targets, lengths, nats, count, spread);
    printf("%f", total);
}
"""
# The PPM alone: after `text`, the probability of each of CANDIDATES strings.
PPM_PROBE = r"""
void probe(int order, const uint8_t *text, int length, const uint32_t *heads, const int *lengths, float *probs) {
    static Ppm ppm;
    memset(&ppm, 0, sizeof ppm);
    EACH(k, MAX_PPM_ORDER + 1) ppm.hashes[k] = extend(k, 0);
    EACH(i, length) ppm_update(&ppm, order, text[i]);
    ppm_predict(&ppm, order, heads, lengths, probs);
}
"""


def compile_c(source, path, *flags):
    command = [os.environ.get("CC") or "cc", "-Wall", "-Wextra", "-Werror", *flags, "-x", "c", "-", "-o", path, "-lm"]
    done = subprocess.run(command, input=source, text=True, capture_output=True)
    assert not done.returncode, done.stderr
    return path


def test_the_ppm_is_method_d(tmp_path):
    library = ctypes.CDLL(str(compile_c(elt.MIXER_SOURCE + PPM_PROBE, tmp_path / "probe.so", "-shared", "-fPIC")))
    text, candidates = b"abracadabra, a cadabra abracad", [piece[:2] for piece in PIECES[-15:]] + [b"br"]
    heads, lengths = [int.from_bytes(piece, "little") for piece in candidates], [len(piece) for piece in candidates]
    for order in (0, 2, 6):
        ppm, probs = PlainPpm(order), np.zeros(16, np.float32)
        for at, byte in enumerate(text):
            ppm.learn(text[:at], byte)
        arrays = np.array(heads, np.uint32), np.array(lengths, np.int32), probs
        library.probe(order, text, len(text), *map(np.ctypeslib.as_ctypes, arrays))
        steps = (
            [ppm.blended_method_d(text + piece[:at], byte) for at, byte in enumerate(piece)] for piece in candidates
        )
        assert probs == pytest.approx([math.prod(step) for step in steps], rel=1e-5)
        assert sum(ppm.blended_method_d(text, byte) for byte in range(256)) == pytest.approx(1)


@pytest.fixture(scope="module")
def sanitized(tmp_path_factory):
    flags = (
        "-O1",
        "-ffp-contract=off",
        "-fsanitize=address,undefined,float-cast-overflow",
        "-fno-sanitize-recover=all",
        f"-DVOCAB={VOCAB}",
    )
    path = tmp_path_factory.mktemp("sanitized") / "mixer"
    try:
        compile_c("int main(void) { return 0; }", path, *flags)
    except AssertionError:
        pytest.skip("this compiler has no sanitizers")
    return compile_c(elt.MIXER_SOURCE + SANITIZED_MAIN, path, *flags)


@pytest.mark.parametrize("stream", ["empty", "one token", "constant", "random"])
def test_the_c_runs_clean_under_the_sanitizers(sanitized, tmp_path, stream):
    noise = np.random.default_rng(0).integers(VOCAB, size=3000)
    targets = {"empty": [], "one token": [5], "constant": [VOCAB - 1] * 3000, "random": noise}[stream]
    tokens, cfg = np.array([BOS, *targets]), config(**VALID["full tables"], ppm_order=6)
    mixer = elt.Mixer(cfg, PIECES, BOS, BOS)
    proposal = mixer.propose(tokens[1:])
    proposed = torch.from_numpy(proposal.tokens).long()
    evidence = elt.network_evidence(network(tokens), proposed, torch.from_numpy(tokens[1:])).numpy()
    spelling = dict(starts=np.cumsum([0, *map(len, PIECES)]), pieces=b"".join(PIECES))
    spelling["first_gate"] = base64.b85decode("".join(elt.FIRST_GATE.split()))
    for name, data in dict(spelling, settings=mixer.settings, evidence=evidence, targets=proposal.targets).items():
        (tmp_path / name).write_bytes(bytes(data))
    env = {**os.environ, "ASAN_OPTIONS": "detect_leaks=0"}  # the mixer allocates nothing, and the harness frees nothing
    done = subprocess.run([sanitized], cwd=tmp_path, env=env, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert float(done.stdout) == pytest.approx(mixer.score(proposal, evidence).sum(), abs=1e-5)


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    """An empty cache, and a builder of a small source, which compiles at once."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return lambda answer=42: elt.compile_c(f"int answer(void) {{ return {answer}; }}", "-O1", "")


def test_builds_at_the_same_time_leave_one_whole_library(own_cache, tmp_path):
    with ThreadPoolExecutor(6) as pool:
        assert [*pool.map(lambda _: own_cache().answer(), range(6))] == [42] * 6
    assert [path.suffix for path in (tmp_path / "train_elt").iterdir()] == [".so"]
    assert (tmp_path / "train_elt").stat().st_mode & 0o077 == 0


def test_a_changed_source_is_built_again(own_cache):
    assert own_cache().answer() == 42
    assert own_cache(43).answer() == 43


@pytest.mark.parametrize("size", ["EVIDENCE", "SETTINGS_BYTES "])
def test_the_c_does_not_compile_if_python_gives_another_size(size, tmp_path):
    with pytest.raises(AssertionError, match="static.assert"):
        compile_c(re.sub(f"{size}= ?", f"{size}=1", elt.MIXER_SOURCE), tmp_path / "none", "-fsyntax-only")


@pytest.mark.parametrize("size, value", [("CANDIDATES", 32), ("ECHOES", 500), ("VOTES", 16)])
def test_a_size_that_would_break_the_sum_does_not_compile(size, value, tmp_path):
    edited = re.sub(rf"\b{size}=\d+", f"{size}={value}", elt.MIXER_SOURCE)
    with pytest.raises(AssertionError, match="16 lanes|blocks of echoes|add up to VOTES"):
        compile_c(edited, tmp_path / "none", "-fsyntax-only")


def test_a_nan_or_a_target_outside_the_vocabulary_is_refused():
    tokens = repetitive(10)
    log_probs = network(tokens)
    log_probs[3, 0] = math.nan
    with pytest.raises(elt.UserError, match="not finite"):
        score({}, tokens, log_probs)
    with pytest.raises(elt.UserError, match="not finite"):
        elt.Mixer(config(), PIECES, BOS, BOS).predict(log_probs[3])
    for target in -100, VOCAB:
        with pytest.raises(elt.UserError, match="not among"):
            elt.Mixer(config(), PIECES, BOS, BOS).propose(np.array([2, target]))


def test_evidence_that_is_no_distribution_gives_no_score():
    mixer = elt.Mixer(config(), PIECES, BOS, BOS)
    assert np.isnan(mixer.score(mixer.propose(np.array([2])), np.zeros((1, elt.EVIDENCE)))).all()


def test_a_cache_that_others_can_write_is_refused(own_cache, tmp_path):
    (tmp_path / "train_elt").mkdir()
    (tmp_path / "train_elt").chmod(0o777)
    with pytest.raises(elt.UserError, match="other users"):
        own_cache()


def test_a_missing_compiler_is_named(own_cache, monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    with pytest.raises(elt.UserError, match="CC=no-such-compiler"):
        own_cache()


def test_the_bench_reports_each_part(tiny_run, data, capsys):
    pytest.importorskip("tqdm")
    assert dispatch(["bench", "mixer", "--data", str(data), "--run", str(tiny_run), "--random-tokens", "3000"]) == 0
    lines = [line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines()]
    rows = {name.strip(): figures for name, *figures in lines}
    result = json.loads((tiny_run / "result.json").read_bytes())
    assert float(rows["the network"][0]) == pytest.approx(result["nn_bpb"], abs=1e-4)
    assert float(rows["the mixer"][0]) == pytest.approx(result["val_bpb"], abs=1e-3)
    assert float(rows["our mixer"][0]) >= float(rows["entropy"][0])


def test_a_gate_that_the_bench_fits_gains_on_other_text(tiny_run, data, capsys, monkeypatch):
    pytest.importorskip("tqdm")

    def bench(measure):
        assert dispatch(["bench", "mixer", measure, "--data", str(data), "--run", str(tiny_run)]) == 0
        return capsys.readouterr().out

    def gain():
        return float(re.search(r"the mixer +\| \S+ +\| (\S+)", bench("gain"))[1])

    monkeypatch.setattr(elt, "FIRST_GATE", "")
    from_nothing = gain()
    monkeypatch.setattr(elt, "FIRST_GATE", bench("fit").split('"""')[1])
    assert gain() > from_nothing + 0.01


@pytest.mark.parametrize("vocab", [50_000, 151_936])
def test_a_repeated_phrase_is_nearly_free_in_any_vocabulary(vocab):
    pieces = [b" %d" % token for token in range(vocab)]
    tokens = np.resize(np.random.default_rng(0).integers(vocab // 2, vocab, 20), 1500)
    uniform = torch.full((1, vocab), -math.log(vocab))
    mixer = elt.Mixer(config(cache_enabled=True), pieces, BOS, int(tokens[0]))
    for targets in np.array_split(tokens[1:], 30):
        proposal = mixer.propose(targets)
        proposed = torch.from_numpy(proposal.tokens).long()
        evidence = elt.network_evidence(uniform.expand(len(targets), -1), proposed, torch.from_numpy(targets))
        nats = mixer.score(proposal, evidence.numpy())
    assert 0 < nats.mean() < 0.05


def test_tokens_above_16_bits_sum_to_one_over_every_possible_next_token():
    vocab = 151_936
    pieces = [b" %d" % token for token in range(vocab)]
    tokens = np.resize([70_000, 4464, 135_536, 151_935, 70_000, 9], 150).tolist()  # the first three share 16 bits
    uniform = torch.full((vocab,), -math.log(vocab))
    mixer = elt.Mixer(config(cache_enabled=True), pieces, BOS, tokens[0])
    for token in tokens[1:]:
        mixer.predict(uniform)
        mixer.update(token)
    mixer.predict(uniform)
    probs = np.full(vocab, 1 / vocab)
    mixer.library.mixer_distribution(mixer.state, probs, vocab)  # `predict` would normalise them again
    assert probs.sum() == pytest.approx(1, abs=1e-4) and probs.max() > 100 / vocab
