"""Steps, schedules and time limits. The clock is the tests' own."""

import itertools
import re
from collections import Counter

import pytest
import torch
from harness import (
    EVERY_STEP,
    Clock,
    before,
    flat,
    metrics,
    quick_compiler,
    read_json,
    run_forked,
    run_small,
    small_trainer,
    trained,
)
from torch.testing import assert_close

import train_elt as elt

TIMED = dict(ITERATIONS=10**9, WARMDOWN_FRAC=0.5, FINAL_LR=0.01, CALIBRATION_TOKENS=800)


def weights(trainer):
    return flat(trainer.model.parameters())


def test_a_run_reports_in_the_challenges_formats(tiny_run):
    log, result = (tiny_run / "train.log").read_text(), read_json(tiny_run / "result.json")
    assert re.search(r"^step:\d+/\d+ train_loss:\d+\.\d{4} train_time:\d+ms step_avg:\d+\.\d\dms", log, re.M)
    labels = {"pre-quantization post-ema": "pre_quant", "quantized": "quant", "quantized_sliding_window": "nn"}
    for label, key in labels.items():
        assert re.search(
            rf"^{label} val_loss:\d+\.\d{{8}} val_bpb:{result[key + '_bpb']:.8f} eval_time:\d+ms$", log, re.M
        )
    assert result["bytes_model"] == (tiny_run / "model.elt").stat().st_size
    assert result["bytes_total"] == result["bytes_model"] + result["bytes_code"]
    assert f"Code size: {result['bytes_code']} bytes\n" in log
    assert f"Total submission size quantized+{result['config']['compressor']}: {result['bytes_total']} bytes\n" in log


def test_a_short_run_learns_and_its_average_is_about_as_good_as_its_live_weights(tmp_path, data):
    trainer = small_trainer(tmp_path, data, ITERATIONS=20, EMA_DECAY=0.9965)

    def loss(model):
        return trainer.validation.network(model, trainer.validation.windows, 3).loss

    first = loss(trainer.model)
    trainer.train()
    live = loss(trainer.model)
    assert first - live > 0.5 and abs(loss(trainer.optimizer.average) - live) < 0.05 * (first - live)


@pytest.mark.parametrize("limit, pass_seconds", [(5, 0.2), (1, 0.2), (1, 0.7), (600, 25)])
def test_a_timed_run_warms_down_and_calibrates_inside_its_limit(limit, pass_seconds, tmp_path, data, monkeypatch):
    clock = Clock(pass_seconds, limit / 50, monkeypatch.setattr)
    trainer = small_trainer(tmp_path, data, **TIMED, MAX_WALLCLOCK_SECONDS=limit)
    trainer.warm_up()
    started = clock.now
    trainer.train()
    trainer.calibrate()
    assert limit * 0.9 - pass_seconds < clock.now - started <= limit
    assert trainer.schedule.seconds == pytest.approx(clock.now - started, abs=1e-3)
    rates = [row["lr_scale"] for row in metrics(tmp_path, "step")]
    assert rates == sorted(rates, reverse=True) and rates[-1] == 0.01
    assert rates[0] == 1 or len(rates) < 5


def test_slow_calibration_is_cut_short_to_keep_the_limit(tmp_path, data, monkeypatch):
    Clock(1, 0.4, monkeypatch.setattr)
    result = run_small(tmp_path, data, **TIMED, MAX_WALLCLOCK_SECONDS=10)
    assert 1 <= read_json(tmp_path / "schedule.json")["calibration_batches"] < 10
    assert result["calibration_seconds"] >= 0.4 and result["train_seconds"] <= 10


def test_one_step_ends_at_the_lowest_rate_with_a_whole_result(tmp_path, data):
    result = run_small(tmp_path, data, **TIMED | dict(ITERATIONS=1, CALIBRATION_TOKENS=1), MAX_WALLCLOCK_SECONDS=600)
    assert [(row["lr_scale"], row["loops"]) for row in metrics(tmp_path, "step")] == [(0.01, 3)]
    assert (result["steps"], result["train_tokens"]) == (1, 80)


