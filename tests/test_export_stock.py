"""The loop unrolled into a stock Qwen3, and all that is refused."""

import dataclasses
import json
import shutil
import types

import edits
import pytest
import torch
from stock_support import (
    AWKWARD_TEXTS,
    CHALLENGE_OPTIONS,
    DEFAULT_OPTIONS,
    PREFIX_OPTIONS,
    STOCK_KNOBS,
    foreign_tokenizer,
    sample_lines,
    stock_run,
)
from support import run_tiny

transformers = pytest.importorskip("transformers")
gguf = pytest.importorskip("gguf")

import train_elt as elt  # noqa: E402
from eltkit.cli import dispatch  # noqa: E402
from eltkit.export import stock_folder  # noqa: E402
from eltkit.export.gguf_file import write_gguf  # noqa: E402
from eltkit.export.stock_tokenizer import fast_tokenizer, tokenizer_obstacles  # noqa: E402
from eltkit.export.unroll import knobs_in_the_way, unroll  # noqa: E402
from eltkit.runs import open_run  # noqa: E402

# For each knob of the model, a value other than that of `stock_run`.
EXPRESSIBLE = elt.read_knobs(
    "NUM_LAYERS=3 MODEL_DIM=48 NUM_HEADS=4 NUM_KV_HEADS=2 MLP_MULT=1.5 LEAKY_SLOPE=0 LOOP_START=0 LOOP_END=3",
    "L_MAX=1 PASS_SCALES=0 TRAIN_SEQ_LEN=16 ATTN_WINDOW=0 SHORT_WINDOW=4 DOC_ATTENTION=1 ROPE_BASE=50 GATE_WINDOW=4",
    "LN_SCALE=0 BIGRAM_DIM=4 HEAD_GAIN=0 NGRAM_LOGITS=1 OVERRUN_STEP=0.5",
)
INEXPRESSIBLE = elt.read_knobs(
    "GATED_MLP=0 SHARED_QUERY_GAIN=0 CANONICAL_PAIRS=1 LAYER_GRAIN=1 SHORT_LAYERS=1 MLP_ONLY_LAYERS=0 ROPE_DIMS=8",
    "TOKEN_SHIFT=1 XSA_LAST_N=1 ATTN_GATE=1 PARALLEL_START=3 LANE_START=2 REINJECT=1 UNET=add SMEAR_GATE=1",
    "INPUT_SMEAR=1 BIGRAM_VOCAB_SIZE=8 NGRAM_HEADS=1 LOGIT_SOFTCAP=30 RECALL_AFTER=0",
)
FROM_THE_TOKENIZER = {"vocab_size", "bos_id", "caseops_enabled"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory, data):
    """A finished run that can be unrolled."""
    path = tmp_path_factory.mktemp("stock") / "run"
    knobs = {name.upper(): elt.show(value) for name, value in STOCK_KNOBS.items()}
    run_tiny(path, data, **knobs, ITERATIONS=3, MAX_ARTIFACT_BYTES=0, MAX_MODEL_BYTES=0, PPM_ENABLED=0)
    return path


def test_every_knob_of_the_model_is_known_to_be_expressible_or_not():
    assert EXPRESSIBLE.keys() | INEXPRESSIBLE.keys() | FROM_THE_TOKENIZER == set(elt.SHAPE_KNOBS)


@pytest.mark.parametrize("knob", EXPRESSIBLE)
def test_a_knob_that_qwen3_can_express_is_accepted(knob, folder):
    run = stock_run(folder, **{knob: EXPRESSIBLE[knob]})
    shape = run.model.shape
    assert unroll(run).config.num_hidden_layers == shape.layers_run(shape.l_max)


@pytest.mark.parametrize("knob", INEXPRESSIBLE)
def test_any_other_is_refused_by_name(knob, folder):
    with pytest.raises(elt.UserError) as refusal:
        unroll(stock_run(folder, **{knob: INEXPRESSIBLE[knob]}))
    [named] = [line for line in str(refusal.value).splitlines() if "(needs" in line]
    assert f"{knob.upper()}={elt.show(INEXPRESSIBLE[knob])} " in named


def test_a_damped_pass_beyond_l_max_is_refused_by_name(folder):
    with pytest.raises(elt.UserError, match=r"OVERRUN_STEP=0.5 \(needs 1, or --loops of at most 4\)"):
        unroll(stock_run(folder, overrun_step=0.5), 5)


@pytest.mark.parametrize("preset", ["10m", "100m", "300m", "1b"])
def test_the_ports_presets_can_be_unrolled(preset):
    assert knobs_in_the_way(elt.load_config({"PRESET": preset})) == []


def test_a_knob_that_a_runs_own_script_lacks_is_not_in_the_way():
    shape = types.SimpleNamespace(**vars(elt.load_config({"PRESET": "10m"}).alone()))
    del shape.reinject
    assert knobs_in_the_way(shape) == []


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ({"F.silu(self.mlp_gate(x))": "F.gelu(self.mlp_gate(x))"}, "logits are off by"),
        (edits.CAUSAL_CONVOLUTION, "logits are off by"),
        ({"self.up = Linear(dim, shape.mlp_dim)": "self.up = nn.Sequential(Linear(dim, shape.mlp_dim))"}, "not fit"),
    ],
)
def test_an_edit_that_qwen3_lacks_is_refused(edit, message, folder, tmp_path):
    run = open_run(folder)
    script = edits.edited_script(tmp_path, edit)
    model = script.Model(script.Shape(**vars(run.model.shape))).requires_grad_(False)
    with pytest.raises(elt.UserError, match=message):
        unroll(dataclasses.replace(run, model=model))


