"""The model against plain references, and the invariants that scoring rests on."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from harness import before, quick_compiler
from support import EVERY_PIECE, random_model, tiny_config
from torch.nn.attention.flex_attention import create_block_mask
from torch.testing import assert_close

import train_elt as elt

BOS = 1
PLAIN = dict(
    vocab_size=20, bos_id=BOS, num_layers=3, model_dim=16, num_heads=2, num_kv_heads=1, rope_dims=4, loop_start=1,
    loop_end=1, l_max=2, train_seq_len=16, attn_window=0, short_layers=(), mlp_only_layers=(), xsa_last_n=0,
    parallel_start=-1, unet="off", logit_softcap=0.0, leaky_slope=0.5, rope_base=10000.0, bigram_vocab_size=0,
    ngram_heads=(),
) | {name: False for name in elt.SHAPE_KNOBS if isinstance(elt.KNOBS[name].default, bool)}  # fmt: skip
FULL = PLAIN | EVERY_PIECE | dict(l_max=3, reinject=True, ln_scale=True, lane_start=3, input_smear=True)


def text(rows, length, seed=0):
    """Random tokens, one in eight of them BOS."""
    generator = torch.Generator().manual_seed(seed)
    tokens = torch.randint(2, 20, (rows, length), generator=generator)
    return tokens.masked_fill(torch.rand(rows, length, generator=generator) < 1 / 8, BOS)


def logits(model, tokens, loops=0):
    return model.logits(model(tokens, loops))


def sibling(model, **fields):
    """A model with other knobs, and the same weights wherever it has room for them."""
    other, weights = random_model(**vars(model.shape) | fields), model.state_dict()
    for name, parameter in other.named_parameters():
        if name in weights:
            shared = tuple(map(slice, map(min, parameter.shape, weights[name].shape)))
            parameter[shared] = weights[name][shared]
    return other


def plain_attention(q, k, v, tokens, window, isolated):
    """One query at a time. All are [B, T, H, head]."""
    y, groups, tokens = torch.empty_like(q), q.size(2) // k.size(2), tokens.tolist()
    for row, t in itertools.product(range(q.size(0)), range(q.size(1))):
        opened = max([0] + [i for i in range(t + 1) if isolated and tokens[row][i] == BOS])
        seen = slice(max(t - window + 1, opened), t + 1)
        for head in range(q.size(2)):
            weights = (k[row, seen, head // groups] @ q[row, t, head] / q.size(3) ** 0.5).softmax(0)
            y[row, t, head] = weights @ v[row, seen, head // groups]
    return y


SMALL_BANDS = [(1, 4), (7, 1), (7, 2), (7, 7), (7, 9), (6, 5), (9, 8), (24, 8), (23, 5), (300, 300)]
FUSED_BANDS = [(520, 600), (530, 400)]  # a CPU takes the fused kernel above 512 keys: one block, and several


@pytest.mark.parametrize("length, window", SMALL_BANDS + FUSED_BANDS)
@pytest.mark.parametrize("isolated", [False, True])
def test_banded_attention_equals_the_plain_one(length, window, isolated, monkeypatch):
    fused_calls = []
    before(F, "scaled_dot_product_attention", lambda *_: fused_calls.append(1), monkeypatch.setattr)
    torch.manual_seed(length)
    tokens, (q, k, v) = text(2, length), (torch.randn(2, length, heads, 8) for heads in (4, 2, 2))
    shape = tiny_config(**PLAIN | dict(doc_attention=isolated, attn_window=window, short_layers=(0,), short_window=3))
    for short, width in (False, window), (True, 3):
        assert_close(
            elt.Context(shape, tokens).attend(q, k, v, short), plain_attention(q, k, v, tokens, width, isolated)
        )
    assert bool(fused_calls) == ((length, window) in FUSED_BANDS)


@pytest.mark.parametrize("isolated", [False, True])
def test_the_gpus_flex_attention_equals_the_banded_one_and_compiles_once(isolated):
    model = random_model(**PLAIN | dict(num_layers=1, l_max=1, model_dim=64, attn_window=40, doc_attention=isolated))
    graphs = []
    with quick_compiler(), torch.no_grad():
        for window in 40, 20:
            tokens, model.compiles = text(2, 128, seed=window), False
            expected = model(tokens, 1, model.context(tokens, window))
            model.compiles = True
            flex = elt.Context(model.shape, tokens, window, flex=True)
            assert_close(model(tokens, 1, flex), expected, atol=1e-4, rtol=1e-4)
            graphs.append(elt.graphs_compiled())
    assert graphs[0] == graphs[1]


def plain_rope(x, turning):
    half = x.size(-1) // 2
    speeds = torch.tensor([10000 ** (-i / turning) if i < turning else 0 for i in range(half)])
    angles = torch.arange(x.size(1))[:, None, None] * speeds
    turned = torch.complex(x[..., :half], x[..., half:]) * torch.exp(-1j * angles)
    return torch.cat([turned.real, turned.imag], -1)


@pytest.mark.parametrize("rope_dims, exclusive", [(4, False), (0, True)])
def test_an_attention_layer_follows_its_formulas(rope_dims, exclusive):
    knobs = dict(model_dim=32, num_heads=4, num_kv_heads=2, rope_dims=rope_dims, xsa_last_n=int(exclusive))
    model = random_model(**PLAIN | knobs)
    layer, tokens, x = model.blocks[-1].attention, text(2, 9), torch.randn(2, 9, 32)
    q, k, v = ((x @ weight.T).view(2, 9, -1, 8) for weight in layer.qkv.weight.split([32, 16, 16]))
    q, k = (plain_rope(part / part.square().mean(-1, keepdim=True).sqrt(), (rope_dims or 8) // 2) for part in (q, k))
    y = plain_attention(q * layer.query_gain, k, v, tokens, 16, False)
    own = (v / v.norm(dim=-1, keepdim=True)).repeat_interleave(2, 2)
    y = y - exclusive * (y * own).sum(-1, keepdim=True) * own
    assert_close(layer(x, model.context(tokens)), y.flatten(2) @ layer.out.weight.T, atol=1e-4, rtol=1e-4)


def test_smear_blends_each_embedding_with_the_one_before():
    model, tokens = random_model(**PLAIN | dict(smear_gate=True)), text(2, 9)
    x, gate = elt.norm(model.embed(tokens)), model.smear.sigmoid()
    assert_close(model.embedding(tokens, model.context(tokens)), (1 - gate) * x + gate * F.pad(x, (0, 0, 1, -1)))


def test_the_input_smear_follows_its_formula_and_stops_at_bos():
    model, tokens = random_model(**PLAIN | dict(input_smear=True, gate_window=5, doc_attention=True)), text(2, 30)
    x, smear = model.embed(tokens), model.input_smear
    gate = smear.scale * (x[..., :5] @ smear.gate).sigmoid() * (tokens != BOS)
    expected = elt.norm(x + gate[..., None] * F.pad(x, (0, 0, 1, -1)))
    assert_close(model.embedding(tokens, model.context(tokens)), expected)


def test_two_lanes_follow_their_formula_and_the_head_reads_their_mean():
    model, tokens = random_model(**PLAIN | dict(l_max=1, lane_start=1, reinject=True)), text(2, 12)
    context = model.context(tokens)
    x0 = model.embedding(tokens, context)
    lanes = [model.blocks[0](x0, x0, None, model.blocks[0].scales[0], context)] * 2
    for block in model.blocks[1:]:
        attended = block.scales[0, 0] * block.attention(elt.norm(block.mix[0] * lanes[0] + block.mix[1] * x0), context)
        fed = block.scales[0, 1] * block.mlp(elt.norm(lanes[1]))
        lanes = [r * lane + p * attended + q * fed for lane, (r, p, q) in zip(lanes, block.lane_weights, strict=True)]
    assert_close(model(tokens), (lanes[0] + lanes[1]) / 2)


@pytest.mark.parametrize("window", [1, 64, 128, 129, 130, 256, 257, 300, 5000])
def test_the_block_mask_is_the_one_that_torch_builds(window):
    documents = (torch.rand(2, 1024, generator=torch.Generator().manual_seed(0)) < 1 / 400).cumsum(1).int()
    ours = elt.block_mask(documents, window)
    theirs = create_block_mask(ours.mask_mod, 2, None, 1024, 1024, "cpu")
    for name in "kv_num_blocks", "kv_indices", "full_kv_num_blocks", "full_kv_indices", "q_indices":
        assert torch.equal(getattr(ours, name), getattr(theirs, name)), name


def test_a_bigram_embedding_depends_on_exactly_two_tokens():
    model = random_model(**PLAIN | dict(bigram_vocab_size=997, bigram_dim=8))
    tokens = torch.tensor([[2, 3, 4], [9, 3, 4], [2, 9, 4]])
    last = model.embedding(tokens, model.context(tokens))[:, -1]
    assert_close(last[0], last[1])
    assert (last[0] - last[2]).abs().max() > 1e-3


def plain_followers(orders, row, window):
    """For one row, each position's heads: a search back through its document."""
    for t in range(len(row)):
        opened, heads = max([0] + [i for i in range(t + 1) if row[i] == BOS]), []
        for n in sorted(set(orders)):
            ends = range(t - 1, max(opened + n - 2, t - window), -1)
            found = [row[end + 1] for end in ends if row[end - n + 1 : end + 1] == row[t - n + 1 : t + 1]]
            heads += (found + [-1] * len(orders))[: orders.count(n)]
        yield heads


