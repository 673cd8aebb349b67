"""The codec's exact arithmetic against torch's: single operations, whole models, and the mixer's evidence."""

import math

import edits
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import tiny_config
from test_kvcache import SHAPES, random_model

pytest.importorskip("tqdm")

import train_elt as elt
from eltkit.codec import native, networks, predictor, tapes
from eltkit.codec.exact import Exact, Inexact, Origins
from eltkit.codec.machine import SLOTS, Machine, Program, Recording
from eltkit.codec.networks import Path
from eltkit.codec.selfcheck import MIXER_TRIAL

generator = torch.Generator().manual_seed(0)
W = torch.randn(5, 8, generator=generator)
ROWS = torch.randn(6, 3, 8, generator=generator) * 3  # x at six positions
ORIGINS = Origins()
ORIGINS.trust([W, ROWS])
NAMES = dict(torch=torch, F=F, W=W, math=math)

RECORDABLE = """
    x + W[0] - 2 * x; torch.add(x, x, alpha=3); x.sub(W[0], alpha=2); 1 - x; 2 / x; x / W[0]; -x; x // 2; x % 1.5
    x.abs().sqrt(); x.abs().rsqrt(); x.abs().log(); x.abs().log1p(); x.abs().log2(); x.exp(); x.expm1(); x.exp2()
    (x * 40).sin(); (x * 40).cos(); x.tanh(); (x * 1e-7).tanh() * 1e7; x.erf(); (x * 100).sigmoid(); x.sign()
    x ** 2; x ** 3; x ** 5; x ** -2; x.abs() ** 0.3; 2 ** x; x.relu() ** 1.5; x.relu() ** 0; x.square(); x.reciprocal()
    x.floor(); x.ceil(); x.round(); x.trunc(); x.clamp(-1, 1); x.clamp(max=W[0]); x.clamp_min(0); x.clamp_max(0)
    x.maximum(W[0]); torch.min(x, W[0]); x.lerp(W[0], 0.3); x.lerp(W[0], W[1]); x.addcmul(x, x, value=2)
    x.addcdiv(x, W[0]); x.logaddexp(W[0]); x.masked_fill(x < 0, 2); torch.where((x > 0) & ~(x > 1) | (x == 0), x, 0.5)
    (x > 0).logical_and(x < 2).logical_or(x < -3).logical_not(); (x >= 0) * 2.5; (x <= 0).sum(-1); x.double().exp()
    F.relu(x); F.relu6(x); F.leaky_relu(x); F.gelu(x); F.gelu(x, approximate='tanh'); F.silu(x); F.mish(x); F.elu(x)
    F.softplus(x * 9, 2); F.logsigmoid(x); F.hardtanh(x); F.hardswish(x); F.glu(x); F.prelu(x, W[0]); F.softsign(x)
    x.tan(); x.sinh(); x.cosh(); F.selu(x); F.threshold(x, 1, 5)
    F.dropout(x, 0.5, False); F.relu(x + 1, inplace=True); (x * 1).add_(1).mul_(x).clamp_(min=0)
    torch.zeros_like(x).add_(x); x.new_ones(2) * x[0, 0]; (x * 1)[:, :2].copy_(x[:, 2:4]); (x * 1).unsqueeze_(0)
    x.sum(); x.sum(0); x.mean((0, 1), True); x.var(-1); x.std(-1, correction=0); x.var(False); x.norm(dim=-1)
    x.norm(1, 0); x.norm(math.inf); x.cumsum(0); x.amax(-1); x.amin(0); x.max(-1).values; x.min(-1).indices; x.max()
    x.argmax(); x.logsumexp(-1); x.softmax(0); x.log_softmax(-1); x.masked_fill(W[0] < 0, -math.inf).softmax(-1)
    F.normalize(x, dim=-1); F.cosine_similarity(x, W[:3], -1); F.rms_norm(x, [8], W[0]); F.group_norm(x, 2, W[0], W[1])
    F.layer_norm(x, [8], W[0], W[1]); F.layer_norm(x, [3, 8]); torch.linalg.vecdot(x, x); x[0].dot(W[0])
    F.linear(x, W, W[:, 0]); x @ W.T; W @ x.T; x @ x.T; x @ W[0]; x[0] @ W.T; x[None].bmm(W.T[None]); x[0].outer(x[1])
    torch.addmm(W[:, 0], x, W.T, beta=2); torch.einsum('td,ed->et', x, W); torch.einsum('...d,ed', x, W)
    torch.einsum('td,ed,ef->tf', x, W, W); torch.einsum('td->d', x)
    F.conv1d(x[None], W[:3, None, :3], W[0, :3], 2, 1, 2, 3)
    F.scaled_dot_product_attention(x[None], x[None], x[None], is_causal=True)
    torch.cat([W[:2], x, x]); torch.stack([x, -x], -1); x.flip(-1); x.roll(2, 1); x.repeat(2, 1); x.T.reshape(-1)
    x.repeat_interleave(2, 0); x.T.contiguous(); F.pad(x, (1, 2, 0, 1), value=3); x.chunk(2, -1)[1]; x.type_as(W)
    x.topk(3).values; x.topk(2, 0, False).indices; F.pad(x, (-1, 2)); F.pad(x, (2, -3))
    F.embedding(x.long() % 5, W); W[x.int() % 5 - 5]; W[:, x.long() % 8]; W[x.long() % 5, x.long() % 8]; x[:, [3, 1]]
    x.gather(1, x.argmax(1, True)); W.index_select(1, x[0].long() % 8); F.one_hot(x.argmax(-1), 8)
    (x.long() * 36313 ^ x.long() << 3 | 5) % 97 // -3 >> 1 & 7; x.long() / 3; x.long().cumsum(-1)
    x.scatter_add(-1, x[:, :5].long() % 8, x[:, 3:]); x.scatter_add(0, x.long() % 3, -x)
    x + torch.linspace(0, 1, 8); x * torch.arange(0.5, 4.5, 0.5); x * 1e4 ** (torch.arange(8) / -8)
"""
ONLY_CALLED = """
    x[x > 0]; x.round().sort(stable=True, descending=True).indices; x * x[0, 0].item(); x.triu()
    x.index_add(0, torch.tensor([2, 0, 2]), x); x.scatter(1, x.argmax(1, True), 0.0)
    F.scaled_dot_product_attention(x.view(4, 3, 2), W[:3].view(2, 6, 2), x.view(2, 6, 2), enable_gqa=True)
"""


