"""Ideas from the pull requests of openai/parameter-golf, written as a researcher would. Each once broke a run."""

import edits
import pytest
import torch
from edits import edited_script, in_block, lines
from harness import small_env

ATTENTION_INIT = "        self.out = Linear(dim, dim)\n"
OBJECTIVE_INIT = "    def __init__(self, model: Model, cfg: Config) -> None:\n        super().__init__()\n"
TEACHER = "        teacher = model.fast(teacher_loss)(model, hidden, batch.rows, batch.weights)\n"
HEAD_NORM = "        x = norm(hidden)\n"
LORA = dict(TTT_ENABLED=1, TTT_LORA_RANK=2, TTT_CHUNK_SIZE=32)


def run(edit, folder, data, backend="eager", **knobs):
    script = edited_script(folder, edit)
    script.backend = backend
    env = small_env(folder / "run", data, **dict(ITERATIONS=3, VAL_MAX_TOKENS=100) | knobs)
    return script, script.run(env, script.World())


def after(line, *texts):
    return {line: line + lines(*texts)}


def trigrams(primes):
    """#1200"""
    return after(edits.MODEL_INIT, "self.trigram = nn.Embedding(97, dim)", primes) | after(
        edits.LOOKUP,
        "last = context.previous(tokens)",
        "slots = tokens * self.primes[0] ^ last * self.primes[1] ^ context.previous(last) * self.primes[2]",
        "x += self.trigram(slots % 97)",
    )


def balanced_experts(bias):
    """#1538, with a router in float32 and a bias that balances the load."""
    return in_block(
        f"self.router, self.experts = nn.Linear(dim, 2), nn.ModuleList(Linear(dim, dim) for _ in range(2)); {bias}",
        "scores = self.router(norm(x).float()).sigmoid()",
        "pick = (scores + self.bias).argmax(-1)",
        "self.bias -= 1e-6 * self.training * (F.one_hot(pick, 2).float().mean((0, 1)) - 0.501).sign()",
        "routed = torch.zeros_like(x)",
        "for i, expert in enumerate(self.experts):",
        "    routed[pick == i] = expert(x[pick == i]) * scores[pick == i][:, i, None].to(x.dtype)",
        "x = x + 0.1 * routed",
    )


def block_means(delay):
    """Each position reads the mean of the last block of 32 that has ended, if the delay is 31."""
    return in_block(
        "pass",
        "means = F.avg_pool1d(F.pad(x.mT, (0, 31)), 32).repeat_interleave(32, 2)",
        f"x = x + F.pad(means, ({delay}, 0)).mT[:, : x.size(1)]",
    )


VALUE_EMBEDDINGS = after(ATTENTION_INIT, "self.values = nn.Embedding(shape.vocab_size, kv_dim)") | {  # #1002
    edits.ATTEND: lines("v = v + self.values(context.tokens).view_as(v)") + edits.ATTEND
}
FACTORISED_EMBEDDING = {  # #1481
    "nn.Embedding(shape.vocab_size, dim)": "nn.Embedding(shape.vocab_size, 8); self.widen = Linear(8, dim)",
    edits.LOOKUP: lines("x = self.widen(self.embed(tokens))"),
    "self.head(self.head_input(hidden),": "self.head(self.head_input(hidden) @ self.widen.weight.to(hidden.dtype),",
}
CAUSAL = {
    "value embeddings": VALUE_EMBEDDINGS,
    "a factorised embedding": FACTORISED_EMBEDDING,
    "dropout before the head": {HEAD_NORM: lines("x = F.dropout(norm(hidden), 0.1, self.training)")},
    "trigrams, added in place": trigrams("self.register_buffer('primes', torch.tensor([36313, 27191, 51497]))"),
    "balanced experts": balanced_experts("self.bias = nn.Parameter(torch.zeros(2), requires_grad=False)"),
    "a temperature from a table of rates": in_block(
        "self.temperature = filled(torch.linspace(0.1, 0.2, 3)[layer].item(), dim)", "x = x * self.temperature.sqrt()"
    ),
}


@pytest.mark.parametrize("name", CAUSAL)
def test_a_causal_edit_is_scored_with_lora(name, tmp_path, data):
    _, result = run(CAUSAL[name], tmp_path, data, **LORA)
    assert result["quant_bpb"] == pytest.approx(result["pre_quant_bpb"], abs=0.01)
    assert result["ttt_bpb"] < result["quant_bpb"]


def test_an_added_table_suits_fused_attention_in_bfloat16(tmp_path):
    script = edited_script(tmp_path, VALUE_EMBEDDINGS)
    model = script.Model(script.load_config({"PRESET": "tiny", "TRAIN_SEQ_LEN": "520"}))
    model.dtype = torch.bfloat16
    assert model(torch.zeros(1, 520, dtype=torch.long)).isfinite().all()