def test_a_step_longer_than_the_limit_is_warned_of(tmp_path, data, monkeypatch):
    Clock(3, patch=monkeypatch.setattr)
    assert trained(tmp_path, data, **TIMED, MAX_WALLCLOCK_SECONDS=1).schedule.progress == [1]
    assert "over the limit" in (tmp_path / "train.log").read_text()


def test_checkpoints_and_validation_are_off_the_clock_and_change_nothing(tmp_path, data, monkeypatch):
    clock = Clock(1, patch=monkeypatch.setattr)
    for owner, name in (elt, "write_checkpoint"), (elt.Validation, "network"):
        before(owner, name, lambda *_: clock.spend(100), monkeypatch.setattr)
    busy = trained(tmp_path / "busy", data, **EVERY_STEP, VAL_LOSS_EVERY=2)
    assert busy.schedule.seconds == pytest.approx(6, abs=0.01)
    assert [row["step"] for row in metrics(tmp_path / "busy", "validation")] == [2, 4, 6]
    assert torch.equal(weights(busy), weights(trained(tmp_path / "plain", data)))


@pytest.mark.parametrize("pass_seconds", [1, 0.25])
def test_a_derived_batch_does_not_depend_on_the_clock(pass_seconds, tmp_path, data, monkeypatch):
    Clock(pass_seconds, patch=monkeypatch.setattr)
    knobs = dict(TRAIN_BATCH_TOKENS=0, RANK_BATCH_TOKENS=40, MAX_WALLCLOCK_SECONDS=4)
    assert trained(tmp_path, data, **TIMED, **knobs).schedule.batch_tokens == 32


@pytest.mark.parametrize("ranks, tokens", [(1, 98_304), (8, 786_432)])
def test_golf_takes_the_best_records_batch_on_each_gpu(ranks, tokens):
    world = elt.World(0, ranks, torch.device("cuda"))
    assert elt.batch_tokens(elt.load_config({"PRESET": "golf"}), world) == tokens


def test_the_window_grows_by_its_schedule_and_limits_what_a_step_sees(tmp_path, data):
    knobs = dict(ITERATIONS=8, TRAIN_SEQ_SCHEDULE="2@0.3,8@.7,99@0.8")
    trained(tmp_path / "grows", data, **knobs)
    trained(tmp_path / "short", data, ITERATIONS=8, ATTN_WINDOW=2)
    grows, short = (metrics(tmp_path / name, "step") for name in ("grows", "short"))
    assert [row["window"] for row in grows] == [2, 2, 8, 8, 8, 16, 16, 16]
    assert [a["terms"] == b["terms"] for a, b in zip(grows, short, strict=True)] == [True] * 2 + [False] * 6


def test_looping_starts_late_and_lambda_falls_from_there(tmp_path, data):
    trained(tmp_path, data, ITERATIONS=8, ENABLE_LOOPING_AT=0.5, ILSD_LAMBDA_START=1, ILSD_LAMBDA_END=0)
    rows = metrics(tmp_path, "step")
    assert [row["loops"] for row in rows] == [1] * 3 + [3] * 5
    assert ["distill" in row["terms"] for row in rows] == [False] * 3 + [True] * 5
    assert [row["ilsd_lambda"] for row in rows[3:]] == pytest.approx([1, 0.75, 0.5, 0.25, 0])


@pytest.mark.parametrize(
    "knobs, depths", [(dict(L_MIN=2, L_MAX=5), [2, 3, 4]), (dict(L_MIN=3), [0]), (dict(ILSD_WEIGHT=0), [0])]
)
def test_the_students_depth_is_uniform_below_the_teachers(knobs, depths, tmp_path, data):
    trainer = small_trainer(tmp_path, data, **knobs)
    drawn, counts = torch.tensor([trainer.plan(step, 0.5)[1] for step in range(600)]).unique(return_counts=True)
    assert drawn.tolist() == depths and counts.min() > 0.8 * 600 / len(depths)