def expressions(text):
    return [part.strip() for line in text.strip().splitlines() for part in line.split(";")]


def evaluate(expression, x):
    return eval(expression, NAMES | {"x": x})


def called(expression, x):
    with Exact(Machine(), ORIGINS).applied():
        return evaluate(expression, x)


def recorded(expression):
    recording = Recording(len(ROWS))
    exact = Exact(recording, ORIGINS)
    with exact.applied():
        result = evaluate(expression, exact.run(tapes.read_tape, ROWS)).float().contiguous()
    return Program(recording, result).read(0, len(ROWS))


@pytest.mark.parametrize("expression", expressions(RECORDABLE + ONLY_CALLED.lstrip("\n")))
def test_an_operation_computes_what_torch_does(expression):
    torch.testing.assert_close(called(expression, ROWS[0]), evaluate(expression, ROWS[0]), rtol=1e-5, atol=2e-5)


@pytest.mark.parametrize("expression", expressions(RECORDABLE))
def test_a_recorded_operation_has_the_bits_of_a_called_one(expression):
    expected = [called(expression, x).float().flatten().numpy() for x in ROWS]
    np.testing.assert_array_equal(recorded(expression), expected)


@pytest.mark.parametrize(
    ("expression", "name"),
    [
        ("x.lgamma()", "lgamma"),
        ("torch.fft.rfft(x)", "fft_rfft"),
        ("x + torch.randn(8)", "randn"),
        ("x.bfloat16() * 2", "mul on torch.bfloat16"),
        ("x.clone().index_put_([torch.tensor([0, 0])], x[:2], True)", "index_put"),
        ("torch.exp(x, out=x.clone())", "exp with these arguments"),
        ("x.long().erfc()", "erfc"),
        ("F.dropout(x)", "dropout in training"),
    ],
)
def test_an_operation_with_no_exact_kernel_is_named(expression, name):
    with pytest.raises(Inexact, match=f"^{name}$"):
        called(expression, ROWS[0])