def test_a_head_for_an_extra_loss_trains_in_bfloat16_and_is_stored_as_zeros(tmp_path, data):
    edit = after(edits.MODEL_INIT, "self.training_only = nn.Linear(dim, shape.vocab_size)") | after(  # #1031
        TEACHER,
        "ahead = model.training_only(hidden[:, :-1]).float()",
        "teacher = teacher + 0.3 * (token_nats(ahead, batch.rows[:, 2:]) * batch.weights).sum()",
    )
    script, result = run(edit, tmp_path, data, PRECISION="bfloat16")
    assert result["quant_bpb"] == pytest.approx(result["pre_quant_bpb"], abs=0.01)
    assert not script.load_model((tmp_path / "run/model.elt").read_bytes()).training_only.weight.any()


def test_bare_heads_are_tables_and_each_has_its_own_place_in_the_artifact(tmp_path):
    head = "filled(0.1, shape.vocab_size, dim)"
    edit = after(edits.MODEL_INIT, f"self.lm_head = {head}", f"self.heads = nn.ParameterList([{head}, {head}])")
    script = edited_script(tmp_path, edit)
    model = script.Model(script.load_config({"PRESET": "tiny"}))
    tables = [weight.name for weight in script.weights_of(model) if weight.kind == "table"]
    assert sorted(tables) == ["embed", "heads.0", "heads.1", "lm_head"]


def test_a_compiled_block_may_leave_a_loss_on_itself(tmp_path, data):
    edit = in_block("pass", "self.penalty = x.square().mean()")
    edit |= after(TEACHER, "teacher = teacher + 0.01 * model.blocks[0].penalty")
    _, result = run(edit, tmp_path, data, COMPILE=1, L_MAX=1, ILSD_WEIGHT=0)
    assert result["steps"] == 3


def test_a_failure_in_the_compilers_backend_names_the_way_out(tmp_path, data):
    def backend(graph, inputs):
        raise AssertionError("as Inductor does for experts that take a varying number of tokens")

    with pytest.raises(Exception, match="set COMPILE=0"):
        run({}, tmp_path, data, backend, COMPILE=1)


REFUSED = {
    "a bias that moves slowly": (
        balanced_experts("self.register_buffer('bias', torch.zeros(2))"),
        "depends on blocks.0.bias",
    ),
    "an integer parameter": (
        trigrams("self.primes = nn.Parameter(torch.randint(2**20, [3]), requires_grad=False)"),
        "primes is torch.int64",
    ),
    "a head that no optimizer has": (after(OBJECTIVE_INIT, "self.ahead = Linear(16, 16)"), "nothing would train ahead"),
    "a leak at the edges of blocks": (block_means(30), "not causal.*blocks.0 "),
    "a leak in the loss's logits alone": (
        {HEAD_NORM: lines("x = norm(hidden - hidden.mean(1, keepdim=True))")},
        "not causal.*in training",
    ),
    "a leak ahead of a table": (
        after(edits.MODEL_INIT, "self.table = nn.Embedding(97, dim)")
        | after(edits.LOOKUP, "x = x + self.table(tokens.roll(1, 1) % 97)"),
        "not causal.*the Model itself",
    ),
    "a leak in float32": (
        in_block("self.pool = nn.Linear(dim, dim)", "x = x + self.pool(x.float()).mean(1, keepdim=True)"),
        "not causal.*blocks.0 ",
    ),
}
for bounds in "0, 1", "-1, 0":
    REFUSED[f"a leak behind a gate clamped to {bounds}"] = (
        after(edits.MODEL_INIT, "self.gate = filled(0.0, 1)")
        | after(edits.LOOKUP, f"x = x + self.gate.clamp({bounds}) * x.roll(-1, 1)"),
        "not causal",
    )


@pytest.mark.parametrize("name", REFUSED)
def test_the_cause_is_named_before_step_1(name, tmp_path, data):
    edit, message = REFUSED[name]
    with pytest.raises(Exception, match=message):
        run(edit, tmp_path, data, TRAIN_SEQ_LEN=128, TRAIN_BATCH_TOKENS=384)
    assert not (tmp_path / "run/metrics.jsonl").exists()


@pytest.mark.parametrize("delay", [29, 30, 31])
def test_the_proof_of_an_artifact_tells_a_leak_at_the_edges_of_blocks_from_none(delay, tmp_path):
    script = edited_script(tmp_path, block_means(delay))
    cfg = script.load_config({"PRESET": "tiny"})
    model = script.shaken(script.new_model(cfg)).eval()
    if delay == 31:
        assert script.prove_scoring(model, cfg, 1000, script.Log()) == cfg
        return
    with pytest.raises(script.UserError, match="not causal"):
        script.prove_scoring(model, cfg, 1000, script.Log())


def test_lora_is_off_for_a_model_that_looks_back_by_itself_only_from_afar(tmp_path):
    script = edited_script(tmp_path, block_means(31))
    cfg = script.load_config({"PRESET": "tiny", "TTT_ENABLED": "1", "TTT_LORA_RANK": "2"})
    assert not script.reads_in_chunks(script.shaken(script.new_model(cfg)).eval(), cfg)