@pytest.mark.parametrize("orders", [(1,), (1, 1, 1, 2, 2, 3, 5), (4, 2, 4, 9)])
@pytest.mark.parametrize("length, window", [(1, 4), (3, 1), (90, 6), (90, 200)])
def test_ngram_heads_find_what_a_plain_search_finds(orders, length, window):
    torch.manual_seed(length)
    tokens = torch.tensor([0, 65535, BOS])[torch.multinomial(torch.tensor([20.0, 10, 1]), 3 * length, True)].view(3, -1)
    shape = tiny_config(**PLAIN | dict(ngram_heads=orders, doc_attention=True))
    expected = [list(plain_followers(orders, row, window)) for row in tokens.tolist()]
    assert elt.Context(shape, tokens, window).followers.tolist() == expected


def test_an_ngram_head_raises_the_token_that_it_found_and_does_nothing_without_one():
    plain, tokens = random_model(**PLAIN), torch.tensor([[2, 3, 4, 5, 2]])
    model = sibling(plain, ngram_heads=(1,))
    gain = logits(model, tokens)[0] - logits(plain, tokens)[0]
    assert not gain[:4].any() and gain[4].argmax() == 3


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_ngram_logits_add_each_heads_gate_to_its_token_and_to_no_other(dtype):
    plain = random_model(**PLAIN | dict(vocab_size=2000, ngram_heads=(1, 1, 1, 2)))
    model = sibling(plain, ngram_logits=True)
    plain.dtype = model.dtype = dtype
    for heads in plain.ngrams, model.ngrams:  # so that every gate is the same
        for parameter in heads.gate, heads.agreement, heads.fit:
            parameter.zero_()
        heads.bias.fill_(1)
    model.ngrams.boost.copy_(torch.tensor([1.0, 0.5, 0.25, 2.0]))
    tokens = torch.tensor([[5, 1999, 5, 257, 7, 5, 1999, 7, 5]])
    gate = F.softplus(torch.tensor(1.0), 2) / 2
    expected = torch.zeros(2000)
    expected[1999] = 2 * gate * (1 + 0.25 + 2)  # the latest and third latest 5, and the pair 7 5
    expected[257] = 2 * gate * 0.5
    gain = logits(model, tokens)[0] - logits(plain, tokens)[0]
    assert_close(gain[-1], expected, atol=0, rtol=0.02 if dtype == torch.bfloat16 else 1e-5)
    assert not gain[:2].any()


