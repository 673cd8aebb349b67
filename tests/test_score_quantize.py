"""The script's quantizer on Hugging Face models."""

import copy

import pytest
import torch

import train_elt as elt

transformers = pytest.importorskip("transformers")

from eltkit.score.quantize import RECIPES, calibrate, load_weights, quantize_model  # noqa: E402

SIZES = dict(vocab_size=150, hidden_size=32, num_hidden_layers=1, num_attention_heads=2, max_position_embeddings=24)
LLAMA = dict(intermediate_size=48, num_key_value_heads=1, head_dim=16, initializer_range=0.1)
KINDS = {
    "gpt2": dict(initializer_range=0.1),  # transposed matrices, biases, a position table and a tied head
    "llama": LLAMA | dict(tie_word_embeddings=False),
    "gemma2": LLAMA,  # a scaled embedding and capped logits
    "opt": dict(ffn_dim=48, word_embed_proj_dim=16, init_std=0.1),  # a position table that is given a mask
    "mixtral": LLAMA | dict(num_local_experts=3),  # stacked matrices
}
ROWS = torch.randint(3, 150, (24, 24), generator=torch.Generator().manual_seed(0))


def tiny(kind):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES, **KINDS[kind])
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def cap_of(model, bits):
    return model.num_parameters() * bits // 8


@torch.no_grad()
def divergence(model, other):
    p, q = (network(ROWS).logits.log_softmax(-1) for network in (model, other))
    return (p.exp() * (p - q)).sum().item()


@pytest.mark.parametrize("kind, recipe", [*((kind, "fisher") for kind in KINDS), ("gpt2", "rowwise")])
def test_the_bytes_fit_the_cap_and_alone_give_every_weight_that_is_scored(kind, recipe):
    original = tiny(kind)
    model = copy.deepcopy(original)
    blob = quantize_model(model, ROWS[:8], cap_of(model, 6), recipe)
    assert 0.99 * cap_of(model, 6) < len(blob) <= cap_of(model, 6)
    assert 0 < divergence(original, model) / ROWS.numel() < 0.005
    assert all(parameter.requires_grad and parameter.grad is None for parameter in model.parameters())
    assert not any(module._forward_hooks for module in model.modules())

    blank = tiny(kind).requires_grad_(False)
    for parameter in blank.parameters():
        parameter.fill_(torch.nan)
    load_weights(blank, blob)
    assert all(map(torch.equal, blank.parameters(), model.parameters()))


@pytest.mark.parametrize(
    "kind, name, path",
    [
        ("gpt2", "embed", "transformer.wte"),
        ("gpt2", "network.transformer.h.0.mlp.c_fc", "transformer.h.0.mlp.c_fc"),
        ("llama", "head", "lm_head"),
        ("gemma2", "embed", "model.embed_tokens"),
    ],
)
def test_the_curvature_predicts_the_divergence_that_noise_causes(kind, name, path):
    model = tiny(kind)
    predicted = 1e-2**2 / 2 * calibrate(model, ROWS, "fisher")[name].across.trace().item()
    found = 0
    for _ in range(8):
        noisy = copy.deepcopy(model)
        weight = noisy.get_submodule(path).weight.data
        weight += 1e-2 * torch.randn_like(weight)
        found += divergence(model, noisy) / 8
    assert 0.7 < found / predicted < 1.4


def test_our_recipe_loses_less_than_the_published_one():
    losses = {}
    for recipe in RECIPES:
        model = tiny("gpt2")
        quantize_model(model, ROWS, cap_of(model, 5), recipe)
        losses[recipe] = divergence(tiny("gpt2"), model)
    assert losses["fisher"] < 0.8 * losses["rowwise"]


@pytest.mark.parametrize(
    "rows, cap, recipe, message",
    [
        (ROWS, 500, "fisher", "cannot fit in 500 bytes: it needs at least"),
        (ROWS, 10**6, "nearest", "fisher or rowwise"),
        (ROWS[:0], 10**6, "fisher", "no text to calibrate"),
    ],
)
def test_bad_input_is_refused_and_changes_nothing(rows, cap, recipe, message):
    model = tiny("llama")
    with pytest.raises(elt.UserError, match=message):
        quantize_model(model, rows, cap, recipe)
    assert all(map(torch.equal, model.parameters(), tiny("llama").parameters()))