def test_no_libm_can_round_a_norm_gain_to_another_float():
    gains = np.array([(layer + 1) ** -0.5 for layer in range(256)])
    assert np.array_equal(np.float32(gains * (1 - 1e-12)), np.float32(gains * (1 + 1e-12)))


# ---- Whole models ----


def document(model, length):
    tokens = torch.randint(3, (length,), generator=torch.Generator().manual_seed(length)) * 100
    tokens[0] = model.shape.bos_id
    return tokens.numpy()


def logits_of(network, tokens, prefix, fed):
    network.restart(tokens[:prefix])
    return np.concatenate([network.feed(tokens[at : at + fed]).copy() for at in range(prefix, len(tokens), fed)])


@torch.no_grad()
def full_pass(model, tokens, loops, window):
    row = torch.tensor(tokens)[None]
    return model.logits(model(row, loops, model.context(row, window)), row)[0].numpy()


@pytest.mark.parametrize(("loops", "window"), [(1, 12), (4, 280)])
@pytest.mark.parametrize("shape", SHAPES)
def test_the_recorded_step_equals_the_full_pass_and_has_the_same_bits_in_blocks(shape, loops, window):
    model = random_model(**SHAPES[shape], num_heads=4, num_kv_heads=2, rope_dims=4)
    network = networks.exact_network(Path.RECORDED, model, loops, window, 300)
    for length, prefix in (300, 261), (60, 0), (30, 6):
        tokens = document(model, length)
        logits = logits_of(network, tokens, prefix, 1)
        np.testing.assert_allclose(logits, full_pass(model, tokens, loops, window)[prefix:], atol=1e-4, rtol=1e-4)
        np.testing.assert_array_equal(logits_of(network, tokens, prefix, SLOTS - 1), logits)


def test_the_recorded_step_knows_its_span():
    model = random_model()
    network = networks.exact_network(Path.RECORDED, model, 1, 12, 30)
    with pytest.raises(ValueError, match="at most 30"):
        logits_of(network, document(model, 31), 0, 1)


@pytest.mark.parametrize("preset", elt.PRESETS)
def test_every_preset_is_recorded(preset):
    narrow = dict(MODEL_DIM="32", NUM_HEADS="2", NUM_KV_HEADS="1", ROPE_DIMS="8", VOCAB_SIZE="64", CANONICAL_PAIRS="0")
    cfg = elt.load_config({"PRESET": preset} | narrow)
    model = elt.shaken(elt.new_model(cfg)).eval()
    assert networks.try_recording(model, cfg.loops, 8, 20)


def edited_model(folder, edit):
    script = edits.edited_script(folder, edit)
    cfg = script.load_config({"PRESET": "tiny", "NUM_LAYERS": "2", "L_MAX": "1", "ILSD_WEIGHT": "0"})
    return script.shaken(script.new_model(cfg)).eval()


EDITS = {
    "swiglu": (edits.SWIGLU, Path.RECORDED),
    "activation": (edits.ACTIVATION, Path.RECORDED),
    "convolution": (edits.CAUSAL_CONVOLUTION, Path.RECORDED),
    "experts": (edits.EXPERTS, Path.RECORDED),
    "plain layers": (edits.PLAIN_LAYERS, Path.RECORDED),
    "a table of positions": (
        edits.in_block("self.table = nn.Embedding(64, dim)", "x = x + self.table(torch.arange(x.size(1)))"),
        Path.RECORDED,
    ),
    "a pad that is no history": (edits.in_block("pass", "x = x + F.pad(x[..., :1], (x.size(-1) - 1, 0))"), Path.CACHED),
    "a look far back": (
        edits.in_block("pass", "x = x + x.roll(30, 1) * (torch.arange(x.size(1)) >= 30)[:, None]"),
        Path.REREAD,
    ),
}