def test_passes_beyond_l_max_take_shrinking_steps_and_no_other_pass_changes():
    plain, tokens = random_model(**PLAIN), text(2, 12)
    model = sibling(plain, overrun_step=0.25)
    context = model.context(tokens)
    exits = model.exits(tokens, 4, context)
    assert torch.equal(exits[1].x, plain.exits(tokens, 2, context)[1].x)
    for earlier, later, step in (exits[1], exits[2], 1 / 4), (exits[2], exits[3], 1 / 16):
        whole_step = plain.run(earlier, plain.core, 1, context).x - earlier.x
        assert_close(later.x, earlier.x + step * whole_step)


@pytest.mark.parametrize("dim, heads", [(16, 1), (132, 2)])
def test_recall_follows_its_formula_with_each_passs_own_scales(dim, heads):
    plain = random_model(**PLAIN | dict(model_dim=dim, pass_scales=True, doc_attention=True))
    model, tokens = sibling(plain, recall_after=1), text(2, 14)
    recall, context = model.recall, model.context(tokens)
    first, second = model.exits(tokens, 2, context)
    x = plain.run(first, plain.core, 1, context).x
    opens = ((tokens == BOS) | (torch.arange(14) == 0))[..., None]

    state = elt.norm(x)
    to_query, to_key = (2 * state @ weight.T for weight in recall.qk.weight.chunk(2))
    token_gate, out_gate = (2 * (0.3 * state @ gate).sigmoid()[..., None] for gate in recall.gates)
    query_scale, out_scale = recall.scales[1]
    q = state * (1 + query_scale) + to_query
    k = torch.where(opens, 4 * recall.sink, elt.norm(state + to_key).roll(1, 1))
    v = torch.where(opens, 0, elt.norm(model.embed(tokens)) * token_gate)
    y = plain_attention(*(part.view(2, 14, heads, -1) for part in (q, k, v)), tokens, 16, True).flatten(2)
    added = (y + 2 * y @ recall.blend.weight.T) * out_gate * out_scale * x.square().mean(-1, keepdim=True).sqrt()
    assert added.abs().max() > 0.1
    assert_close(second.x, x + added, atol=1e-4, rtol=1e-4)


