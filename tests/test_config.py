"""Settings, and everything that is refused before step 1."""

import sys
import types

import pytest
import torch
from harness import run_forked, run_small

import train_elt as elt


def checked(**env):
    cfg = elt.load_config({"PRESET": "tiny"} | {name: str(value) for name, value in env.items()})
    elt.check_config(cfg)
    return cfg


@pytest.mark.parametrize("preset", elt.PRESETS)
def test_a_preset_is_valid_and_survives_being_spelled_as_variables(preset):
    cfg = checked(PRESET=preset)
    spelled = {name.upper(): elt.show(value) for name, value in vars(cfg).items()}
    again = elt.load_config(spelled | {"PRESET": "tiny"})
    # Compared as text, which is how a resumed run is compared: a preset's 0 for 0.0 would differ there.
    assert repr(vars(again) | {"preset": preset}) == repr(vars(cfg))


@pytest.mark.parametrize("preset", ["golf", "cpu", "elastic", "demo", "tiny", "elt"])
def test_our_presets_loop_with_a_student_and_score_with_the_mixer(preset):
    cfg = checked(PRESET=preset)
    assert cfg.l_min < cfg.l_max and cfg.ilsd_weight > 0 and cfg.enable_looping_at <= 0.5 and cfg.ppm_enabled


def test_variables_of_each_type_override_the_preset():
    cfg = checked(SEED=" 7 ", MATRIX_LR="1e-2", SAVE_NLL="True", PPM_ENABLED=0, SHORT_LAYERS="0, 2", RUN_ID="é 1")
    assert (cfg.seed, cfg.matrix_lr, cfg.save_nll, cfg.ppm_enabled) == (7, 0.01, True, False)
    assert (cfg.short_layers, cfg.run_id) == ((0, 2), "é 1")


def test_an_empty_variable_is_unset_or_an_empty_list():
    assert checked(SEED="", DATA_PATH="") == checked()
    assert checked(PRESET="cpu", SHORT_LAYERS="").short_layers == ()


def test_a_preset_can_be_made_shallower():
    assert checked(PRESET="cpu", NUM_LAYERS=1, L_MAX=1).recall_after == 0


@pytest.mark.parametrize(
    "preset, layers, core",
    [("cpu", 5, (4, 4)), ("cpu", 8, (7, 7)), ("elastic", 2, (0, 1)), ("10m", 6, (0, 5)), ("golf", 12, (3, 5))],
)
def test_a_loop_that_ends_with_the_last_layer_follows_the_number_of_layers(preset, layers, core):
    cfg = checked(PRESET=preset, NUM_LAYERS=layers)
    assert (cfg.loop_start, cfg.loop_end) == core


@pytest.mark.parametrize(
    "settings",
    [
        "PRESET=huge", "ITERATIONS=1e-3", "ITERATIONS=0", "SEED=-1", "MATRIX_LR=fast", "MATRIX_LR=nan", "MATRIX_LR=inf",
        "COMPILE=yes", "EMA_DECAY=1.5", "COMPRESSOR=gzip", "SHORT_LAYERS=first", "SHORT_LAYERS=99", "MATRIX_BITS=9",
        "MODEL_DIM=30 NUM_HEADS=4", "NUM_HEADS=4 NUM_KV_HEADS=3", "ROPE_DIMS=3", "ROPE_DIMS=4096",
        "LOOP_START=2 LOOP_END=1", "LOOP_END=3 NUM_LAYERS=3", "L_MIN=3 L_MAX=2", "EVAL_L=2 L_MAX=1", "EVAL_STRIDE=9999",
        "TRAIN_BATCH_TOKENS=100 TRAIN_SEQ_LEN=64", "TRAIN_SEQ_SCHEDULE=512", "TRAIN_SEQ_SCHEDULE=8@2",
        "ILSD_LOGIT_CURVATURE=0.1 L_MAX=2", "ILSD_ENTROPY_CURVATURE=0.1 L_MAX=2", "SHALLOW_SHARE=1",
    ],
)  # fmt: skip
def test_a_bad_setting_is_refused_with_its_name_and_value(settings):
    with pytest.raises(elt.UserError) as refusal:
        checked(**dict(setting.split("=") for setting in settings.split()))
    assert all(setting in str(refusal.value).replace("'", "") for setting in settings.split())


