"""The ELT port's presets, and runs with no cap."""

import pytest
import torch
import torch.nn.functional as F
from harness import read_json, run_small
from support import random_model, tiny_config

import train_elt as elt
from eltkit.runs import open_run

# Width, layers and the MLP's width.
PORT_SHAPES = {"10m": (256, 4, 768), "100m": (768, 12, 2048), "300m": (1024, 16, 2816), "1b": (1792, 28, 4864)}


@pytest.mark.parametrize("preset", PORT_SHAPES)
def test_a_preset_has_the_ports_shape_and_loops_its_whole_stack(preset):
    cfg = elt.load_config({"PRESET": preset})
    assert (cfg.model_dim, cfg.num_layers, cfg.mlp_dim) == PORT_SHAPES[preset]
    assert cfg.layers_run(cfg.l_max) == 4 * cfg.num_layers
    assert cfg.l_min == 1 and cfg.ilsd_weight > 0 and not cfg.has_cap


def test_the_gated_mlp_is_swiglu():
    block = random_model(gated_mlp=True).blocks[0]
    x = torch.randn(3, 32)
    hidden = F.silu(x @ block.mlp_gate.weight.T) * (x @ block.up.weight.T)
    torch.testing.assert_close(block.mlp(x), hidden @ block.down.weight.T)


def test_with_no_cap_every_weight_is_within_half_a_step_of_8_bits():
    model = random_model()
    up = model.blocks[0].up.weight
    up[0] = 0
    up[1] *= 1e-6
    model.blocks[0].down.weight[:] = 0
    loaded = elt.load_model(elt.export_uncapped(model, tiny_config(), "0" * 64))
    for weight, stored in zip(elt.matrices_of(model).values(), elt.matrices_of(loaded).values(), strict=True):
        coarsest_step = weight.abs().amax(1, keepdim=True) / 127 * 2**0.25
        assert ((stored - weight).abs() <= 0.5001 * coarsest_step).all()


def test_a_run_with_no_cap_calibrates_nothing_and_can_be_replayed(tmp_path, data, monkeypatch):
    monkeypatch.delattr(elt, "calibrate")
    no_cap = dict(MAX_ARTIFACT_BYTES=0, MAX_MODEL_BYTES=0)
    result = run_small(tmp_path / "a", data, MAX_WALLCLOCK_SECONDS=600, **no_cap)
    assert result["quant_bpb"] == pytest.approx(result["pre_quant_bpb"], abs=0.002)
    assert read_json(tmp_path / "a/schedule.json")["calibration_batches"] == 0
    run_small(tmp_path / "b", data, REPLAY=tmp_path / "a/schedule.json", **no_cap)
    assert open_run(tmp_path / "b").model_sha256 == result["model_sha256"]


def test_a_cap_on_the_model_alone_still_holds(tmp_path, data):
    assert run_small(tmp_path, data, MAX_ARTIFACT_BYTES=0, MAX_MODEL_BYTES=7000)["bytes_model"] <= 7000