def test_recall_starts_by_changing_nothing():
    plain, model = (elt.new_model(tiny_config(**PLAIN, zero_init=False, recall_after=layer)) for layer in (-1, 1))
    model.load_state_dict(plain.state_dict(), strict=False)
    assert torch.equal(logits(model, text(2, 12)), logits(plain, text(2, 12)))


def test_logits_are_tied_and_capped():
    model, hidden = random_model(**PLAIN | dict(logit_softcap=0.5)), torch.randn(5, 16)
    assert_close(model.logits(hidden), 0.5 * torch.tanh(elt.norm(hidden) @ model.embed.weight.T / 0.5))


@pytest.mark.parametrize("start, end", [(1, 1), (0, 2), (0, 1), (1, 2)])
@pytest.mark.parametrize("loops", [1, 2, 3])
def test_a_looped_model_is_a_flat_one_with_its_core_repeated(start, end, loops):
    looped, tokens = random_model(**PLAIN | dict(loop_start=start, loop_end=end, reinject=True)), text(2, 12)
    order = [*range(start), *[*range(start, end + 1)] * loops, *range(end + 1, 3)]
    unrolled = sibling(looped, l_max=1, num_layers=len(order))
    for block, layer in zip(unrolled.blocks, order, strict=True):
        block.load_state_dict(looped.blocks[layer].state_dict())
    assert_close(logits(looped, tokens, loops), logits(unrolled, tokens))


@pytest.mark.parametrize("start, end", [(1, 2), (0, 4), (3, 4)])
def test_every_depth_is_defined_and_is_a_prefix_of_a_deeper_pass(start, end):
    model, tokens = random_model(**FULL | dict(loop_start=start, loop_end=end)), text(2, 12)
    context = model.context(tokens)
    exits = [model.finish(state, context) for state in model.exits(tokens, 5, context)]
    assert all(torch.equal(hidden, model(tokens, loops)) for loops, hidden in enumerate(exits, 1))
    assert all((a - b).abs().max() > 1e-3 for a, b in itertools.pairwise(exits))


