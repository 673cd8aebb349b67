"""An edited model gets a true score, or is refused before step 1."""

import edits
import pytest
import torch
from edits import edited_script, in_block, lines
from harness import metrics, small_env

import train_elt as elt


def run(script, folder, data, **knobs):
    return script.run(small_env(folder / "run", data, **knobs), script.World())


LEAKS = {
    "padding off by one": (edits.convolution(2, 1), "blocks.0 .Block."),
    "a faint mean over the row": (in_block("pass", "x = x + 0.01 * x.mean(1, keepdim=True)"), "blocks.0 .Block."),
    "behind a zero": (in_block("self.zero = filled(0.0, dim)", "x = x + 0.01 * self.zero * x.flip(1)"), "blocks.0"),
    "over the batch": (in_block("pass", "x = x + 0.01 * x.roll(1, 0)"), "blocks.0"),
    "in pairs": (
        in_block("pass", "x = x + F.avg_pool1d(x.mT, 2, ceil_mode=True).repeat_interleave(2, 2).mT[:, : x.size(1)]"),
        "blocks.0",
    ),
    "only far ahead": (in_block("pass", "x = x + 0.01 * F.pad(x, (0, 0, 0, 40))[:, 40:]"), "blocks.0"),
    "a layer of torch's": (
        in_block("self.conv = nn.Conv1d(dim, dim, 3, padding=1)", "x = x + self.conv(x.mT).mT"),
        "blocks.0.conv .Conv1d.",
    ),
    "in attention": (
        {edits.ATTEND: edits.ATTEND + lines("y = y / y.std(1, False, True).add(1)")},
        "blocks.0.attention ",
    ),
    "only in a later pass": (
        {"            exits.append(state)\n": lines("    exits.append(state._replace(x=state.x.roll(-loop, 1)))")},
        "the Model itself",
    ),
    "only when scoring": (in_block("pass", "x = x if self.training else x.roll(-1, 1)"), "blocks.0"),
    "in the logits": (
        {
            "        if cap := self.shape": lines("logits = logits + logits.roll(-1, -2)")
            + "        if cap := self.shape"
        },
        "the Model itself",
    ),
}


@pytest.mark.parametrize("name", LEAKS)
def test_a_leak_is_named_before_step_1(name, tmp_path, data):
    edit, place = LEAKS[name]
    precision = "bfloat16" if len(name) % 2 else "float32"
    with pytest.raises(Exception, match=f"not causal.*first shows in {place}"):
        run(edited_script(tmp_path, edit), tmp_path, data, PRECISION=precision)
    assert not (tmp_path / "run/metrics.jsonl").exists()


def test_a_leak_late_in_a_scoring_window_is_refused(tmp_path, data):
    peek = "x = x + x.roll(-1, 1) * (torch.arange(x.size(1)) > 100)[:, None]"
    script = edited_script(tmp_path, edits.in_block("pass", peek))
    with pytest.raises(Exception, match="not causal.*in scoring"):
        run(script, tmp_path, data, EVAL_SEQ_LEN=128, EVAL_STRIDE=16)


def test_learning_from_a_chunk_before_scoring_it_is_refused(tmp_path, data):
    predict = "        yield from predictions(model, cfg, tokens, windows, spans[world"
    edit = {predict: lines("learner.learn(tokens[targets.start : targets.stop + 1])") + predict}
    with pytest.raises(Exception, match="not causal.*test-time training"):
        run(edited_script(tmp_path, edit), tmp_path, data, TTT_ENABLED=1)


def test_an_artifact_is_proved_again_before_it_is_scored(tmp_path, data, monkeypatch):
    script = edited_script(tmp_path, edits.convolution(2, 1))
    monkeypatch.setattr(script.Pretrainer, "check_model", lambda trainer: None)
    with pytest.raises(script.UserError, match="not causal"):
        run(script, tmp_path, data)
    assert (tmp_path / "run/model.elt").exists() and not (tmp_path / "run/result.json").exists()


CAUSAL = {
    "experts": edits.EXPERTS,
    "plain layers": edits.PLAIN_LAYERS,
    "a convolution by FFT": in_block(
        "self.taps = filled(0.1, 4, 1)",
        "size = 2 * x.size(1) + 4",
        "spectrum = torch.fft.rfft(x.float(), size, 1) * torch.fft.rfft(self.taps.float(), size, 0)",
        "x = x + torch.fft.irfft(spectrum, size, 1)[:, : x.size(1)].to(x.dtype)",
    ),
    "an untied head": {
        edits.MODEL_INIT: edits.MODEL_INIT + lines("self.lm_head = nn.Linear(dim, shape.vocab_size, bias=False)"),
        "self.head(self.head_input(hidden), self.embed.weight)": "self.lm_head(self.head_input(hidden))",
    },
}


