"""Muon and AdamW against torch's own, the schedules, and the running average."""

import copy

import pytest
import torch
from harness import flat
from support import random_model, tiny_config
from torch.testing import assert_close

import train_elt as elt

STEADY = dict(
    vocab_size=20, model_dim=16, rope_dims=4, warmdown_frac=0.0, grad_clip_norm=0.0, muon_ramp_frac=0.0,
    muon_row_normalize=False, muon_polar_express=False, muon_momentum=0.9, matrix_lr=0.02, muon_wd=0.5,
    tied_embed_lr=0.03, embed_wd=0.2, scalar_lr=0.01, adam_wd=0.1,
)  # fmt: skip


def new_optimizer(**fields):
    model = random_model(**STEADY | fields).requires_grad_(True)
    return elt.Optimizer(model, tiny_config(**STEADY | fields), elt.World())


def draw_gradients(model, seed):
    torch.manual_seed(seed)
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)


def after_steps(optimizer, steps=range(3), progress=0.5):
    for step in steps:
        draw_gradients(optimizer.model, step)
        optimizer.step(step, progress)
    return flat(optimizer.model.parameters())


def maps(model, tensor_of):
    """Each matrix, with queries, keys and values apart."""
    linears = [module for module in model.modules() if isinstance(module, elt.Linear)]
    return [part for linear in linears for part in tensor_of(linear.weight).split(linear.parts)]


def test_matrices_move_as_under_torchs_muon():
    optimizer = new_optimizer()
    start = [weight.clone() for weight in maps(optimizer.model, torch.detach)]
    twins = [weight.clone().requires_grad_() for weight in start]
    oracle = torch.optim.Muon(twins, lr=0.02, weight_decay=0.5, momentum=0.9, nesterov=True)
    for step in range(4):
        draw_gradients(optimizer.model, step)
        for twin, gradient in zip(twins, maps(optimizer.model, lambda weight: weight.grad), strict=True):
            twin.grad = gradient.clone()
        oracle.step()
        optimizer.step(step, 0.5)
    for ours, theirs, first in zip(maps(optimizer.model, torch.detach), twins, start, strict=True):
        # The oracle computes in bfloat16, and leaves no margin when it scales a matrix to unit norm.
        assert (ours - theirs).norm() < 0.06 * (theirs - first).norm()


