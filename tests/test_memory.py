"""OPTIMIZER_STATE=compact and disk: the same step in fewer bytes, resumed exactly, and refused where it cannot fit."""

import copy
import functools
import json
import os
import resource
import shutil
import signal
from types import SimpleNamespace

import edits
import pytest
import torch
from harness import EVERY_STEP, before, flat, quick_compiler, run_forked, run_small, small_env, small_trainer
from support import random_model, tiny_config
from test_optimizer import STEADY, draw_gradients
from torch.testing import assert_close

import train_elt as elt
from eltkit.bench import phases
from eltkit.bench.quant import float_model
from eltkit.bench.survive import fingerprint
from eltkit.cli import dispatch
from eltkit.runs import open_run

COMPACT = dict(OPTIMIZER_STATE="compact")
DISK = dict(OPTIMIZER_STATE="disk")


def distance(ours, theirs):
    return ((ours - theirs).norm() / theirs.norm()).item()


def matrices(model):
    return flat(elt.map_parameters_of(model)).float()


def test_rounding_to_bfloat16_picks_a_neighbour_and_is_right_on_average():
    x = torch.tensor([1 + 2**-10, -3 - 2**-8, 0.5, 0.0])[:, None].repeat(1, 100)
    rounded = torch.stack([elt.round_to_bfloat16(x, [seed]) for seed in range(100)])
    assert rounded.unique().tolist() == [-3 - 2**-6, -3, 0, 0.5, 1, 1 + 2**-7]
    assert_close(rounded.mean((0, 2)), x[:, 0], atol=2e-4, rtol=0)


def test_a_byte_matrix_keeps_rows_of_any_size_and_lets_small_numbers_decay():
    torch.manual_seed(0)
    x = torch.randn(4, 500) * torch.tensor([1e-20, 1, 1e10, 0])[:, None]
    matrix = elt.ByteMatrix(torch.zeros(4, 500, dtype=torch.int8), x.device)
    matrix.write(x, [0])
    assert ((matrix.read() - x).abs() <= x.abs().amax(1, keepdim=True) * 2 / 127).all()

    for step in range(200):  # the row's peak stays, and each change is less than half a level
        decayed = matrix.read() * 0.995
        decayed[1, 0] = 5
        matrix.write(decayed, [step])
    assert distance(matrix.read()[1, 1:], x[1, 1:] * 0.995**200) < 0.3


@pytest.mark.parametrize("first_step", [0, 1000])
def test_weights_and_their_average_move_as_in_float32(first_step):
    start = random_model(**STEADY).bfloat16().float().requires_grad_(True)
    exact = elt.Optimizer(copy.deepcopy(start), tiny_config(**STEADY), elt.World())
    compact = elt.CompactOptimizer(copy.deepcopy(start), tiny_config(**STEADY, optimizer_state="compact"), elt.World())
    for step in range(first_step, first_step + 10):
        for optimizer in exact, compact:
            draw_gradients(optimizer.model, step)
            optimizer.step(step, 0.5)
    first = matrices(start)
    assert distance(matrices(compact.model) - first, matrices(exact.model) - first) < 0.1
    lag, exact_lag = (matrices(each.average) - matrices(each.model) for each in (compact, exact))
    assert distance(lag, exact_lag) < (0.1 if first_step else 0.5)
    assert_close(compact.average.embed.weight, exact.average.embed.weight)

    average = flat(compact.average.parameters())
    compact.finish()
    assert torch.equal(flat(compact.average.parameters()), average)


@pytest.mark.parametrize("knobs", [{}, dict(ACTIVATION_CHECKPOINTING=1, COMPILE=1)])
def test_a_looped_weight_gets_the_gradient_of_every_pass_and_batch(knobs, tmp_path, data):
    gradients = []
    with quick_compiler():
        for state in {}, COMPACT | knobs:
            trainer = small_trainer(tmp_path, data, **state, ZERO_INIT=0, MICRO_BATCH_TOKENS=48)
            trainer.backward(trainer.batches(0), trainer.plan(0, 0.5))
            gradients.append(flat(parameter.grad for parameter in trainer.model.parameters()))
    assert distance(*gradients) < 0.02


def test_each_use_of_a_weight_adds_its_gradient_before_the_next_is_worked_out():
    weight = torch.ones(1, dtype=torch.bfloat16, requires_grad=True)
    middle = weight * 3
    seen = []
    middle.register_hook(lambda _: seen.append(weight.grad.item()))
    loss = (middle * weight).sum()
    elt.add_gradients_at_once(loss)
    loss.backward()
    assert seen == [3] and weight.grad.item() == 6


@pytest.mark.parametrize("state, size", [(COMPACT, 4), (DISK, 2)])
def test_between_steps_a_weight_takes_few_bytes_of_memory(state, size, tmp_path, data):
    optimizer = small_trainer(tmp_path, data, **state).optimizer
    tensors = elt.map_parameters_of(optimizer.model) + elt.map_parameters_of(optimizer.follower) + optimizer.momenta
    tensors += [matrix.levels for part in optimizer.parts for matrix in (part.momentum, part.lag)]
    storages = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes() for tensor in tensors}
    assert sum(storages.values()) - len(optimizer.mapping or "") == size * len(matrices(optimizer.model))