def test_the_default_preset_follows_the_data_and_the_device(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert elt.load_config({}).preset == "demo"
    assert elt.load_config({"DATA_PATH": "missing"}).preset == "cpu"
    (tmp_path / "data/datasets/fineweb10B_sp1024").mkdir(parents=True)
    (tmp_path / "data/datasets/fineweb10B_sp1024/fineweb_val_000000.bin").touch()
    assert elt.load_config({}).preset == "cpu"
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert elt.load_config({}).preset == "golf"


def test_the_published_command_works_and_its_foreign_knobs_are_named():
    env = dict(
        PRESET="sp8192-ppm", RUN_ID="x", SEED=42, PPM_ENABLED=1, PPM_NATIVE_ENABLED=1, PPM_ORDER=4, PPM_LAMBDA_HI=0.9,
        PPM_LAMBDA_LO=0.05, PPM_CONF_THRESHOLD=0.9, PPM_LOG_CACHE_SIZE=1048576, SKIP_QUANTIZED_EVAL=1,
        SLIDING_BATCH_SEQS=32,
    )  # fmt: skip
    cfg = checked(**env)
    assert (cfg.seed, cfg.ppm_order, cfg.ppm_spread, cfg.eval_stride) == (42, 4, True, 64)
    assert [warning.split()[1] for warning in elt.stray_variables(env)] == ["PPM_LOG_CACHE_SIZE", "PPM_NATIVE_ENABLED"]


@pytest.mark.parametrize(
    "typed, meant", [("ITERATION", "ITERATIONS"), ("matrix_lr", "MATRIX_LR"), ("WARMDOWN_ITERS", "WARMDOWN_FRAC")]
)
def test_a_near_miss_is_warned_of(typed, meant):
    [warning] = elt.stray_variables({typed: "1"})
    assert typed in warning and warning.endswith(meant)


def test_ordinary_variables_get_no_warning_and_advice_names_real_knobs():
    shell = "PATH HOME PWD USER LANG TERM CC CXX RANK LOCAL_RANK WORLD_SIZE MASTER_PORT OMP_NUM_THREADS TMPDIR SEED"
    shell += " NCCL_NET CUDA_VISIBLE_DEVICES PYTORCH_CUDA_ALLOC_CONF HF_TOKEN LS_COLORS SHLVL LOGNAME SLURM_JOB_ID"
    assert not list(elt.stray_variables(dict.fromkeys(shell.split(), "1")))
    for theirs, ours in (elt.SYNONYMS | elt.COUNTERPARTS).items():
        assert ours.lower() in elt.KNOBS and theirs.lower() not in elt.KNOBS


def test_a_top_records_variables_have_their_meaning():
    cfg = checked(
        SMEAR_GATE_ENABLED=1, SPARSE_ATTN_GATE_ENABLED=1, PARALLEL_START_LAYER=2, GATE_WINDOW=12, CASEOPS_ENABLED=1,
        TTT_LORA_RANK=80, TTT_WEIGHT_DECAY=0.5, TTT_CHUNK_SIZE=32, DATA_DIR="./there",
    )  # fmt: skip
    assert (cfg.input_smear, cfg.attn_gate, cfg.lane_start, cfg.gate_window) == (True, True, 2, 12)
    assert (cfg.ttt_by_document, cfg.ttt_weight_decay, cfg.ttt_chunk_size) == (True, 0.5, 32)
    assert str(elt.data_folder(cfg)) == "there/datasets/fineweb10B_sp512_lossless_caps_caseops_v1_reserved"
    assert not checked(TTT_LORA_RANK=80, TTT_ENABLED=0).ttt_by_document
    with pytest.raises(elt.UserError, match="SMEAR_GATE_ENABLED and INPUT_SMEAR are one knob"):
        checked(SMEAR_GATE_ENABLED=1, INPUT_SMEAR=0)


def test_the_rest_of_them_are_named_with_no_false_hint():
    names = "PHASED_TTT_ENABLED MLP_CLIP_SIGMAS GPTQ_RESERVE_SECONDS FUSED_CE_ENABLED SPARSE_ATTN_GATE_SCALE LQER_RANK"
    names += " WARMUP_STEPS MUON_BACKEND_STEPS GLOBAL_TTT_MOMENTUM TTT_BETA1 TTT_EVAL_SEQ_LEN EMBED_LR WEIGHT_DECAY"
    for name in names.split():
        assert list(elt.stray_variables({name: "1"})) == [f"warning: {name} has no effect here"]
    assert checked(COMPRESSOR="pergroup").compressor == "brotli"
    assert "COMPRESSOR=pergroup has no effect" in next(elt.stray_variables({"COMPRESSOR": "pergroup"}))


@pytest.mark.parametrize("preset", ["golf", ""])
def test_golf_refuses_the_cpu_when_there_are_gpus_that_torch_cannot_start(preset, tmp_path, data, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    with pytest.raises(elt.UserError, match="has GPUs, but torch .* cannot start CUDA"):
        elt.run(dict(PRESET=preset, DATA_PATH=str(data), OUT_DIR=str(tmp_path / "run")), elt.World())
    assert not (tmp_path / "run").exists()


def test_an_old_brotli_is_refused_before_training(tmp_path, data, monkeypatch):
    monkeypatch.setattr(elt, "brotli", types.SimpleNamespace(Decompressor=object, __version__="1.1.0"))
    with pytest.raises(elt.UserError, match="brotli 1.1.0 .* install 1.2"):
        run_small(tmp_path / "run", data)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("word, status", [("--help", 0), ("--seed=1", 2)])
def test_arguments_get_the_help_or_a_pointer_to_it(word, status, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["train_elt.py", word])
    with pytest.raises(SystemExit) as stop:
        elt.main()
    printed = capsys.readouterr().out
    assert stop.value.code == status
    assert all(text in printed for text in (["--help"] if status else [f" {name.upper()}=" for name in elt.KNOBS]))


@pytest.mark.parametrize(
    "knobs, cause",
    [
        (dict(TOKENIZER_PATH="missing.model"), "TOKENIZER_PATH=missing.model"),
        (dict(VOCAB_SIZE=8192), "VOCAB_SIZE=8192"),
        (dict(MAX_MODEL_BYTES=100), "MAX_MODEL_BYTES=100"),
        (dict(MAX_ARTIFACT_BYTES=1000), "MAX_ARTIFACT_BYTES=1000"),
        (dict(TRAIN_SEQ_LEN=2**20, TRAIN_BATCH_TOKENS=2**20), "TRAIN_SEQ_LEN=1048576"),
        (dict(COMPILE=1, CXX="no-such-compiler"), "no-such-compiler.*COMPILE=0"),
        (dict(REPLAY="missing.json"), "REPLAY=missing.json"),
        (dict(REPLAY=__file__), "is no schedule"),
        (dict(ARTIFACT="missing.elt"), "ARTIFACT=missing.elt"),
    ],
)
def test_what_cannot_work_is_refused_before_the_folder_is_made(knobs, cause, tmp_path, data):
    with pytest.raises(elt.UserError, match=cause):
        run_small(tmp_path / "run", data, **knobs)
    assert not (tmp_path / "run").exists()


def test_mixer_tables_that_cannot_be_had_are_refused_before_training(tmp_path, data, monkeypatch):
    def refuse(*args, **kwargs):
        raise OSError(12, "Cannot allocate memory")

    monkeypatch.setattr(elt, "mmap", types.SimpleNamespace(**vars(elt.mmap) | dict(mmap=refuse)))
    with pytest.raises(elt.UserError, match="cannot give the mixer .* MB: lower PPM_MEMORY_MB"):
        run_small(tmp_path / "run", data, PPM_ENABLED=1, PPM_MEMORY_MB=999)
    assert not (tmp_path / "run").exists()


def test_a_folder_that_cannot_be_made_is_refused(tmp_path, data):
    (tmp_path / "file").touch()
    with pytest.raises(elt.UserError, match="OUT_DIR=.*file/run cannot be written"):
        run_small(tmp_path / "file/run", data)


def test_resume_needs_a_named_run(data):
    with pytest.raises(elt.UserError, match="set RUN_ID or OUT_DIR"):
        run_small("", data, RESUME=1)


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_missing_c_compiler_is_one_message_with_no_traceback(ranks, tmp_path, data):
    ends, printed = run_forked(tmp_path / "run", data, ranks, PPM_ENABLED=1, CC="no-such-cc")
    assert ends == [1] * ranks and not (tmp_path / "run").exists()
    assert printed.count("error: ") == 1 and "CC=no-such-cc" in printed and "Traceback" not in printed


def test_a_whole_number_may_be_written_with_an_exponent():
    cfg = elt.load_config({"ITERATIONS": "1e3", "MAX_ARTIFACT_BYTES": "16e6", "SEED": str(2**63 - 1)})
    assert (cfg.iterations, cfg.max_artifact_bytes, cfg.seed) == (1000, 16_000_000, 2**63 - 1)


def test_a_knob_of_the_other_kind_of_ttt_is_named():
    def warnings(**env):
        return list(elt.unread_ttt_knobs(elt.load_config(env), elt.given_knobs(env)))

    [warning] = warnings(PRESET="golf", TTT_LR="0.01")
    assert "TTT_LR" in warning and "TTT_LORA_RANK=0" in warning
    assert not warnings(PRESET="golf", TTT_LR="0.01", TTT_LORA_RANK="0")


def test_golf_carries_keys_over_less_than_a_row_at_any_size():
    def window(**env):
        return elt.Windows.plan(elt.load_config(dict(PRESET="golf", **env)), 10**6).attention

    assert (window(), window(TRAIN_SEQ_LEN="512")) == (2688, 448)
    assert (window(EVAL_STRIDE="64"), window(ATTN_WINDOW="1024"), window(EVAL_SEQ_LEN="3000")) == (3072, 1024, 3000)