@pytest.mark.parametrize("coefficients", [elt.NEWTON_SCHULZ, elt.POLAR_EXPRESS])
@pytest.mark.parametrize("size", [(8, 24), (24, 8), (1, 8)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_orthogonalizing_keeps_singular_vectors_and_brings_values_near_one(coefficients, size, dtype):
    torch.manual_seed(0)
    stack = torch.randn(3, *size) * torch.tensor([1e-4, 1, 1e4])[:, None, None]
    u, _, vh = torch.linalg.svd(stack, full_matrices=False)
    inner = u.mT @ elt.orthogonalize(stack.to(dtype), coefficients).float() @ vh.mT
    values = inner.diagonal(0, 1, 2)
    assert values.min() > 0.6 and values.max() < 1.25
    assert (inner - values.diag_embed()).abs().max() < (1e-3 if dtype == torch.float32 else 0.15)


def test_a_zero_gradient_gives_a_zero_direction():
    assert not new_optimizer(muon_row_normalize=True).directions(torch.zeros(2, 4, 8), 2).any()


def test_row_normalizing_makes_the_direction_blind_to_each_rows_scale():
    optimizer, stack = new_optimizer(muon_row_normalize=True), torch.randn(2, 4, 8)
    scaled = stack * torch.logspace(-2, 2, 4)[:, None]
    assert_close(optimizer.directions(scaled, 2), optimizer.directions(stack, 2), atol=1e-4, rtol=0)


def test_all_but_matrices_move_as_under_torchs_adamw():
    optimizer = new_optimizer(beta1=0.8, beta2=0.9, warmdown_frac=1.0, final_lr=0.0)
    twin = copy.deepcopy(optimizer.model)
    small = [name for name, _ in twin.named_parameters() if not name.endswith(".weight")]
    groups = [
        dict(params=[twin.embed.weight], lr=0.03 / 2, weight_decay=0.2),
        dict(params=[twin.get_parameter(name) for name in small], lr=0.01 / 2, weight_decay=0.1),
    ]
    oracle = torch.optim.AdamW(groups, betas=(0.8, 0.9))
    for step in range(3):
        draw_gradients(twin, step)
        oracle.step()
    after_steps(optimizer, progress=0.5)
    for name in "embed.weight", *small:
        assert_close(optimizer.model.get_parameter(name), twin.get_parameter(name))


@pytest.mark.parametrize(
    "change",
    [
        dict(muon_ramp_frac=0.9), dict(muon_momentum=0.5), dict(muon_wd=0.0), dict(muon_row_normalize=True),
        dict(muon_polar_express=True), dict(matrix_lr=0.01), dict(warmdown_frac=0.9),
    ],
)  # fmt: skip
def test_each_knob_changes_the_update(change):
    knobs = dict(muon_momentum_start=0.1)
    assert (after_steps(new_optimizer(**knobs | change)) - after_steps(new_optimizer(**knobs))).abs().max() > 1e-3


@pytest.mark.parametrize("progress, momentum", [(0.0, 0.5), (0.2, 0.7), (0.4, 0.9), (1.0, 0.9)])
def test_momentum_ramps_over_a_share_of_the_budget(progress, momentum):
    ramped = new_optimizer(muon_momentum_start=0.5, muon_ramp_frac=0.4)
    assert_close(after_steps(ramped, progress=progress), after_steps(new_optimizer(muon_momentum=momentum)))


def test_rates_hold_and_then_fall_linearly_to_their_floor():
    cfg = tiny_config(warmdown_frac=0.5, final_lr=0.1)
    assert [elt.rate_scale(cfg, progress) for progress in (0, 0.5, 0.75, 1)] == pytest.approx([1, 1, 0.55, 0.1])


@pytest.mark.parametrize("limit", [0.0, 0.5, 1e6])
def test_clipping_scales_the_whole_gradient_and_reports_its_norm(limit):
    optimizer = new_optimizer(grad_clip_norm=limit)
    draw_gradients(optimizer.model, 0)
    norm = flat(parameter.grad for parameter in optimizer.parameters).norm()
    matrices = flat(maps(optimizer.model, lambda weight: weight.grad)).norm()
    assert_close(optimizer.step(0, 0.5), norm)
    assert_close(flat(optimizer.momenta).norm(), 0.1 * matrices * min((limit or norm) / norm, 1))
    assert all(parameter.grad is None for parameter in optimizer.parameters)


def test_the_average_forgets_the_first_weights_at_once():
    optimizer = new_optimizer(ema_decay=0.9999)
    assert torch.equal(after_steps(optimizer, [0]), flat(optimizer.averages))


def test_late_in_a_bfloat16_run_the_average_still_moves_at_its_decay():
    optimizer = new_optimizer(ema_decay=0.999)
    optimizer.model.dtype, old = torch.bfloat16, flat(optimizer.averages)
    new = after_steps(optimizer, [100_000])
    assert_close((flat(optimizer.averages) - old).norm(), 0.001 * (new - old).norm(), rtol=0.01, atol=0)


def test_restored_state_goes_on_exactly():
    first, second = new_optimizer(), new_optimizer(seed=5)
    after_steps(first)
    second.restore(copy.deepcopy(first.state()))
    assert torch.equal(after_steps(first, range(3, 6)), after_steps(second, range(3, 6)))
    assert torch.equal(flat(first.averages), flat(second.averages))


def test_min_lr_is_a_floor_as_upstreams_is():
    cfg = tiny_config(warmdown_frac=0.8, final_lr=0.0, min_lr=0.25)
    rates = [elt.rate_scale(cfg, progress) for progress in (0.2, 0.6, 0.8, 0.9, 1)]
    assert rates == pytest.approx([1, 0.5, 0.25, 0.25, 0.25])
