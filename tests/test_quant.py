"""Calibration, rounding and the search for the cap."""

import copy
import dataclasses
import itertools
import re

import numpy as np
import pytest
import torch
from support import EVERY_PIECE, random_model, run_tiny, tiny_config, tiny_env

import train_elt as elt
from eltkit.bench.quant import batches, divergence_nats, float_model
from eltkit.cli import dispatch
from eltkit.runs import stored_config

WORLD, HASH = elt.World(), elt.sha256(b"a tokenizer")
RECIPES = "fisher", "rowwise"
SMALL = dict(vocab_size=48, num_layers=2, loop_start=0, loop_end=0, model_dim=16, rope_dims=4, mlp_mult=1.0)


def calibrated(model, rows=4, **fields):
    cfg = tiny_config(**dataclasses.asdict(model.shape) | fields)
    tokens = torch.randint(cfg.vocab_size, (rows, 33), generator=torch.Generator().manual_seed(0))
    return elt.calibrate(model, [tokens], cfg, WORLD), cfg


def export(model, cap=10**9, **fields):
    return elt.export_model(model, *calibrated(model, **fields), HASH, cap, WORLD, elt.Log())


def random_matrix(rows, columns, seed=0, **fields):
    """A Matrix with correlated curvatures, and those curvatures as plain matrices."""
    torch.manual_seed(seed)
    layer = elt.Linear(columns, rows)
    x, g = (torch.randn(400, n) @ (torch.randn(n, n) / n**0.5 + torch.eye(n)) for n in (columns, rows))
    bands = elt.in_bands(g).transpose(0, 1)
    return (
        elt.Matrix(layer.weight.detach(), elt.Curvature(x.T @ x, bands.mT @ bands), tiny_config(**fields)),
        layer.weight.detach(),
        x.T @ x,
        g.T @ g,
    )


def shift_for(matrix, bits):
    return np.interp(bits * len(matrix.rows) * len(matrix.columns) / 8, matrix.expected_bytes(), elt.SHIFTS)


def damped(curvature, recipe):
    own, even = elt.DAMPING[recipe]
    curvature = curvature.double().numpy()
    return curvature + np.diag(own * curvature.diagonal() + even * curvature.diagonal().mean())


def textbook_gptq(weights, hessian, steps, order, top):
    """Frantar et al., equations 2 and 3: round one weight, move the rest, and strike it from the inverse Hessian."""
    weights, inverse = weights.astype(float), np.linalg.inv(hessian)
    for k in order:
        rounded = min(max(round(weights[k] / steps[k]), -top), top) * steps[k]
        weights -= (weights[k] - rounded) / inverse[k, k] * inverse[k]
        inverse -= np.outer(inverse[:, k], inverse[k]) / inverse[k, k]
    return weights


def test_rowwise_is_textbook_gptq_in_activation_order_across_tiles():
    _, weight, hessian, _ = random_matrix(3, 150)
    matrix = elt.Matrix(
        weight, elt.Curvature(hessian, torch.zeros(1, elt.TILE, elt.TILE)), tiny_config(quant_recipe="rowwise")
    )
    [codes] = elt.quantize([matrix], 0.0, False)
    steps, order = elt.steps_of(*codes[:3]), hessian.diag().argsort(descending=True).tolist()
    published = 12.85 * weight.std(1, keepdim=True).numpy() / 31
    assert np.abs(np.log2(steps / published)).max() < 0.15  # the nearest quarter octave
    for row, step, ours in zip(weight.numpy(), steps, elt.dequantize(codes, False), strict=True):
        assert ours == pytest.approx(textbook_gptq(row, damped(hessian, "rowwise"), step, order, 31), abs=1e-6)


def test_rounding_on_both_sides_is_gptq_under_the_kronecker_product():
    matrix, weight, across, down = random_matrix(7, 9)
    [codes] = elt.quantize([matrix], shift_for(matrix, 3), False)
    hessian = np.kron(damped(down, "fisher"), damped(across, "fisher"))
    expected = textbook_gptq(weight.numpy().ravel(), hessian, elt.steps_of(*codes[:3]).ravel(), range(63), 31)
    assert elt.dequantize(codes, False).ravel() == pytest.approx(expected, abs=1e-6)