def test_steps_stop_early_or_go_without_a_student_as_often_as_asked(tmp_path, data):
    trainer = small_trainer(tmp_path, data, L_MAX=4, SHALLOW_SHARE=0.4, ILSD_SHARE=0.25, ENABLE_LOOPING_AT=0.3)
    plans = [trainer.drawn_plan(step, 0.5) for step in range(4000)]
    counts = Counter((plan.loops, plan.depth > 0) for plan in plans)
    shares = {kind: count / len(plans) for kind, count in counts.items()}
    expected = {(1, False): 0.2, (2, False): 0.1, (3, False): 0.1, (4, False): 0.45, (4, True): 0.15}
    assert shares == pytest.approx(expected, abs=0.02)
    assert {plan[:2] for plan in plans} == {plan[:2] for plan in trainer.plans_to_compile()}
    assert {trainer.drawn_plan(step, 0.2)[:2] for step in range(50)} == {(1, 0)}


@pytest.mark.parametrize("rows, every", [(1, 8), (5, 2), (7, 3), (16, 8), (6, 1)])
def test_any_split_into_ranks_and_passes_weighs_each_row_the_same(rows, every, tmp_path, data):
    trainer = small_trainer(tmp_path, data, ILSD_EVERY=every, TRAIN_BATCH_TOKENS=16 * rows)
    step = elt.read_rows(trainer.text, trainer.cfg.seed, 16, range(3 * rows, 4 * rows), torch.device("cpu"))
    expected = sorted(step.tolist()), sorted(step[::every].tolist())
    for size, trainer.micro_rows in itertools.product([1, 2, 3, 8], [1, 2, 5, 100]):
        passes = []
        for rank in range(size):
            trainer.world = elt.World(rank, size)
            passes += trainer.batches(3)
        assert len({tuple(tensor.shape for tensor in one) for one in passes}) == 1, "another shape is another graph"
        for role, wanted in enumerate(expected, 1):
            used = [(one[0][i].tolist(), w.item()) for one in passes for i, w in enumerate(one[role]) if w]
            assert sorted(row for row, _ in used) == wanted
            assert [weight for _, weight in used] == pytest.approx([1 / (16 * len(wanted))] * len(wanted))


def test_accumulation_gives_the_same_update(tmp_path, data):
    whole, split = (trained(tmp_path / str(n), data, ITERATIONS=3, MICRO_BATCH_TOKENS=n) for n in (80, 32))
    assert_close(weights(split), weights(whole), atol=1e-4, rtol=0)


def test_warming_up_leaves_no_trace(tmp_path, data):
    cold = small_trainer(tmp_path / "cold", data, ITERATIONS=3)
    cold.train()
    warm = trained(tmp_path / "warm", data, ITERATIONS=3)
    assert torch.equal(weights(warm), weights(cold))
    assert torch.equal(flat(warm.optimizer.averages), flat(cold.optimizer.averages))


@pytest.mark.parametrize("knobs", [{}, dict(ILSD_FLOOR_WEIGHT=0.1, ACTIVATION_CHECKPOINTING=1)])
def test_nothing_compiles_once_the_clock_runs(knobs, tmp_path, data):
    knobs |= dict(ITERATIONS=8, ENABLE_LOOPING_AT=0.3, MICRO_BATCH_TOKENS=48, DOC_ATTENTION=1, NGRAM_HEADS="1,2")
    knobs |= dict(TRAIN_SEQ_SCHEDULE="4@0.2,8@0.7", LANE_START=2, INPUT_SMEAR=1, CANONICAL_PAIRS=1)
    with quick_compiler():
        trainer = small_trainer(tmp_path / "compiled", data, **knobs, COMPILE=1)
        at_start = elt.graphs_compiled()
        trainer.warm_up()
        when_warm = elt.graphs_compiled()
        trainer.train()
        assert at_start < when_warm == elt.graphs_compiled()
    assert {row["student_depth"] for row in metrics(tmp_path / "compiled", "step")} == {0, 1, 2}
    assert_close(weights(trainer), weights(trained(tmp_path / "eager", data, **knobs)), atol=2e-3, rtol=0)


