"""Looping and adapting a Hugging Face model, on tiny random ones."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from pretrained_support import (
    KINDS,
    TEMPLATE,
    logits_of,
    save_base,
    save_result,
    stirred,
    tiny_tokenizer,
    transformers,
    turns_tokenizer,
)
from test_finetune import contents, finetune, gradients_at_updates, picked, rows, stop_after_two_steps, write_lines

import train_elt as elt
from eltkit.cli import dispatch
from eltkit.finetune.batches import Example
from eltkit.finetune.lora import LoraReinforced, LoraSupervised, parts_by_prompt
from eltkit.finetune.options import Rollouts
from eltkit.finetune.records import Problem, Reader
from eltkit.finetune.reward import Reward
from eltkit.finetune.settings import tuning_config
from eltkit.finetune.sft import SFT_SETTABLE, encode_pairs
from eltkit.hub_tokenizer import HubContinuation, HubTokenizer
from eltkit.pretrained import open_adapted, open_base
from eltkit.pretrained.contexts import PrefixTree
from eltkit.sample import GREEDY, Sampling, complete, generate

PAIRS = [("cat:", " meow"), ("cat and dog:", " é"), ("cow:", " moo moo"), ("cat:", " meow")]
TOKENS = torch.arange(5, 300, 17)
EMPTY_THOUGHT = "<think>\n\n</think>\n\n"
FLOAT32 = "--set", "PRECISION=float32"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_base(tmp_path_factory.mktemp("llama"), tokenizer=tiny_tokenizer(TEMPLATE))


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    records = [{"prompt": prompt, "response": response} for prompt, response in PAIRS]
    return write_lines(tmp_path_factory.mktemp("pairs") / "pairs.jsonl", records)


@pytest.fixture(scope="module")
def tuned(tmp_path_factory, base, pairs):
    folder = tmp_path_factory.mktemp("tuned") / "sft"
    options = ["--steps", "50", "--batch", "4", "--lr-scale", "10", "--rank", "8", "--loops", "2", "--level", "0.3"]
    assert finetune("sft", base, pairs, "--out", folder, "--val", pairs, *options, *FLOAT32) == 0
    return folder


def config(adapted, folder, **knobs):
    knobs = {"PRECISION": "float32", **knobs}
    return tuning_config(adapted, 1.0, knobs, SFT_SETTABLE, out_dir=str(folder), iterations=4)


def plain_logits(model, example, loops=0):
    return logits_of(model, example.prompt + example.response[:-1], loops)[len(example.prompt) - 1 :]


def assert_gradients_of(loss, gradients, model):
    wanted = torch.autograd.grad(loss, list(model.parameters()))
    torch.testing.assert_close(gradients, wanted, atol=1e-4, rtol=1e-3)


# ---- The model ----


@pytest.mark.parametrize("kind", KINDS)
def test_it_starts_as_the_base_at_every_depth(kind, tmp_path):
    base = save_base(tmp_path, kind)
    model = open_base(base, loops=3, rank=4).model
    theirs = transformers.AutoModelForCausalLM.from_pretrained(base)(TOKENS[None]).logits[0]
    torch.testing.assert_close(logits_of(model, TOKENS, 1), theirs, atol=1e-5, rtol=1e-5)
    for loops in 2, 3, 4:
        assert logits_of(model, TOKENS, loops).equal(logits_of(model, TOKENS, 1))


def test_one_pass_has_the_same_adapters_and_no_gains(base):
    flat, looped = (open_base(base, loops=loops, rank=4).model.state_dict() for loops in (1, 3))
    assert looped.keys() - flat.keys() == {f"blocks.{layer}.{name}" for layer in (1, 2) for name in ("scales", "level")}
    assert all(flat[name].equal(looped[name]) for name in flat)
    assert {name.split(".")[1] for name in flat} == {"1", "2", "3"}


def test_a_prefix_is_computed_once_and_padding_never():
    tokens = torch.tensor([[1, 2, 3, 9], [1, 2, 4, 3], [5, 2, 9, 9]])
    tree = PrefixTree(tokens, torch.tensor([[0, 1, 1, 0], [0, 1, 1, 1], [0, 1, 0, 0]]).bool())
    assert tree.tokens.tolist() == [1, 2, 3, 4, 3, 5, 2]
    assert tree.positions.tolist() == [0, 1, 2, 2, 3, 0, 1]
    assert tree.wanted.tolist() == [1, 2, 1, 3, 4, 6]


def test_a_group_stays_in_one_pass_and_pays_for_its_prompt_once():
    examples = [Example([prompt] * 10, [token, 0]) for token in range(3) for prompt in (1, 2)]
    assert list(parts_by_prompt(examples, 16)) == [[0, 2, 4], [1, 3, 5]]
    assert list(parts_by_prompt(examples, 1)) == [[0], [2], [4], [1], [3], [5]]


@pytest.mark.parametrize("loops, lookahead", [(1, 0), (4, 0), (3, 2)])
def test_decoding_with_the_cache_equals_full_passes(base, loops, lookahead):
    model = stirred(base).model
    prompts = [[5, 6, 7, 8, 9], [10], [5, 6, 7, 8, 9], [11, 12]]
    ends = {generate(model, [prompts[row]], 3, loops=loops, sampling=GREEDY)[0][-1] for row in (0, 1)}
    wanted = []
    for prompt in prompts:
        response = []
        while len(response) < 6 and not ends & set(response):
            response.append(int(logits_of(model, prompt + response, loops)[-1].argmax()))
        wanted.append(response)
    assert generate(model, prompts, 6, loops=loops, sampling=Sampling(0, lookahead=lookahead), stop=ends) == wanted
    assert len(set(map(len, wanted))) > 1


def test_a_chat_template_lays_out_prompts_and_conversations(base, tmp_path):
    turns = [{"role": role, "content": role[0]} for role in ("user", "assistant", "user", "assistant")]
    pairs = Reader().pairs(
        write_lines(tmp_path / "p.jsonl", [{"prompt": "Hi", "response": " yo"}, {"messages": turns}])
    )

    def texts(chat_template):
        tokenizer = open_base(base, chat_template=chat_template).tokenizer
        return ["|".join(map(tokenizer.inner.decode, example)) for example in encode_pairs(tokenizer, pairs)]

    assert texts(True) == ["<u>Hi</s><a>|yo</s>", "<u>u</s><a>|a</s>", "<u>u</s><a>a</s><u>u</s><a>|a</s>"]
    assert texts(False)[:2] == ["Hi| yo</s>", "User: u\nAssistant:| a</s>"]


def chat_reader(stops_at="<eot>", rows=320, **template):
    inner = turns_tokenizer(**template)
    generation = SimpleNamespace(eos_token_id=[inner.convert_tokens_to_ids(stops_at)])
    model = SimpleNamespace(config=transformers.LlamaConfig(vocab_size=rows), generation_config=generation)
    return HubTokenizer("tiny", inner, model, chat_template=True)


@pytest.mark.parametrize(
    "lead, cue, shown",
    [("", "", "<3"), (" ", "", " <3"), (EMPTY_THOUGHT, "", "<3"), (EMPTY_THOUGHT, "<think>\n", "<3")],
)
def test_an_example_is_the_templates_own_tokens_and_its_frame_is_not_shown(lead, cue, shown):
    tokenizer = chat_reader(lead=lead, cue=cue)
    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "<3"}]
    prompt, response = tokenizer.pair_tokens("Hi", " <3")
    assert prompt == tokenizer.inner.apply_chat_template(turns[:1], add_generation_prompt=True, return_dict=False)
    assert tokenizer.inner.decode(prompt + response) == tokenizer.inner.apply_chat_template(turns, tokenize=False)
    stream = HubContinuation(tokenizer, prompt)
    assert "".join(map(stream.add, response)) + stream.end() == tokenizer.text_after(prompt, response) == shown


@pytest.mark.parametrize("cue", ["", "<think>\n"])
@pytest.mark.parametrize("response, lead", [("<think>\nSo.\n</think>\n\nyo", ""), ("    pass\n", EMPTY_THOUGHT)])
def test_a_response_keeps_its_one_thought_and_its_indent(response, lead, cue):
    tokenizer = chat_reader(lead=EMPTY_THOUGHT, cue=cue)
    prompt, learned = tokenizer.pair_tokens("Hi", response)
    assert tokenizer.inner.decode(prompt + learned) == f"<s><u>Hi<eot><a>{lead}{response}<eot>"


def test_an_end_of_turn_that_would_not_stop_the_base_is_not_taught():
    assert chat_reader(stops_at="</s>").pair_tokens("Hi", "yo")[1][-1] == 0


def test_a_token_that_was_added_without_an_embedding_is_named():
    with pytest.raises(elt.UserError, match="no embedding for its tokenizer's '<eot>'"):
        chat_reader(rows=200).pair_tokens("Hi", "yo")


# ---- The losses ----


@pytest.mark.parametrize(
    "knobs", [{}, {"MICRO_BATCH_TOKENS": "1", "ACTIVATION_CHECKPOINTING": "1"}, {"ILSD_ENTROPY_CURVATURE": "50"}]
)
def test_sft_loss_is_ilsd_on_the_responses_alone(base, tmp_path, monkeypatch, knobs):
    adapted = stirred(base)
    tuner = LoraSupervised(adapted, config(adapted, tmp_path, **knobs), PAIRS, len(PAIRS))
    seen = gradients_at_updates(tuner, monkeypatch)
    taken = tuner.learn(0, 0.25)
    losses = []
    for example in encode_pairs(adapted.tokenizer, PAIRS):
        exits = [plain_logits(tuner.model, example, loops)[None] for loops in (1, 2, 3)]
        targets = torch.tensor([example.response])
        terms = elt.student_terms(tuner.cfg, exits[taken.values["student_depth"] - 1], exits, targets, 0.75)
        losses.append(elt.token_nats(exits[-1], targets) + terms["ilsd"])
    loss = torch.cat(losses, 1).mean()
    torch.testing.assert_close(taken.terms["loss"], loss)
    assert_gradients_of(loss, seen[0], tuner.model)


def test_a_grpo_update_matches_a_plain_loop_and_copies_no_base(base, tmp_path, monkeypatch):
    adapted = stirred(base)
    plan = Rollouts(loops=3, temperature=0.7, updates=1, kl_weight=0.5)
    tuner = LoraReinforced(adapted, config(adapted, tmp_path), [Problem("", "a", "b", {})], Reward(), plan)
    assert tuner.reference.network is tuner.optimizer.average.network is adapted.model.network
    tuner.model.blocks[1].scales.data.mul_(2)  # away from the reference
    seen = gradients_at_updates(tuner, monkeypatch)
    examples = [Example([7, 8], [9, 0]), Example([7], [0]), Example([7, 8], [9, 10, 11])]
    advantage = torch.tensor([1.5, -1.0, 0.25])
    tuner.improve(examples, advantage, 0, 0.5)
    loss = 0
    for example, gain in zip(examples, advantage, strict=True):
        models = tuner.model, adapted.model
        new, reference = (picked((plain_logits(model, example) / 0.7).log_softmax(-1), example) for model in models)
        gap = reference - new
        loss += (-gain * new + 0.5 * (gap.exp() - gap - 1)).mean() / len(examples)
    assert_gradients_of(loss, seen[0], tuner.model)


# ---- The commands ----


def test_sft_teaches_every_depth_and_stores_only_what_it_trained(tuned, base):
    adapted = open_adapted(tuned)
    prompts, responses = zip(*PAIRS, strict=True)
    for loops in 1, 2:
        assert complete(adapted, prompts, 12, loops=loops, sampling=GREEDY) == [text.strip() for text in responses]
    assert adapted.model.blocks[1].level == pytest.approx(0.3) and adapted.model.blocks[1].scales.all()
    assert rows(tuned, "validation")[-1]["loss"] < rows(tuned)[0]["terms"]["teacher"] / 2
    stored = elt.read_checkpoint(tuned)["optimizer"]["model"]
    assert all(".adapters." in name or name.endswith((".scales", ".level")) for name in stored)


def test_eval_holds_every_depth_against_a_flat_first_model(base, tuned, pairs, capsys):
    pytest.importorskip("scipy")
    assert finetune("eval", base, tuned, pairs, "--json", "--max-tokens", 12) == 0
    table = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [(row["loops"], row.get("won")) for row in table[:3]] == [(1, None), (1, 4), (2, 4)]
    assert [row["loops"] for row in table[3:]] == [3]


def test_a_result_samples_teaches_and_is_reported(tuned, pairs, tmp_path, capsys):
    pytest.importorskip("tqdm")
    assert dispatch(["sample", str(tuned), "--prompt", "cat and dog:", "--loops", "1", "--temperature", "0"]) == 0
    assert capsys.readouterr().out == "cat and dog:\né\n"
    for file in "config.json", "adapter.safetensors":  # as a run may be named by its model.elt
        assert dispatch(["sample", str(tuned / file), "--max-tokens", "1"]) == 0
    assert finetune("distill", tuned, pairs, "--out", tmp_path / "taught.jsonl", "--loops", 2) == 0
    assert Reader().pairs(tmp_path / "taught.jsonl") == [(prompt, response.strip()) for prompt, response in PAIRS]
    assert dispatch(["report", str(tuned), "--out", str(tmp_path / "report.html")]) == 0
    assert "warning" not in capsys.readouterr().err


@pytest.mark.parametrize(
    "method, kind, start",
    [("sft", LoraSupervised, "base"), ("sft", LoraSupervised, "tuned"), ("grpo", LoraReinforced, "tuned")],
)
def test_a_resumed_run_equals_an_unbroken_one(method, kind, start, pairs, tmp_path, monkeypatch, capsys, request):
    more = ["--max-tokens", 6, "--group", 4] * (method == "grpo")
    words = method, request.getfixturevalue(start), pairs, "--steps", 3, "--batch", 3, *more
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    assert finetune(*words, "--out", whole) == 0
    stop_after_two_steps(kind, monkeypatch, *words, "--out", broken)
    assert dispatch(["sample", str(broken)]) == finetune(*words, "--out", broken, "--resume", "--no-chat-template") == 1
    errors = capsys.readouterr().err
    assert "finish it with --resume" in errors and "chat_template was True" in errors
    assert finetune(*words, "--out", broken, "--resume") == 0
    assert (broken / "adapter.safetensors").read_bytes() == (whole / "adapter.safetensors").read_bytes()
    assert rows(whole)[-1]["grad_norm"] > 0
    assert (rows(whole)[0]["terms"]["loss"] > 4) == (start == "base")


def test_grpo_learns_on_a_base(tmp_path):
    ends = list(range(0, 320, 3))  # so that some responses end at once
    base = save_base(tmp_path / "base", eos_token_id=ends, initializer_range=0.4)
    problems = write_lines(tmp_path / "p.jsonl", [{"prompt": "a", "answer": "b"}])
    options = "--steps", 10, "--batch", 1, "--group", 64, "--max-tokens", 2, "--lr-scale", 10, "--length-penalty", 1
    options += "--kl-weight", 0, *FLOAT32
    assert finetune("grpo", base, problems, "--out", tmp_path / "out", *options) == 0
    first, *_, last = (row["rollouts"]["response_tokens"] for row in rows(tmp_path / "out"))
    assert last < first - 0.2


def test_a_pipeline_checks_a_base_ahead(base, pairs, tmp_path, capsys):
    stages = f"""
        [sft]
        elt = "finetune sft {base} {pairs} --out {{sft}} --span 1 LAST"
        [grpo]
        elt = "finetune grpo {{sft}} {pairs} --out {{grpo}}"
        [eval]
        elt = "finetune eval {base} {{grpo}} {pairs}"
        [export]
        elt = "export {{grpo}} {{export}} --format merged --loops 2"
    """
    for last, status in ("3", 0), ("4", 1):
        (tmp_path / "stages.toml").write_text(stages.replace("LAST", last))
        assert dispatch(["pipeline", str(tmp_path / "stages.toml"), "--dry-run"]) == status
    assert f"[sft]: --span 1 4: {base} has the layers 0 to 3" in capsys.readouterr().err


def test_the_log_gives_the_held_out_loss_of_a_shallower_exit(tuned):
    adapted = open_adapted(tuned)
    nats = []
    for prompt, response in encode_pairs(adapted.tokenizer, PAIRS):
        row = torch.tensor(prompt + response)
        logits = adapted.model.logits(adapted.model(row[None, :-1], 1))[0]
        nats += torch.nn.functional.cross_entropy(logits, row[1:], reduction="none")[-len(response) :].tolist()
    [logged] = re.findall(r"at L=1 val_loss:(\S+)", (tuned / "train.log").read_text("utf-8"))
    assert float(logged) == pytest.approx(sum(nats) / len(nats), abs=1e-4)


def test_the_examples_answers_are_right_and_no_program_is_in_two_files(tmp_path):
    sizes = ["--links", "3", "--train", "1900", "--val", "50", "--test", "300"]
    subprocess.run([sys.executable, Path(__file__).parents[1] / "examples/chains.py", tmp_path, *sizes], check=True)
    programs = set()
    for path in tmp_path.iterdir():
        for problem in Reader().problems(path):
            program, question = problem.prompt.split(". ")
            values = {}
            for name, value in (assignment.split(" = ") for assignment in program.split(", ")):
                values[name] = values.get(value, value)
            assert problem.answer == " " + values[question.removesuffix(" is")]
            programs.add(program)
    assert len(programs) == 2250


# ---- Refusals ----


@pytest.mark.parametrize(
    "words, cause",
    [
        ("finetune sft {base} {pairs} --out {tuned}", "is not empty"),
        ("finetune sft {base} {pairs} --out {base} --resume", "holds no `elt finetune sft`"),
        ("finetune sft {base} {pairs} --out {tuned} --resume --loops 2 --rank 4", "rank was 8 and is now 4"),
        ("finetune sft {base} {pairs} --out {out} --span 2 1", "has the layers 0 to 3"),
        ("finetune sft {base} {pairs} --out {out} --adapt 2 3", "include 1 to 2, which loop"),
        ("finetune sft {base} {pairs} --out {out} --loops 65", "L_MAX=65"),
        ("finetune sft {base} {pairs} --out {out} --set MAX_MODEL_BYTES=9", "MAX_MODEL_BYTES cannot be set"),
        ("finetune sft {base} {long} --out {out}", "1 examples exceed the 128 tokens"),
        ("finetune grpo {base} {pairs} --out {out} --max-tokens 128", "no room for 128 more of the 128 tokens"),
        ("finetune sft {tuned} {pairs} --out {out} --rank 4", "--rank is for a Hugging Face model"),
        ("finetune sft nobody/nothing {pairs} --out {out}", "nobody/nothing is no folder"),
        ("compress {tuned} {pairs} {out}", "holds adapters for a Hugging Face model"),
        ("export {tuned} {out} --format looped", "choose merged, peft or gguf"),
    ],
)
def test_a_refusal_names_its_cause_and_changes_nothing(words, cause, base, tuned, pairs, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    long = write_lines(tmp_path / "long.jsonl", [{"prompt": "xy" * 100, "response": "z"}])
    before = contents(tuned)
    assert dispatch(words.format(base=base, tuned=tuned, pairs=pairs, long=long, out=tmp_path / "out").split()) == 1
    assert cause in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [long] and contents(tuned) == before


@pytest.mark.parametrize("name", ["runs/tunde", "./nothing", "SmolLM2-135M"])
def test_a_mistyped_model_is_not_looked_for_on_the_hub(name, tuned, pairs, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.chdir(tmp_path)
    shutil.copytree(tuned, "runs/tuned")
    assert finetune("sft", name, pairs, "--out", "out", "--rank", 4) == finetune("eval", name, pairs) == 1
    assert capsys.readouterr().err.count(f"{name} does not exist: name a run") == 2


@pytest.mark.parametrize(
    "settings, cause",
    [
        ({"model_type": "gpt2"}, "is a gpt2 model, and only these can be looped: llama, qwen2, qwen3"),
        ({"model_type": "qwen2", "use_sliding_window": True}, "has sliding attention"),
        ({"model_type": "llama", "quantization_config": {"bits": 4}}, "is quantized"),
    ],
)
def test_an_unsupported_base_is_refused_by_its_config(settings, cause, pairs, tmp_path, capsys):
    (tmp_path / "config.json").write_text(json.dumps(settings))
    assert finetune("sft", tmp_path, pairs, "--out", tmp_path / "out") == 1
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize(
    "name, old, new, cause",
    [
        ("adapter.safetensors", b"F32", b"I32", "adapter.safetensors is damaged"),
        ("adapter.json", b"}", b"", "adapter.json is damaged"),
        ("adapter.json", b'"rank": 8', b'"rank": "8"', "no valid 'rank'"),
        ("adapter.json", b'"last": 2', b'"last": 3', "does not fit the weights"),
        ("adapter.json", b'"format": 1', b'"format": 2', "update elt"),
    ],
)
def test_a_damaged_adapter_is_refused(name, old, new, cause, tuned, tmp_path):
    path = shutil.copytree(tuned, tmp_path / "copy") / name
    path.write_bytes(path.read_bytes().replace(old, new))
    with pytest.raises(elt.UserError, match=cause):
        open_adapted(path.parent)


def test_a_result_needs_the_very_base_that_it_was_trained_on(tmp_path):
    result = save_result(tmp_path / "result", stirred(save_base(tmp_path / "base")))
    (tmp_path / "base").rename(tmp_path / "moved")
    with pytest.raises(elt.UserError, match='needs its base, but .* correct "base"'):
        open_adapted(result)
    save_base(tmp_path / "base", seed=1)
    with pytest.raises(elt.UserError, match="has other weights than"):
        open_adapted(result)
    description = result / "adapter.json"
    description.write_text(description.read_text().replace('/base"', '/moved"'))
    assert open_adapted(result).design.base == str(tmp_path / "moved")