def test_viterbi_finds_the_best_of_all_paths():
    x = np.random.default_rng(0).uniform(-9, 9, (8, 12)).astype(np.float32)
    found = elt.trellis_levels(x, np.full(12, 7, np.float32), np.zeros(x.shape, bool))

    def path(lane, bits):
        state, levels = 0, []
        for value, bit in zip(lane, bits, strict=True):
            allowed = [level for level in range(-8, 8) if level % 4 == elt.SUBSETS[2 * state + bit]]
            levels.append(min(allowed, key=lambda level: abs(level - value)))
            state = (2 * state + bit) % elt.STATES
        return levels

    for lane, ours in zip(x.T.tolist(), found.T.tolist(), strict=True):
        paths = (path(lane, bits) for bits in itertools.product((0, 1), repeat=len(lane)))
        assert ours == min(paths, key=lambda levels: np.square(np.subtract(levels, lane)).sum())


def test_the_trellis_has_a_sixth_less_error_than_rounding_to_as_many_values():
    x = np.random.default_rng(0).uniform(-20, 20, (128, 100)).astype(np.float32)
    levels = elt.trellis_levels(x, np.full(100, 63, np.float32), np.zeros(x.shape, bool))
    assert np.square(levels - x).mean() < 5 / 6 * np.square(2 * np.rint(x / 2) - x).mean()


@pytest.mark.parametrize("recipe, matrix_bits", [("fisher", 6), ("fisher", 2), ("rowwise", 3), ("rowwise", 8)])
def test_the_decoder_finds_the_weights_that_the_encoder_chose(recipe, matrix_bits):
    sizes = (1, 1), (130, 5), (3, 131), (128, 128)  # ragged tiles side by side
    matrices = [random_matrix(*size, quant_recipe=recipe, matrix_bits=matrix_bits)[0] for size in sizes]
    matrices[-1].deaths[5:9] = -np.inf  # paths must cross dead rows
    shift = shift_for(matrices[-1], 7)
    for m, codes in zip(matrices, elt.quantize(matrices, shift, recipe == "fisher"), strict=True):
        chosen = (m.weight - m.errors)[: len(m.rows), m.places]
        assert elt.dequantize(codes, recipe == "fisher") == pytest.approx(chosen.numpy(), abs=1e-6)
        assert codes.symbols.max() < 2**matrix_bits
    assert not codes.symbols[5:9].any()


def test_one_very_sensitive_column_does_not_make_every_row_coarse():
    torch.manual_seed(0)
    weight = torch.randn(64, 256)
    costs = torch.ones(256)
    costs[7] = 1e5  # as for a massive activation
    matrix = elt.Matrix(weight, elt.Curvature(costs.diag(), torch.eye(elt.TILE)[None]), tiny_config(matrix_bits=8))
    [codes] = elt.quantize([matrix], shift_for(matrix, 3.5), True)
    errors = np.square(elt.dequantize(codes, True) - weight.numpy())
    assert errors.mean() < 0.015


@pytest.mark.parametrize("dead", [0.0, 1e-9])
def test_live_columns_among_many_dead_ones_are_no_outliers(dead):
    assert elt.outlier_excess(torch.tensor([dead] * 80 + [1.0] * 20)).tolist() == [1] * 100


def test_a_token_counts_by_the_other_sides_length_and_a_pass_by_its_energy():
    vectors = torch.eye(3)
    other = torch.tensor([[0.0, 0.0], [1.0, 0.0], [0.0, 3.0]])
    assert elt.gram(elt.weighted(vectors, by=other)).diag().tolist() == pytest.approx([0, 2.5, 7.5])
    assert not elt.weighted(vectors, by=0 * other).any()


@pytest.mark.parametrize("rare_cost, times_coarser", [(0, 2), (1e-9, 5.5)])
def test_a_table_row_that_a_small_sample_missed_is_not_much_coarser_than_the_mean(rare_cost, times_coarser):
    costs = torch.ones(128).index_fill(0, torch.arange(8), rare_cost)
    curvature = elt.Curvature(torch.eye(16), costs.diag()[None])
    few, many = (
        elt.Matrix(torch.ones(128, 16), curvature, tiny_config(calibration_tokens=tokens), is_table=True).rows
        for tokens in (64, 65536)
    )
    assert 2 ** ((few[0] - few[-1]) / elt.OCTAVE) == pytest.approx(times_coarser, rel=0.25)
    assert 2 ** ((many[0] - many[-1]) / elt.OCTAVE) > 15


def test_a_matrix_rounds_alike_whichever_others_share_its_rank():
    matrices = [random_matrix(40, 24, seed)[0] for seed in range(3)]
    shift = shift_for(matrices[0], 3)
    assert np.array_equal(
        elt.quantize(matrices, shift, True)[1].symbols, elt.quantize(matrices[1:2], shift, True)[0][5]
    )
    assert elt.quantize([], shift, True) == []