@pytest.fixture(scope="module")
def compact_run(tmp_path_factory, data):
    folder = tmp_path_factory.mktemp("compact")
    run_small(folder, data, **COMPACT)
    return folder


def test_disk_gives_the_bits_of_compact(tmp_path, data, compact_run):
    run_small(tmp_path, data, **DISK)
    assert fingerprint(tmp_path) == fingerprint(compact_run)


@pytest.mark.parametrize("knobs", [{}, dict(MAX_MODEL_BYTES=0, MAX_ARTIFACT_BYTES=0, PRECISION="bfloat16")])
def test_the_score_is_about_that_of_float32(knobs, tmp_path, data):
    exact = run_small(tmp_path / "float32", data, **knobs)
    compact = run_small(tmp_path / "compact", data, **knobs, **COMPACT, VAL_LOSS_EVERY=3)
    assert 0 < abs(compact["nn_bpb"] - exact["nn_bpb"]) < 0.02


def test_warming_up_leaves_no_trace(tmp_path, data, compact_run):
    cold = small_trainer(tmp_path, data, **COMPACT)
    cold.train()
    tokenizer = elt.read_tokenizer(compact_run / "tokenizer.model")
    assert torch.equal(matrices(cold.optimizer.average), matrices(float_model(compact_run, tokenizer).bfloat16()))