def test_bfloat16_trains_float32_weights_to_about_the_same_score(tmp_path, data):
    exact, rounded = (run_small(tmp_path / kind, data, PRECISION=kind) for kind in ("float32", "bfloat16"))
    assert 0 < abs(rounded["nn_bpb"] - exact["nn_bpb"]) < 0.02
    state = elt.read_checkpoint(tmp_path / "bfloat16")["optimizer"]
    assert {tensor.dtype for tensor in (*state["model"].values(), *state["average"].values())} == {torch.float32}


def test_a_row_holds_the_mean_of_each_term_since_the_row_before(tmp_path, data):
    knobs = dict(ITERATIONS=7, ENABLE_LOOPING_AT=0.4)
    trained(tmp_path / "all", data, **knobs)
    trained(tmp_path / "few", data, **knobs, TRAIN_LOG_EVERY=4)
    steps = [row["terms"] for row in metrics(tmp_path / "all", "step")]
    rows = metrics(tmp_path / "few", "step")
    assert [(row["step"], row["averaged_steps"]) for row in rows] == [(1, 1), (4, 3), (7, 3)]
    assert rows[1]["terms"] == steps[3]
    assert rows[1]["mean_terms"]["teacher"] == pytest.approx(sum(terms["teacher"] for terms in steps[1:4]) / 3)
    assert rows[1]["mean_terms"]["distill"] == pytest.approx(sum(terms["distill"] for terms in steps[2:4]) / 2)


def test_layer_grain_logs_each_weight_by_name(tmp_path, data):
    model = trained(tmp_path, data, LAYER_GRAIN=1, ITERATIONS=3).model
    logged = metrics(tmp_path, "step")[-1]["layer_grain"]
    assert logged == dict(zip(model.grain_names, model.grain.tolist(), strict=True)) and 1 not in logged.values()
    assert f"layer1.pass3:{logged['layer1.pass3']:.4f}" in (tmp_path / "train.log").read_text()


def test_a_rate_of_a_million_exits_with_no_artifact(tmp_path, data):
    ends, printed = run_forked(tmp_path / "run", data, MATRIX_LR=1e6, TRAIN_LOG_EVERY=1000)
    assert ends == [1] and "diverged" in printed and "MATRIX_LR=1000000" in printed and "Traceback" not in printed
    assert not {"model.elt", "result.json"} & {path.name for path in (tmp_path / "run").iterdir()}


def test_nan_never_replaces_the_last_good_checkpoint(tmp_path, data, monkeypatch):
    def poison(optimizer, step, progress):
        if step == 3:
            optimizer.parameters[-1].grad.fill_(torch.nan)

    before(elt.Optimizer, "step", poison, monkeypatch.setattr)
    with pytest.raises(elt.UserError, match="diverged by step 4"):
        run_small(tmp_path, data, **EVERY_STEP, CHECKPOINT_KEEP=1, TRAIN_LOG_EVERY=1000)
    state = elt.read_checkpoint(tmp_path)
    assert len(state["schedule"]["progress"]) == 3 and flat(state["optimizer"]["model"].values()).isfinite().all()


def test_a_replay_repeats_a_timed_run_on_a_slower_machine(tmp_path, data):
    knobs = TIMED | dict(MAX_WALLCLOCK_SECONDS=8, TRAIN_BATCH_TOKENS=0, RANK_BATCH_TOKENS=96, MICRO_BATCH_TOKENS=48)
    results = []
    for pass_seconds, replay in (1, ""), (2, tmp_path / "1/schedule.json"):
        with pytest.MonkeyPatch.context() as patch:
            Clock(pass_seconds, 0.2, patch.setattr)
            results.append(run_small(tmp_path / str(pass_seconds), data, **knobs, REPLAY=replay))
    timed, replayed = results
    assert replayed["model_sha256"] == timed["model_sha256"] and replayed["train_seconds"] > 8 > timed["train_seconds"]