def test_rowwise_sums_inputs_over_every_pass():
    model, inputs = random_model(**SMALL), []
    tokens = torch.randint(48, (4, 33), generator=torch.Generator().manual_seed(0))
    calibration, _ = calibrated(model, quant_recipe="rowwise")
    model.blocks[0].up.register_forward_hook(lambda _, x, y: inputs.append(x[0].flatten(0, 1)))
    model(tokens[:, :-1])
    assert len(inputs) == 3
    torch.testing.assert_close(calibration["blocks.0.up"][0], sum(x.T @ x for x in inputs), rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("name", ["blocks.1.attention.out", "blocks.1.up", "embed"])
def test_the_curvature_predicts_the_divergence_that_noise_causes(name):
    model = random_model(**SMALL)
    tokens = torch.randint(48, (32, 33), generator=torch.Generator().manual_seed(0))
    across, _ = calibrated(model, rows=32, l_min=3)[0][name]
    ratios = []
    for _ in range(8):
        noisy = copy.deepcopy(model)
        weight = noisy.get_submodule(name).weight
        weight += 3e-3 * torch.randn_like(weight)
        ratios.append(divergence_nats(model, noisy, tokens)[-1] / (3e-3**2 / 2 * across.trace().item()))
    assert 0.6 < np.mean(ratios) < 1.6


def test_calibration_sees_the_shallow_exits_and_the_scored_one():
    model = random_model(**SMALL)
    deepest, every, first = (
        calibrated(model, rows=16, **fields)[0]["embed"][0].trace() for fields in ({"l_min": 3}, {}, {"eval_l": 1})
    )
    assert 1.02 * deepest < every < 1.3 * deepest
    assert first != every


def test_fisher_loses_less_than_rowwise_at_every_exit_of_a_trained_model(tiny_run):
    model, cfg = float_model(tiny_run, elt.read_tokenizer(tiny_run / "tokenizer.model")), stored_config(tiny_run)
    corpus, cap = elt.load_corpus(cfg), sum(p.numel() for p in model.parameters()) // 2
    rows, divergences = batches(corpus.train, cfg, 4096, WORLD.device), []
    for recipe in (dataclasses.replace(cfg, quant_recipe=recipe) for recipe in RECIPES):
        blob = elt.export_model(model, elt.calibrate(model, rows, recipe, WORLD), recipe, HASH, cap, WORLD, elt.Log())
        assert 0.998 * cap <= len(blob) <= cap
        divergences.append(divergence_nats(model, elt.load_model(blob), *batches(corpus.val, cfg, 1024, WORLD.device)))
    assert (divergences[0] < 0.8 * divergences[1]).all()


@pytest.mark.parametrize("seed", range(4))
def test_the_file_lands_just_under_any_cap(seed):
    model = random_model(seed=seed, vocab_size=256)
    fields = dict(quant_recipe=RECIPES[seed % 2], compressor=("brotli", "zstd")[seed // 2])
    cap = int(np.random.default_rng(seed).uniform(2, 4.5) * sum(p.numel() for p in model.parameters()) / 8)
    assert 0.998 * cap <= len(export(model, cap, **fields)) <= cap


@pytest.mark.parametrize("seed", range(40))
def test_the_search_fills_the_cap_through_noise_and_a_poor_guide(seed):
    rng = np.random.default_rng(seed)
    expected = np.interp(elt.SHIFTS, [-20, 20], [50_000, 0])
    slope, side, cap = rng.uniform(0.6, 1.8), rng.uniform(0, 5000), int(rng.uniform(8000, 28_000))

    def file_at(shift):
        return bytes(int((side + slope * np.interp(shift, [-20, 20], [50_000, 0])) * rng.normal(1, 0.002)))

    assert 0.998 * cap <= len(elt.fill_cap(file_at, expected, cap, elt.Log())) <= cap


def test_a_size_that_jumps_over_the_cap_gives_the_largest_file_below_it():
    expected = np.interp(elt.SHIFTS, [-20, 20], [50_000, 0])
    assert len(elt.fill_cap(lambda shift: bytes(9000 if shift > 5 else 30_000), expected, 20_000, elt.Log())) == 9000
    with pytest.raises(elt.UserError, match="no step size"):
        elt.fill_cap(lambda shift: bytes(30_000), expected, 20_000, elt.Log())


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_loose_cap_fills_the_integer_range_and_every_piece_survives(recipe):
    model = random_model(**SMALL | EVERY_PIECE)
    before, state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    blob = export(model, quant_recipe=recipe)
    loaded = elt.load_model(blob, HASH)
    assert loaded.shape == model.shape and torch.equal(state, torch.get_rng_state())
    for name, weight in model.state_dict().items():
        assert torch.equal(weight, before[name]), f"export changed {name}"
        assert (loaded.state_dict()[name] - weight).norm() < 0.15 * weight.norm(), name
    matrices = elt.unpack(elt.read_payload(blob)[1], loaded)
    for name, codes in zip(elt.matrices_of(model), matrices, strict=True):
        values = 256 if name in ("embed", "bigram") else 64
        assert 0.75 * values < codes.symbols.max() < values


def test_a_head_that_an_edit_computes_itself_is_calibrated_on_the_stream_alone():
    class OwnHead(elt.Model):
        def logits(self, hidden, tokens=None):
            stream, boosts = hidden.tensor_split([self.shape.model_dim], -1)
            return elt.boosted(elt.norm(stream) @ self.embed.weight.T, boosts)

    model = random_model(**SMALL, ngram_heads=(1, 1), ngram_logits=True)
    expected, _ = calibrated(model)
    model.__class__ = OwnHead
    found, _ = calibrated(model)
    torch.testing.assert_close(found["embed"], expected["embed"])


@pytest.mark.parametrize("recipe", RECIPES)
def test_tiny_rows_keep_their_precision_and_zeros_stay_zero(recipe):
    model = random_model(**SMALL)
    up = model.blocks[1].up.weight
    up[0], up[1], model.blocks[0].down.weight[:] = 0, up[1] * 1e-6, 0  # which also leaves blocks.0.up no curvature
    model.embed.weight.mul_(1e-2)
    loaded = elt.load_model(export(model, quant_recipe=recipe))
    assert not loaded.blocks[1].up.weight[0].any() and not loaded.blocks[0].down.weight.any()
    assert (loaded.blocks[1].up.weight[1] - up[1]).norm() < 0.1 * up[1].norm()
    assert (loaded.embed.weight - model.embed.weight).norm() < 0.05 * model.embed.weight.norm()


def test_the_same_input_gives_the_same_bytes():
    model = random_model(**SMALL)
    first = export(model)
    torch.manual_seed(1)
    assert export(copy.deepcopy(model)) == first


def test_an_impossible_cap_names_a_size_that_fits():
    model = random_model(**SMALL)
    with pytest.raises(elt.UserError, match="cannot fit in 500 bytes") as error:
        export(model, 500)
    least = int(re.findall(r"\d+", str(error.value))[-1])
    assert elt.load_model(blob := export(model, least)).shape == model.shape and len(blob) <= least


def test_an_impossible_cap_is_refused_before_training(tmp_path, data):
    with pytest.raises(elt.UserError, match=r"MAX_MODEL_BYTES=900 .* needs \d+"):
        elt.run(tiny_env(tmp_path, data, MAX_MODEL_BYTES=900), WORLD)
    assert not any(tmp_path.iterdir())


def test_a_failed_export_keeps_the_float_weights_for_another_cap(tmp_path, data, monkeypatch):
    knobs = dict(ITERATIONS=2, PPM_ENABLED=0, VAL_MAX_TOKENS=64)
    with monkeypatch.context() as patch, pytest.raises(elt.UserError, match="cannot fit"):
        patch.setattr(elt, "check_cap", lambda cfg: None)
        patch.setattr(elt, "model_cap", lambda cfg: 100)
        run_tiny(tmp_path, data, **knobs)
    assert not (tmp_path / "model.elt").exists() and elt.read_checkpoint(tmp_path)["optimizer"]["average"]
    assert run_tiny(tmp_path, data, RESUME=1, MAX_MODEL_BYTES=18_000, **knobs)["bytes_model"] <= 18_000


def test_the_reader_accepts_a_model_with_the_fewest_weights_for_its_width():
    model = random_model(**SMALL | {"model_dim": 64, "mlp_mult": 0.5, "mlp_only_layers": (0, 1)})
    assert elt.load_model(export(model, 5000)).shape == model.shape


def test_a_model_with_nan_is_refused():
    model = random_model(**SMALL)
    model.blocks[0].up.weight[0, 0] = torch.nan
    with pytest.raises(elt.UserError, match="NaN"):
        export(model)


def test_the_benchmark_compares_both_recipes(tiny_run, tmp_path, capsys):
    assert dispatch(["bench", "quant", str(tiny_run), "--tokens", "512", "--bits", "4"]) == 0
    ratios = re.search("fisher / rowwise(.*)", capsys.readouterr().out)[1].replace("|", "").split()
    assert len(ratios) == tiny_config().l_max and all(0 < float(ratio) < 1 for ratio in ratios)
    assert dispatch(["bench", "quant", str(tmp_path)]) == 1 and "name the folder of a run" in capsys.readouterr().err
