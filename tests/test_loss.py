"""ILSD against its formula, written out with one whole forward pass for each exit."""

import math

import pytest
import torch
import torch.nn.functional as F
from harness import before, flat, quick_compiler
from support import EVERY_PIECE, random_model, tiny_config
from torch.testing import assert_close

import train_elt as elt

SHAPE = dict(vocab_size=20, model_dim=16, rope_dims=4, num_layers=3, loop_start=1, loop_end=1, l_max=4)
PAPER = dict(
    ilsd_weight=1.0, ilsd_temperature=1.0, ilsd_entropy_floor=0.99, ilsd_floor_weight=0.0, ilsd_entropy_curvature=0.0,
    ilsd_logit_curvature=0.0,
)  # fmt: skip
EXTRAS = dict(
    ilsd_weight=0.5, ilsd_temperature=2.0, ilsd_floor_weight=3.0, ilsd_entropy_curvature=500.0, ilsd_logit_curvature=2.0
)
ROWS = torch.randint(1, 20, (3, 11), generator=torch.Generator().manual_seed(0))


def objective(model, cfg, few=3, depth=2, lam=0.3, rows=ROWS):
    weights = [torch.full((count, 1), 1 / (count * 10), device=rows.device) for count in (3, few)]
    return elt.Objective(model, cfg)(elt.Batch(rows, *weights), elt.Plan(cfg.l_max, depth, lam))


def plain_loss(model, cfg, few, depth, lam):
    def nats(logits, rows):
        return F.cross_entropy(logits.mT, rows[:, 1:])

    def bend(values):
        return sum((values[i + 1] - 2 * values[i] + values[i - 1]).square().mean() for i in (1, 2)) / 2

    exits = [model.logits(model(ROWS[:few, :-1], loops)) for loops in (1, 2, 3, 4)]
    student, teacher = exits[depth - 1], (exits[-1].detach() / cfg.ilsd_temperature).softmax(-1)
    entropies = [torch.distributions.Categorical(logits=logits).entropy() / math.log(20) for logits in exits]
    soft = (
        F.cross_entropy(student.mT, teacher.mT)
        + cfg.ilsd_floor_weight * sum((cfg.ilsd_entropy_floor - h).clamp(min=0).mean() for h in entropies) / 4
        + cfg.ilsd_entropy_curvature * bend(entropies)
        + cfg.ilsd_logit_curvature * bend([logits[:, ::8] for logits in exits])
    )
    whole = nats(model.logits(model(ROWS[:, :-1], 4)), ROWS)
    return whole + cfg.ilsd_weight * (lam * nats(student, ROWS[:few]) + (1 - lam) * soft)


def gradient(loss, model):
    return flat(torch.autograd.grad(loss, list(model.parameters())))


@pytest.mark.parametrize("knobs", [{}, *({name: value} for name, value in EXTRAS.items()), EXTRAS])
@pytest.mark.parametrize("few, depth, lam", [(3, 1, 0.0), (2, 3, 0.3), (1, 2, 1.0)])
def test_the_loss_and_its_gradient_equal_the_formula(knobs, few, depth, lam):
    model, cfg = random_model(**SHAPE).requires_grad_(True), tiny_config(**SHAPE | PAPER | knobs)
    loss, expected = objective(model, cfg, few, depth, lam)["loss"], plain_loss(model, cfg, few, depth, lam)
    assert_close(loss, expected)
    assert_close(gradient(loss, model), gradient(expected, model), atol=1e-4, rtol=1e-3)


def test_a_student_on_fewer_rows_gets_their_skips_grain_lanes_and_documents():
    shape = SHAPE | EVERY_PIECE | dict(lane_start=2)
    model, cfg = random_model(**shape), tiny_config(**shape | PAPER | EXTRAS)
    assert_close(objective(model, cfg, 2, 1, 0.3)["loss"], plain_loss(model, cfg, 2, 1, 0.3))


def test_without_a_student_the_loss_is_the_cross_entropy():
    model = random_model(**SHAPE)
    expected = F.cross_entropy(model.logits(model(ROWS[:, :-1])).mT, ROWS[:, 1:])
    assert_close(objective(model, tiny_config(**SHAPE), depth=0), dict(loss=expected, teacher=expected))


def test_distillation_does_not_move_the_teacher():
    student, teacher = (torch.randn(2, 5, 20, requires_grad=True) for _ in range(2))
    terms = elt.student_terms(tiny_config(**PAPER), student, [teacher], ROWS[:2, :5], torch.tensor(0.0))
    terms["ilsd"].sum().backward()
    assert teacher.grad is None
    assert_close(student.grad, student.softmax(-1) - teacher.softmax(-1))


@pytest.mark.parametrize(
    "knobs, depth, codas, terms",
    [
        ({}, 0, [3], set()),
        ({}, 2, [3 + 1], {"student", "distill"}),
        (dict(ilsd_floor_weight=1.0), 2, [3 + 1 + 1 + 1], {"student", "distill", "entropy_floor"}),
    ],
)
def test_the_student_shares_the_teachers_pass_and_a_term_at_zero_is_not_computed(
    knobs, depth, codas, terms, monkeypatch
):
    model, rows_seen = random_model(**SHAPE), {}
    before(
        elt.Block, "forward", lambda block, x, *_: rows_seen.setdefault(block, []).append(len(x)), monkeypatch.setattr
    )
    assert set(objective(model, tiny_config(**SHAPE | PAPER | knobs), 1, depth)) == {"loss", "teacher"} | terms
    assert [rows_seen[block] for block in model.blocks] == [[3], [3] * 4, codas]


def test_each_knob_changes_the_loss_compiled_or_not():
    model, knobs, losses = random_model(**SHAPE), SHAPE | PAPER, []
    with quick_compiler():
        for change in [{}, *({name: value} for name, value in EXTRAS.items()), dict(ilsd_entropy_floor=1.0)]:
            cfg, model.compiles = tiny_config(**(knobs := knobs | change)), False
            losses.append(objective(model, cfg)["loss"].item())
            model.compiles = True
            assert objective(model, cfg)["loss"].item() == pytest.approx(losses[-1], abs=1e-4), change
        losses += [objective(model, cfg, **draw)["loss"].item() for draw in (dict(lam=0.9), dict(depth=1))]
    assert torch.tensor(losses).sort().values.diff().min() > 2e-4


def test_activation_checkpointing_leaves_the_gradient_alone():
    model, cfg = random_model(**SHAPE | EVERY_PIECE).requires_grad_(True), tiny_config(**SHAPE | EVERY_PIECE)
    kept = gradient(objective(model, cfg, 1)["loss"], model)
    model.recomputes = True
    assert_close(gradient(objective(model, cfg, 1)["loss"], model), kept)


def test_a_pass_stays_on_its_device_and_reads_nothing_back():
    """The meta device holds no values, so a read by the host raises there, and so does a stray CPU tensor."""
    model = random_model(**SHAPE | EVERY_PIECE).to("meta").requires_grad_(True)
    model.dtype = torch.bfloat16
    loss = objective(model, tiny_config(**SHAPE | EVERY_PIECE | PAPER), 1, rows=ROWS.to("meta"))["loss"]
    assert gradient(loss, model).is_meta and loss.dtype == torch.float32