def die_halfway_through_update(wanted):
    def kill(optimizer, part, direction, step, rate):
        if (step + 1, part.number) == (wanted, len(optimizer.parts) // 2):
            signal.raise_signal(signal.SIGKILL)

    before(elt.CompactOptimizer, "move", kill)


def test_a_kill_in_the_middle_of_an_update_leaves_only_whole_checkpoints(tmp_path, data, compact_run):
    folder = tmp_path / "run"
    setup = functools.partial(die_halfway_through_update, 4)
    assert run_forked(folder, data, setup=setup, **DISK, **EVERY_STEP)[0] == [-signal.SIGKILL]
    assert {path.suffix for path in folder.iterdir()} == {"", ".json", ".py", ".model", ".log", ".jsonl", ".ckpt"}
    with pytest.raises(elt.UserError, match="OPTIMIZER_STATE was compact or disk and is now float32"):
        run_small(folder, data, RESUME=1)
    run_small(folder, data, RESUME=1, **COMPACT)
    assert "resuming after step 3" in (folder / "train.log").read_text()
    assert fingerprint(folder) == fingerprint(compact_run)


def require_equal_ranks():
    def compare(trainer):
        tensors = [*trainer.optimizer.parameters, *trainer.optimizer.state()["compact"]]
        assert len(set(trainer.world.each(elt.sha256, flat(tensors).numpy()))) == 1

    before(elt.Trainer, "save", compare)


@pytest.mark.slow
def test_three_ranks_stay_equal_and_make_the_update_of_one(tmp_path, data, compact_run):
    folder = tmp_path / "run"
    ends, printed = run_forked(folder, data, ranks=3, setup=require_equal_ranks, **DISK, MICRO_BATCH_TOKENS=16)
    assert ends == [0, 0, 0], printed
    three, one = (flat(elt.read_checkpoint(run)["optimizer"]["model"].values()) for run in (folder, compact_run))
    assert distance(three, one) < 0.02


def test_the_proof_runs_on_a_narrow_model_and_refuses_a_leak(tmp_path, data, monkeypatch):
    widths = set()

    def leaking(block, x):
        widths.add(x.size(-1))
        return block.down(block.up(x.roll(-1, 1)))

    trainer = small_trainer(tmp_path, data, **COMPACT, MODEL_DIM=64, NUM_HEADS=16, NUM_KV_HEADS=4)
    monkeypatch.setattr(elt.Block, "mlp", leaking)
    with pytest.raises(elt.UserError, match="not causal"):
        trainer.check_model()
    assert widths == {16}


def test_an_edit_that_needs_its_own_width_is_proved_at_that_width(tmp_path, data, monkeypatch):
    trainer = small_trainer(tmp_path, data, **COMPACT, MODEL_DIM=24, NUM_HEADS=6, NUM_KV_HEADS=6)
    monkeypatch.setattr(elt.Block, "mlp", lambda block, x: x.unflatten(-1, (3, -1)).roll(-1, 1).flatten(-2))
    with pytest.raises(elt.UserError, match="not causal"):
        trainer.check_model()
    monkeypatch.setattr(elt.Block, "mlp", lambda block, x: block.down(block.up(x)).unflatten(-1, (3, -1)).flatten(-2))
    trainer.check_model()
    assert "does not run at MODEL_DIM=8" in (tmp_path / "train.log").read_text()


def test_an_edit_that_takes_a_weight_for_float32_is_told_to_cast_it(tmp_path, data, monkeypatch):
    trainer = small_trainer(tmp_path, data, **COMPACT)
    monkeypatch.setattr(elt.Block, "mlp", lambda block, x: block.up(x) @ block.up.weight)
    with pytest.raises(elt.UserError, match=r"weight.to\(x.dtype\), or set OPTIMIZER_STATE=float32"):
        trainer.check_model()


@pytest.mark.slow
@pytest.mark.parametrize("edit", [edits.EXPERTS, edits.PLAIN_LAYERS], ids=["experts", "plain layers"])
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_an_edited_model_scores_about_as_in_float32(edit, precision, tmp_path, data):
    script = edits.edited_script(tmp_path, edit)
    knobs = dict(PRECISION=precision, MODEL_DIM=32, NUM_HEADS=8, NUM_KV_HEADS=2)
    exact = script.run(small_env(tmp_path / "float32", data, **knobs), script.World())
    compact = script.run(small_env(tmp_path / "compact", data, **knobs, **DISK), script.World())
    assert 0 < abs(compact["nn_bpb"] - exact["nn_bpb"]) < 0.02


@pytest.mark.parametrize("method", ["sft", "grpo"])
def test_a_compact_run_can_be_fine_tuned(method, tmp_path, compact_run):
    pytest.importorskip("webencodings")
    pairs = tmp_path / "pairs.jsonl"
    pairs.write_text(json.dumps({"prompt": "a", "response": " cat", "answer": " cat"}))
    words = ["--steps", "2", "--set", "CALIBRATION_TOKENS=16", *(["--max-tokens", "4"] if method == "grpo" else [])]
    words += ["--set", "OPTIMIZER_STATE=disk"]
    assert dispatch(["finetune", method, str(compact_run), str(pairs), "--out", str(tmp_path / "out"), *words]) == 0
    assert "compact" in elt.read_checkpoint(tmp_path / "out")["optimizer"]
    base, tuned = (matrices(open_run(run).model) for run in (compact_run, tmp_path / "out"))
    assert 0 < distance(tuned, base) < 0.1


def test_too_little_memory_is_refused_before_the_folder_is_taken(tmp_path, data, monkeypatch):
    knobs = dict(MODEL_DIM=128, MAX_MODEL_BYTES=0, MAX_ARTIFACT_BYTES=0, ITERATIONS=1, ACTIVATION_CHECKPOINTING=1)
    monkeypatch.setattr(elt, "memory_for_us", lambda device: 8_000_000)
    with pytest.raises(
        elt.UserError, match=r"training in cpu memory needs \d+ MB, and 8 MB are free.*OPTIMIZER_STATE=compact"
    ):
        run_small(tmp_path, data, **knobs)
    assert run_small(tmp_path, data, **knobs, **COMPACT)["steps"] == 1


def test_a_model_that_no_machine_holds_is_refused_before_it_is_built(tmp_path, data):
    with pytest.raises(elt.UserError, match="memory needs"):
        run_small(tmp_path, data, MODEL_DIM=16384, NUM_LAYERS=256, MLP_MULT=16, MAX_MODEL_BYTES=0, MAX_ARTIFACT_BYTES=0)


def test_too_little_disk_is_refused_and_fewer_checkpoints_need_less(tmp_path, data, compact_run, monkeypatch):
    one = max(compact_run.glob("*.ckpt")).stat().st_size
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=3 * one))
    with pytest.raises(elt.UserError, match="the disk of .* lower CHECKPOINT_KEEP"):
        run_small(tmp_path, data, **DISK, CHECKPOINT_KEEP=5)
    assert run_small(tmp_path, data, **DISK, CHECKPOINT_KEEP=1)["steps"] == 6

    for name in "model.elt", "result.json":  # as if the disk had filled at export
        (tmp_path / name).unlink()
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=one // 2))
    assert run_small(tmp_path, data, **DISK, RESUME=1)["steps"] == 6


@pytest.fixture
def small_files():
    """No file can grow past 100 kB, as on a disk that fills."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def limited(function, *args):
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
        try:
            function(*args)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    return limited


def test_a_disk_that_fills_gives_a_message_and_leaves_no_file(tmp_path, small_files):
    with pytest.raises(elt.UserError, match="OPTIMIZER_STATE=disk cannot keep 200,000 bytes .* File too large"):
        small_files(elt.mapped_zeros, tmp_path, 200_000)
    state = {"schedule": {"progress": [1]}, "weights": torch.zeros(200_000)}
    with pytest.raises(elt.UserError, match="ckpt cannot be written: File too large"):
        small_files(elt.write_checkpoint, tmp_path, state, 1)
    assert not os.listdir(tmp_path)


def test_the_benchmark_reports_every_phase(tmp_path, data, capsys):
    settings = [f"{name}={value}" for name, value in small_env(tmp_path, data, **DISK, RESUME=1).items()]
    assert not dispatch(["bench", "memory", *settings])
    rows = capsys.readouterr().out.splitlines()[-11:]
    assert [row.split("|")[1].strip() for row in rows] == [phases.FIRST, *phases.OPENERS]
    assert all(float(row.split("|")[2]) > 0.1 for row in rows)