@pytest.mark.parametrize("name", CAUSAL)
def test_ordinary_pytorch_trains_in_bfloat16_and_survives_quantization(name, tmp_path, data):
    script = edited_script(tmp_path, CAUSAL[name])
    result = run(script, tmp_path, data, PRECISION="bfloat16", TTT_LORA_RANK=2, TTT_ENABLED=1, TTT_CHUNK_SIZE=100)
    losses = [row["terms"]["teacher"] for row in metrics(tmp_path / "run", "step")]
    assert losses[-1] < losses[0] and result["quant_bpb"] == pytest.approx(result["pre_quant_bpb"], abs=0.01)
    looks_back_by_itself = name in ("plain layers", "a convolution by FFT")
    assert (result["ttt_bpb"] is None) == looks_back_by_itself
    model = script.load_model((tmp_path / "run/model.elt").read_bytes())
    assert all(matrix.any() for matrix in script.matrices_of(model).values())


def test_each_kind_of_parameter_goes_where_it_should(tmp_path):
    script = edited_script(tmp_path, edits.PLAIN_LAYERS | CAUSAL["an untied head"])
    model = script.Model(script.load_config({"PRESET": "tiny"}))
    places = dict(line.split(maxsplit=1)[1].split(": ") for line in script.placement(model))
    assert places["Muon, quantized"] == "attention.out attention.qkv bare down plain stack up wide"
    assert places["AdamW as embeddings, quantized"] == "embed lm_head"
    assert places["AdamW, quantized"] == "narrow"
    assert [weight.parts for weight in script.weights_of(model) if weight.name == "blocks.0.stack"] == [[32, 32]]


@pytest.mark.parametrize(
    "edit",
    [
        in_block("self.register_buffer('state', torch.randn(dim), persistent=False)", "x = x + self.state"),
        in_block(
            "self.register_buffer('state', torch.zeros(dim))", "x = x + self.state", "self.state += self.training"
        ),
    ],
    ids=["random", "changed by training"],
)
def test_state_that_the_artifact_would_lose_is_refused_before_step_1(edit, tmp_path, data):
    with pytest.raises(Exception, match="depends on blocks.0.state"):
        run(edited_script(tmp_path, edit), tmp_path, data)


def test_a_model_that_cannot_be_scored_fails_before_step_1(tmp_path, data):
    edit = {
        edits.MODEL_INIT: edits.MODEL_INIT + lines("self.positions = nn.Embedding(shape.train_seq_len, dim)"),
        edits.LOOKUP: edits.LOOKUP + lines("x = x + self.positions(torch.arange(tokens.size(1)))"),
    }
    script = edited_script(tmp_path, edit)
    with pytest.raises(IndexError):
        run(script, tmp_path, data)
    assert not (tmp_path / "run/metrics.jsonl").exists()
    assert run(script, tmp_path / "strided", data, EVAL_STRIDE=8)["val_bpb"] > 1


@pytest.mark.parametrize("edit", [edits.ACTIVATION, edits.SWIGLU, edits.CAUSAL_CONVOLUTION])
def test_another_script_neither_scores_nor_resumes_an_edited_run_and_its_own_does(edit, tmp_path, data):
    first = run(edited_script(tmp_path, edit), tmp_path, data)
    assert (tmp_path / "run/run_script.py").read_text("utf-8") == edits.edited_source(edit)
    artifact = tmp_path / "run/model.elt"
    with pytest.raises(elt.OtherModel, match="another model.*run_script.py") as refusal:
        run(elt, tmp_path / "stock", data, ARTIFACT=artifact)
    assert "damaged" not in str(refusal.value)
    with pytest.raises(elt.UserError, match="not the one that .* began with"):
        run(elt, tmp_path, data, RESUME=1)
    again = run(edited_script(tmp_path, edit), tmp_path / "own", data, ARTIFACT=artifact)
    assert again["val_bpb"] == first["val_bpb"]


def test_an_edit_that_only_rounds_differently_keeps_the_fingerprint(tmp_path, tiny_run):
    script = edited_script(tmp_path, {edits.MLP_END: lines("return self.down(hidden * 3 * hidden) / 3")})
    blob = (tiny_run / "model.elt").read_bytes()
    assert torch.equal(script.load_model(blob).embed.weight, elt.load_model(blob).embed.weight)