@pytest.mark.parametrize(("loops", "shard_bytes"), [(1, 10**9), (4, 10**5), (5, 10**9)])
def test_stock_transformers_gives_our_tokens_and_logits(loops, shard_bytes, folder, tmp_path, monkeypatch):
    monkeypatch.setattr(stock_folder, "SHARD_BYTES", shard_bytes)
    run = stock_run(folder)
    stock_folder.write_folder(tmp_path, unroll(run, loops), run)
    assert not list(tmp_path.glob("*.py"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert type(model) is transformers.Qwen3ForCausalLM

    texts = [*AWKWARD_TEXTS, "a \u2581b\u2581"]
    batch = tokenizer(texts, padding=True, return_tensors="pt")
    assert tokenizer.batch_decode(batch["input_ids"], skip_special_tokens=True) == texts
    with torch.no_grad():
        padded_logits = model(**batch).logits
    for text, ids, logits in zip(texts, batch["input_ids"], padded_logits, strict=True):
        row = torch.from_numpy(run.tokenizer.stream([text]).astype(int))[None]
        assert ids[-row.size(1) :].tolist() == row[0].tolist()
        ours = run.model.logits(run.model(row, loops))[0]
        torch.testing.assert_close(logits[-len(ours) :], ours, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("options", [CHALLENGE_OPTIONS, DEFAULT_OPTIONS, PREFIX_OPTIONS])
def test_a_tokenizer_that_changes_the_text_is_followed_too(options):
    tokenizer = foreign_tokenizer(**options)
    texts = [*AWKWARD_TEXTS, "a \u2581b", *sample_lines()]
    found = fast_tokenizer(tokenizer).encode_batch(texts, add_special_tokens=False)
    assert [encoding.ids for encoding in found] == tokenizer.encode(texts)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(model_type="unigram", hard_vocab_limit=False), "is not BPE"),
        (dict(byte_fallback=False), "has no byte fallback"),
        (dict(user_defined_symbols=["def"]), "has user-defined"),
        (dict(user_defined_symbols=list(elt.MARKERS.values()), **CHALLENGE_OPTIONS), "CASEOPS_ENABLED=1"),
    ],
)
def test_a_tokenizer_that_cannot_be_followed_is_refused(options, message):
    [obstacle] = tokenizer_obstacles(foreign_tokenizer(**options))
    assert message in obstacle


def test_the_command_writes_a_gguf_file_and_replaces_it_only_by_force(folder, tmp_path, capsys):
    path = tmp_path / "new" / "model.gguf"

    def layers():
        return gguf.GGUFReader(path).fields["qwen3.block_count"].contents()

    assert dispatch(["export", str(folder), str(path)]) == 0
    assert layers() == 5 and capsys.readouterr().err == ""
    again = ["export", str(folder), str(path), "--format", "gguf", "--loops", "1"]
    assert dispatch(again) == 1
    assert layers() == 5 and "exists already" in capsys.readouterr().err
    assert dispatch([*again, "--force"]) == 0
    assert layers() == 3 and list(path.parent.iterdir()) == [path]
    assert "at L = 1," in gguf.GGUFReader(path).fields["general.name"].contents()


def test_only_a_fine_tuned_model_asks_llama_cpp_for_a_chat(folder, tmp_path):
    def fields(run):
        write_gguf(tmp_path / "model.gguf", unroll(run, 1), run)
        return gguf.GGUFReader(tmp_path / "model.gguf").fields

    assert "tokenizer.chat_template" not in fields(open_run(folder))
    tuned = shutil.copytree(folder, tmp_path / "tuned", ignore=shutil.ignore_patterns("result.json"))
    config = json.loads((tuned / "config.json").read_bytes())
    (tuned / "config.json").write_text(json.dumps(config | {"finetune": {"method": "sft"}}))
    assert '"\\nAssistant:"' in fields(open_run(tuned))["tokenizer.chat_template"].contents()
    normalising = stock_run(tuned, foreign_tokenizer(**CHALLENGE_OPTIONS))
    assert '" Assistant:"' in fields(normalising)["tokenizer.chat_template"].contents()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--format gguf", "GATED_MLP=0 (needs 1)"),
        ("--format qwen3", "REINJECT=1 (needs 0)"),
        ("--loops 2", "--loops needs --format"),
        ("--force", "only a GGUF file"),
        ("--public", "--public needs --push"),
    ],
)
def test_a_refusal_leaves_nothing(options, message, tiny_run, tmp_path, capsys):
    assert dispatch(["export", str(tiny_run), str(tmp_path / "out"), *options.split()]) == 1
    assert message in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == []


def test_impossible_depths_are_refused(folder):
    with pytest.raises(elt.UserError, match="the limit is 512"):
        unroll(open_run(folder), 10**9)
    with pytest.raises(elt.UserError, match="is flat"):
        unroll(stock_run(folder, l_max=1), 2)