@pytest.mark.parametrize("isolated", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_no_position_sees_a_later_token_or_another_row(isolated, seed):
    model, tokens, cut = random_model(**FULL | dict(doc_attention=isolated)), text(2, 37, seed), 1 + 17 * seed
    edited = text(2, 37, seed + 10)
    edited[0, :cut] = tokens[0, :cut]
    assert torch.equal(logits(model, tokens)[0, :cut], logits(model, edited)[0, :cut])
    assert_close(logits(model, tokens[:1, :cut]), logits(model, tokens)[:1, :cut], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("isolated", [False, True])
def test_nothing_crosses_bos_when_documents_are_isolated(isolated):
    model = random_model(**FULL | dict(doc_attention=isolated))
    rows = logits(model, torch.tensor([[BOS, 2, 3, 4, BOS, 5, 6, 7], [BOS, 8, 9, 9, BOS, 5, 6, 7]]))
    assert torch.allclose(rows[0, 4:], rows[1, 4:], atol=1e-6) == isolated


def test_layer_grain_weighs_what_each_layer_and_pass_added():
    plain, tokens = random_model(**PLAIN), text(2, 12)
    model = sibling(plain, layer_grain=True)
    assert model.grain_names == ["embed", "layer0.pass1", "layer1.pass1", "layer1.pass2", "layer2.pass1"]
    context = plain.context(tokens)
    states = [elt.State(x0 := plain.embedding(tokens, context), x0, {}, None)]
    for layer in 0, 1, 1, 2:
        states.append(plain.run(states[-1], range(layer, layer + 1), 0, context))
    added = torch.stack([x0, *(after.x - before.x for before, after in itertools.pairwise(states))])
    assert_close(model(tokens), torch.einsum("g,gbtd->btd", model.grain, added))
    model.grain.fill_(1)
    assert_close(model(tokens), plain(tokens))


TESTED_APART = "canonical_pairs", "ngram_logits"
OTHER_VALUES = dict(
    leaky_slope=0.0, loop_start=0, loop_end=2, l_max=3, attn_window=5, short_window=2, short_layers=(), rope_dims=0,
    rope_base=10.0, mlp_only_layers=(1,), xsa_last_n=1, parallel_start=2, unet="gated", bigram_vocab_size=64,
    logit_softcap=1.0, ngram_heads=(1, 2), lane_start=1, recall_after=1,
) | {name: True for name, value in PLAIN.items() if value is False and name not in TESTED_APART}  # fmt: skip


def test_each_knob_changes_the_output_compiled_or_not():
    """All share one compiler cache, where a knob without a guard would get another model's graph."""
    base, tokens = random_model(**PLAIN | dict(short_layers=(0,), short_window=4)), text(2, 12)
    with quick_compiler(), torch.no_grad():
        unchanged = logits(base, tokens)
        for change in [{}, *({name: value} for name, value in OTHER_VALUES.items())]:
            model = sibling(base, **change)
            eager, model.compiles = logits(model, tokens), True
            assert ((eager - unchanged).abs().max() > 1e-3) == bool(change), change
            assert torch.allclose(logits(model, tokens), eager, atol=1e-4), change


@pytest.mark.parametrize("preset, published", [("sp8192-ppm", 35.9e6), ("domination-v2", 26.8e6)])
def test_the_published_recipes_have_their_parameter_counts(preset, published):
    with torch.device("meta"):
        model = elt.Model(elt.load_config({"PRESET": preset}))
    assert sum(parameter.numel() for parameter in model.parameters()) == pytest.approx(published, rel=0.01)


def test_the_papers_model_has_neither_prelude_nor_coda():
    with torch.device("meta"):
        model = elt.Model(elt.load_config({"PRESET": "elt"}))
    assert (len(model.prelude), len(model.coda), model.shape.l_max) == (0, 0, 4)


@pytest.mark.parametrize("zero_init", [False, True])
def test_first_weights_are_orthogonal_and_follow_the_seed(zero_init):
    first, again, other = (
        elt.new_model(tiny_config(**PLAIN, seed=seed, ortho_init=True, zero_init=zero_init)) for seed in (1, 1, 2)
    )
    assert_close(first.state_dict(), again.state_dict(), atol=0, rtol=0)
    assert not torch.equal(first.embed.weight, other.embed.weight)
    for block in first.blocks:
        for weight in *block.attention.qkv.weight.split([16, 8, 8]), block.up.weight:
            assert torch.allclose(torch.linalg.svdvals(weight), torch.ones(1), atol=1e-5)
        for weight in block.attention.out.weight, block.down.weight:
            assert torch.allclose(
                torch.linalg.svdvals(weight), torch.tensor(0 if zero_init else 6**-0.5).float(), atol=1e-5
            )


def test_scoring_and_then_training_at_a_new_length():
    model = random_model(**FULL).requires_grad_(True)
    with torch.inference_mode():
        model(text(1, 24))
    for length in 24, 10:
        model.zero_grad()
        logits(model, text(2, length)).square().mean().backward()
        assert all(parameter.grad.abs().max() > 0 for parameter in model.parameters())


def test_bfloat16_stays_bfloat16_and_close_to_float32():
    model, tokens = random_model(**FULL), text(2, 24)
    exact, model.dtype = logits(model, tokens), torch.bfloat16
    assert model(tokens).dtype == torch.bfloat16 and logits(model, tokens).dtype == torch.float32
    assert 0 < (logits(model, tokens) - exact).norm() / exact.norm() < 0.1


def test_folding_scales_into_matrices_changes_no_output_and_no_gradient(monkeypatch):
    model = random_model(**EVERY_PIECE | dict(lane_start=2)).requires_grad_(True)
    tokens = torch.randint(20, (2, 9), generator=torch.Generator().manual_seed(0))
    folded = []

    def folding(module, inputs):
        nodes = len(module.graph.nodes)
        elt.fold_scales(module)
        folded.append(len(module.graph.nodes) - nodes)  # a fold adds two nodes and removes one
        return module

    def outputs_and_gradients():
        hidden = model(tokens)
        return hidden, torch.autograd.grad(hidden.sin().mean(), list(model.parameters()), allow_unused=True)

    expected = outputs_and_gradients()
    model.compiles = True
    with quick_compiler(), monkeypatch.context() as patch:
        patch.setattr(elt, "backend", folding)
        assert_close(outputs_and_gradients(), expected, atol=1e-4, rtol=1e-3)
    assert max(folded) == 2  # attention's and the MLP's