@pytest.mark.parametrize(("edit", "path"), EDITS.values(), ids=EDITS)
def test_an_edited_model_takes_the_fastest_path_that_computes_it(edit, path, tmp_path):
    assert networks.fastest_exact_network(edited_model(tmp_path, edit), 1, 8, 64)[0] == path


@pytest.mark.parametrize(
    ("edit", "name"),
    [
        (edits.in_block("self.turn = torch.arange(dim).add(1.0).lgamma() / 99", "x = x * self.turn"), "lgamma"),
        (
            edits.in_block("pass", "x = x * TURN") | {"PAIR_PENALTY = ": "TURN = torch.ones(1).exp()\nPAIR_PENALTY = "},
            "cached or made at import",
        ),
    ],
    ids=["in __init__", "at import"],
)
def test_a_constant_that_torch_rounded_is_named(edit, name, tmp_path):
    with pytest.raises(Inexact, match=name):
        networks.fastest_exact_network(edited_model(tmp_path, edit), 1, 8, 20)


# ---- The mixer ----


def new_twin(pieces, **settings):
    return predictor.Predictor(elt, MIXER_TRIAL._replace(**settings), pieces, 0)


def twin_evidence(twin):
    offset = native.constant(twin.library, "evidence_offset")
    return np.frombuffer(twin.memory, np.float32, elt.EVIDENCE, offset)


@pytest.mark.parametrize("vocab", [20, 300])
def test_the_predictor_is_the_twin_of_the_scripts_mixer(vocab, monkeypatch):
    theirs, ours, original_evidence = [], [], elt.network_evidence
    monkeypatch.setattr(elt, "network_evidence", lambda *given: theirs.append(original_evidence(*given)) or theirs[-1])
    cfg = tiny_config(ppm_order=3, ppm_memory_mb=1, cache_enabled=True, cache_entropy_power=1.5)
    pieces = [b"", *(b" " * (token % 2) + str(token).encode() for token in range(1, vocab))]
    twin, original = new_twin(pieces), elt.Mixer(cfg, pieces, 0, 0)
    logits = torch.randn(150, vocab, generator=torch.Generator().manual_seed(0)) * 3
    for place, row in enumerate(logits):
        np.testing.assert_allclose(twin.predict(row.numpy()), original.predict(row.log_softmax(-1)), rtol=2e-3)
        ours.append(twin_evidence(twin).copy())
        token = 1 + place * place % 37 % (vocab - 1)
        twin.update(token)
        original.update(token)
    differences = ~np.isclose(ours, torch.cat(theirs), rtol=1e-4, atol=1e-7)[:, 1:]
    assert differences.any(1).sum() <= 2, "only a level on the edge of rounding, or a tie, may differ"


def test_of_tokens_with_equal_merit_the_lowest_are_candidates():
    twin = new_twin([b"a"] * 99)
    logits = np.zeros(99, np.float32)
    logits[70] = 1
    twin.predict(logits)
    assert twin_evidence(twin)[3 : 3 + elt.CANDIDATES].tolist() == [70, *range(elt.CANDIDATES - 1)]


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_logits_that_are_not_finite_are_an_error(bad):
    twin = new_twin([b"a"] * 3, ppm_enabled=False, cache_alpha=0)
    assert twin.predict(np.float32([0, -math.inf, 0])) == pytest.approx([0.5, 0, 0.5])
    with pytest.raises(elt.UserError, match="not finite"):
        twin.predict(np.float32([0, bad, 0]))
