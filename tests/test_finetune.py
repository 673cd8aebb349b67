import dataclasses
import io
import json
import math
import signal
import statistics
import sys

import numpy as np
import pytest
import sentencepiece as spm
import torch
from support import run_tiny

pytest.importorskip("webencodings")

import train_elt as elt
from eltkit.cli import dispatch
from eltkit.finetune.batches import Example, draw
from eltkit.finetune.grpo import Reinforced, Rollouts, advantages, grpo_terms
from eltkit.finetune.reward import Problem, Reward, load_verifier, verdict
from eltkit.finetune.settings import tuning_config
from eltkit.finetune.sft import SFT_SETTABLE, Supervised, encode_pairs
from eltkit.runs import open_run
from eltkit.sample import GREEDY, complete

PAIRS = [("cat:", " meow"), ("a dog says:", " woof, woof"), ("é:", "ü"), ("2+2=", "4")]
QUICK = ["--set", "CALIBRATION_TOKENS=128", "--set", "TRAIN_LOG_EVERY=1"]


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def finetune(*words):
    return dispatch(["finetune", *map(str, words)])


def rows(folder, event="step"):
    return [row for row in map(json.loads, (folder / "metrics.jsonl").open()) if row["event"] == event]


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture(scope="module")
def base(tiny_run):
    return open_run(tiny_run)


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    records = [{"prompt": prompt, "response": response, "answer": response} for prompt, response in PAIRS]
    return write_lines(tmp_path_factory.mktemp("pairs") / "pairs.jsonl", records)


@pytest.fixture(scope="module")
def cap(tiny_run):
    return (tiny_run / "model.elt").stat().st_size * 4 // 5


@pytest.fixture(scope="module")
def sft_words(tiny_run, pairs, cap):
    settings = "--batch", 4, "--steps", 60, "--lr-scale", 2, "--set", f"MAX_MODEL_BYTES={cap}", "--val", pairs
    return "sft", tiny_run, pairs, *settings, *QUICK


@pytest.fixture(scope="module")
def tuned(tmp_path_factory, sft_words):
    folder = tmp_path_factory.mktemp("tuned") / "sft"
    assert finetune(*sft_words, "--out", folder) == 0
    return folder


def config(base, folder, **knobs):
    return tuning_config(base, 1.0, knobs, SFT_SETTABLE, out_dir=str(folder), iterations=4)


def plain_log_probs(model, example, loops=0, temperature=1.0):
    """[response, V], from one example on its own."""
    tokens = torch.tensor([example.prompt + example.response[:-1]])
    return (model.logits(model(tokens, loops))[0, len(example.prompt) - 1 :] / temperature).log_softmax(-1)


def picked(log_probs, example):
    return log_probs[range(len(example.response)), example.response]


def gradients_at_updates(tuner, monkeypatch):
    """A list that gains the gradients of each update. The weights stay as they are."""
    seen = []

    def step(*_):
        seen.append([parameter.grad for parameter in tuner.model.parameters()])
        tuner.model.zero_grad()
        return torch.zeros(())

    monkeypatch.setattr(tuner.optimizer, "step", step)
    return seen


def stop_after_two_steps(kind, monkeypatch, *words):
    learn = kind.learn

    def learn_until_terminated(self, step, progress):
        if step == 1:
            signal.raise_signal(signal.SIGTERM)
        return learn(self, step, progress)

    monkeypatch.setattr(kind, "learn", learn_until_terminated)
    with pytest.raises(SystemExit, match="143"):
        finetune(*words)


# ---- The losses ----


@pytest.mark.parametrize("micro_batch_rows", [100, 0])  # one padded pass, and a pass for each example
def test_sft_loss_is_ilsd_on_the_responses_alone(base, tmp_path, monkeypatch, micro_batch_rows):
    tuner = Supervised(base, config(base, tmp_path), PAIRS, batch=len(PAIRS))
    tuner.micro_rows = micro_batch_rows
    seen = gradients_at_updates(tuner, monkeypatch)
    taken = tuner.learn(0, 0.25)
    depth, lam, bos, losses = taken.values["student_depth"], 0.75, base.tokenizer.bos_id, []
    assert 1 <= depth < base.cfg.l_max
    for prompt, response in map(base.tokenizer.encode, PAIRS):
        example = Example([bos, *prompt], [*response, bos])
        teacher, student = (plain_log_probs(tuner.model, example, loops) for loops in (0, depth))
        soft = (teacher.detach().exp() * student).sum(-1)
        losses.append(-picked(teacher, example) - lam * picked(student, example) - (1 - lam) * soft)
    loss = torch.cat(losses).mean()
    torch.testing.assert_close(taken.terms["loss"], loss)
    torch.testing.assert_close(seen[0], torch.autograd.grad(loss, list(tuner.model.parameters())), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("dummy_prefix", [False, True])  # the challenge's kind of tokenizer, and the library's default
def test_the_space_between_prompt_and_response_is_kept_and_never_doubled(base, monkeypatch, dummy_prefix):
    spm.SentencePieceTrainer.train(
        sentence_iterator=iter(["the cat says: meow", "2+2=4"]), model_writer=(proto := io.BytesIO()), model_type="bpe",
        vocab_size=40, hard_vocab_limit=False, add_dummy_prefix=dummy_prefix, split_digits=True, minloglevel=2,
    )  # fmt: skip
    run = dataclasses.replace(base, tokenizer=elt.Tokenizer(proto.getvalue()))
    pairs = [("cat says:", " meow"), ("cat says: ", "meow"), ("2+2=", "4")]
    for (prompt, response), example in zip(pairs, encode_pairs(run.tokenizer, pairs), strict=True):
        steps = [{0: token} for token in example.response]
        monkeypatch.setattr("eltkit.sample.stream_tokens", lambda *_, steps=steps, **__: steps)
        assert complete(run, [prompt]) == [response]


def lossy_run(base):
    """Its tokenizer is the library's default kind, which joins spaces and has no bytes to fall back on."""
    proto = io.BytesIO()
    text = iter(["add: def f(x): return x + 1"])
    spm.SentencePieceTrainer.train(sentence_iterator=text, model_writer=proto, model_type="char", minloglevel=2)
    return dataclasses.replace(base, tokenizer=elt.Tokenizer(proto.getvalue()))


def test_validation_divides_by_the_bytes_that_were_coded(base, tmp_path):
    run = lossy_run(base)
    coded = " def f(x): return x + 1"
    tuner = Supervised(run, config(run, tmp_path), PAIRS, 1, [("add:\n", "def f(x):\n        return x + 1\n")])
    [example] = encode_pairs(run.tokenizer, [("add:", coded)])
    nats = -picked(plain_log_probs(base.model, example), example).sum().item()
    assert tuner.score(base.model) == pytest.approx((nats / len(example.response), nats / math.log(2) / len(coded)))


def test_validation_text_that_becomes_unk_has_no_score(base, tmp_path):
    run = lossy_run(base)
    with pytest.raises(elt.UserError, match="' x 漢字' into UNK"):
        Supervised(run, config(run, tmp_path), PAIRS, 1, [("add:", " x 漢字")])


@pytest.mark.parametrize("answer, correct", [("def f(x):\n    return x", 1), ("x 漢字", 0)])
def test_an_answer_may_lack_the_spacing_that_its_tokenizer_drops_and_nothing_else(base, answer, correct):
    tokenizer = lossy_run(base).tokenizer
    recited = [*tokenizer.encode([answer])[0], tokenizer.bos_id]
    assert Reward().mark(tokenizer, Problem("", "add:", answer, {}), recited).correct == correct


def test_validation_leaves_out_what_is_trained_on(base, tmp_path):
    fresh = ("cat:", " purr")
    tuner = Supervised(base, config(base, tmp_path), PAIRS, 1, [("cat:", " meow\n"), fresh])
    assert tuner.held_out == [fresh]


def test_each_epoch_takes_every_example_once():
    drawn = [number for step in range(7) for number in draw(5, step, 4, 14)]
    assert sorted(drawn[:14]) == sorted(drawn[14:]) == list(range(14))
    assert drawn[:14] != drawn[14:]


def test_advantages_are_standardized_within_each_group():
    groups = [[1.0, 0.0, 0.0, -0.1], [0.9, 0.9, 0.9, 0.9], [5.0, 6.0, 7.0, 8.0]]
    plain = [[(r - statistics.mean(g)) / (statistics.pstdev(g) + 1e-4) for r in g] for g in groups]
    np.testing.assert_allclose(advantages(torch.tensor(groups, dtype=torch.float64)), plain, atol=1e-9)


@pytest.mark.parametrize(
    "ratio, advantage, policy, slope",
    [(1.1, 2, -2.2, -2.2), (1.5, 2, -2.4, 0), (0.5, 2, -1, -1), (1.5, -2, 3, 3), (0.5, -2, 1.6, 0)],
)
def test_the_surrogate_is_clipped_only_where_that_lowers_the_gain(ratio, advantage, policy, slope):
    old, new = torch.tensor(-2.0), torch.tensor(-2.0 + math.log(ratio), requires_grad=True)
    terms = grpo_terms(new, old, new.detach(), torch.tensor(advantage), Rollouts())
    terms["loss"].backward()
    assert [terms["loss"].item(), new.grad.item()] == pytest.approx([policy, slope])
    assert terms["clipped"] == (slope == 0)


def test_the_kl_estimate_is_unbiased_and_never_negative():
    new, reference = torch.randn(2, 9, generator=torch.Generator().manual_seed(0)).log_softmax(-1)
    kl = grpo_terms(new, new, reference, torch.zeros(()), Rollouts())["kl"]
    assert kl.min() >= 0
    torch.testing.assert_close((new.exp() * kl).sum(), (new.exp() * (new - reference)).sum())


def test_a_grpo_update_matches_a_plain_loop_over_rollouts(base, tmp_path, monkeypatch):
    plan = Rollouts(loops=2, temperature=0.7, updates=1, kl_weight=0.5)
    tuner = Reinforced(base, config(base, tmp_path), [Problem("", "a", "b", {})], Reward(), plan)
    tuner.model.embed.weight.data.mul_(1.3)  # away from the reference
    seen = gradients_at_updates(tuner, monkeypatch)
    examples = [Example([1, 300], [301, 1]), Example([1, 302, 303, 304], [305, 306, 307]), Example([1], [1])]
    advantage, loss = torch.tensor([1.5, -1.0, 0.25]), 0
    tuner.improve(examples, advantage, 0, 0.5)
    for example, gain in zip(examples, advantage, strict=True):
        new, reference = (picked(plain_log_probs(m, example, 2, 0.7), example) for m in (tuner.model, base.model))
        gap = reference - new
        loss += (-gain * new + 0.5 * (gap.exp() - gap - 1)).mean() / len(examples)
    torch.testing.assert_close(seen[0], torch.autograd.grad(loss, list(tuner.model.parameters())), atol=1e-4, rtol=1e-3)


def test_later_updates_are_measured_against_the_sampling_policy(base, tmp_path):
    tuner = Reinforced(base, config(base, tmp_path), [Problem("", "a", "b", {})], Reward(), Rollouts(updates=3))
    terms = tuner.improve([Example([1, 300], [301])], torch.ones(1), 0, 0.0)
    assert [terms["clipped"].item(), terms["policy"].item()] == pytest.approx([1, -1.2])
    torch.testing.assert_close(tuner.reference.state_dict(), base.model.state_dict(), atol=0, rtol=0)


# ---- The reward ----


@pytest.mark.parametrize(
    "text, ended, options, wanted",
    [
        (" 42\n", True, {}, 1),
        ("42.0", True, {}, 1),
        ("43", True, {}, 0),
        ("42", False, {}, 0),
        ("42", True, {"format": r".*#(\d+)"}, 0),
        ("7\n#42", True, {"format": r".*#(\d+)"}, 1),
        ("42\n#7", True, {"format": r".*#(\d+)"}, 0),
        ("0000042", True, {"max_tokens": 8}, 1 - 0.1),  # 8 tokens with the end
        ("000042", True, {"max_tokens": 8}, 1 - 0.05),
        ("1111111", True, {}, -0.1 * 2 / 4),  # four 5-grams, of which two are repeats
        ("7", True, {"verifier": lambda response, record: int(response) / record["most"]}, 0.7),
        ("x", True, {"verifier": lambda response, record: int(response), "format": r"\d"}, 0),
    ],
)
def test_reward(base, text, ended, options, wanted):
    response = base.tokenizer.encode([text])[0] + [base.tokenizer.bos_id] * ended
    mark = Reward(**options).mark(base.tokenizer, Problem("", "", "42", {"most": 10}), response)
    assert mark.reward == pytest.approx(wanted)


@pytest.mark.parametrize(
    "text, answer, format, correct",
    [
        ("10*100=1000\n#### 1,000", "10*100=1000\n#### 1,000", ".*#### (.+)", 1),
        ("other work #### 1000", "10*100=1000\n#### 1,000", ".*#### (.+)", 1),
        ("10*100=1000\n#### 100", "10*100=1000\n#### 1,000", ".*#### (.+)", 0),
        ("#### 1,000", "1000", ".*#### (.+)", 1),
        ("#### 1200", "1,200", ".*#### (.+)", 1),
        ("so it is blue", "thus it is blue", ".* is (.+)", 1),
        ("other work\n#### 7", "3+4=7\n#### 7", ".*", 1),
        ("7", "3+4=7\n#### 7", ".*", 1),
        ("b\n#### Notes", "a\n#### Notes", ".*", 0),
        ("4550", "45,50", ".*", 0),
        ("500", "0,500", ".*", 0),
        ("12", "42", r".*(\d)", 0),
        ("2,000", "1,000", r".*?(\d+)", 0),
        ("#", "a#", ".*#(.*)", 0),
        ("nan", "nan", ".*", 1),
    ],
)
def test_answers_are_compared_by_their_final_values(base, text, answer, format, correct):
    response = [*base.tokenizer.encode([text])[0], base.tokenizer.bos_id]
    assert Reward(format=format).mark(base.tokenizer, Problem("", "", answer, {}), response).correct == correct


@pytest.mark.parametrize("value", [None, "1", 2, -0.5, math.nan, np.ones(2)])
def test_a_verdict_outside_0_to_1_is_refused(value):
    with pytest.raises(elt.UserError, match="the verifier gave .* to f, line 3"):
        verdict(lambda *_: value, "x", Problem("f, line 3", "", "", {}))


def test_loading_a_verifier(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.path", list(sys.path))
    (tmp_path / "beside_judge.py").write_text("WANTED = 'yes'\n")
    (tmp_path / "judge.py").write_text("from beside_judge import WANTED\ndef check(text, _): return text == WANTED\n")
    assert load_verifier(f"{tmp_path}/judge.py:check")("yes", {})
    assert load_verifier("operator:contains")("abc", "b")
    for spec, cause in (
        ("check", "give FILE"),
        ("no.py:f", "does not exist"),
        (f"{tmp_path}/judge.py:f", "no function f"),
    ):
        with pytest.raises(elt.UserError, match=cause):
            load_verifier(spec)


# ---- The commands ----


def test_sft_teaches_every_depth_and_leaves_an_artifact_under_the_cap(tuned, cap, tiny_run, data, tmp_path):
    run = open_run(tuned)
    for loops in range(1, run.cfg.l_max + 1):
        assert complete(run, [p for p, _ in PAIRS], 20, loops=loops, sampling=GREEDY) == [r for _, r in PAIRS]
    assert (tuned / "model.elt").stat().st_size <= cap
    assert rows(tuned)[0].keys() == rows(tiny_run)[0].keys()
    assert rows(tuned, "validation")[-1]["loss"] < 0.1 * rows(tuned)[0]["terms"]["teacher"]
    result = run_tiny(tmp_path, data, ARTIFACT=tuned / "model.elt", VAL_MAX_TOKENS=100, PPM_ENABLED=0)
    assert result["model_sha256"] == run.model_sha256


def test_the_artifact_is_scored_too(tuned):
    run = open_run(tuned)
    examples = encode_pairs(run.tokenizer, PAIRS)
    nats = -sum(picked(plain_log_probs(run.model, example), example).sum().item() for example in examples)
    log = (tuned / "train.log").read_text()
    assert "its score is a training loss" in log
    bpb = nats / math.log(2) / len("".join(response for _, response in PAIRS).encode())
    assert float(log.rpartition("val_bpb:")[2]) == pytest.approx(bpb, abs=2e-4)


@pytest.mark.parametrize(
    "words, cause",
    [
        (["sft", "--batch", 10**9], "--batch is 1,000,000,000, and the limit is 65,536"),
        (["sft", "--steps", 10**12], "--steps is"),
        (["sft", "--epochs", 1e308], "--epochs is"),
        (["sft", "--set", f"CALIBRATION_TOKENS={10**12}"], "from 1 to 67108864"),
        (["grpo", "--group", 10**6], "--batch times --group is"),
        (["grpo", "--max-tokens", 10**9], "--max-tokens is"),
        (["grpo", "--updates", 10**9], "--updates is"),
        (["grpo", "--loops", 10**9], "--loops is"),
    ],
)
def test_a_size_past_its_limit_is_refused_before_anything_is_written(tiny_run, pairs, tmp_path, capsys, words, cause):
    assert finetune(*words, tiny_run, pairs, "--out", tmp_path / "out") == 1
    assert cause in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_a_fine_tuned_folder_exports_its_own_weights(tuned, tmp_path):
    safetensors = pytest.importorskip("safetensors.torch")
    assert dispatch(["export", str(tuned), str(tmp_path / "hf")]) == 0
    exported = safetensors.load_file(tmp_path / "hf" / "model.safetensors")
    assert torch.equal(exported["model.embed.weight"], open_run(tuned).model.embed.weight)


def test_a_folder_is_never_overwritten(tuned, tiny_run, sft_words, tmp_path, capsys):
    (tmp_path / "notes.txt").write_text("mine")
    for folder, more, cause in [
        (tuned, [], "is not empty"),
        (tmp_path, ["--resume"], "is not empty"),
        (tiny_run, ["--resume"], "holds no `elt finetune sft`"),
        (tuned, ["--resume", "--batch", 2], "batch was 4 and is now 2"),
        (tuned, ["--resume", "--response-field", "prompt"], "data was"),
        (tuned, ["--set", "MODEL_DIM=8"], "MODEL_DIM cannot be set"),
        (tuned, ["--set", "MAX_MODEL_BYTES=10"], "leave 10 bytes"),
        (tuned, ["--resume"], ""),
    ]:
        before = contents(folder)
        assert finetune(*sft_words, "--out", folder, *more) == bool(cause)
        assert cause in capsys.readouterr().err
        assert contents(folder) == before


@pytest.mark.parametrize("method, kind", [("sft", Supervised), ("grpo", Reinforced)])
def test_a_resumed_run_equals_an_unbroken_one(tuned, pairs, tmp_path, monkeypatch, method, kind):
    more = ["--temperature", 1.5, "--max-tokens", 10, "--group", 4] * (method == "grpo")
    words = method, tuned, pairs, "--steps", 4, "--batch", 3, *more, *QUICK
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    assert finetune(*words, "--out", whole) == 0
    stop_after_two_steps(kind, monkeypatch, *words, "--out", broken)
    with (broken / "metrics.jsonl").open("a") as file:
        file.write('{"event": "step", "step": 3, "sec')
    assert finetune(*words, "--out", broken, "--resume") == 0
    assert (broken / "model.elt").read_bytes() == (whole / "model.elt").read_bytes()
    assert [row["terms"] for row in rows(broken)] == [row["terms"] for row in rows(whole)]
    assert rows(whole)[-1]["grad_norm"] > 0


def test_grpo_learns_from_a_users_verifier_and_resumes_once_it_is_mended(tuned, tiny_run, tmp_path, capsys):
    problems, judge = write_lines(tmp_path / "p.jsonl", [{"prompt": "a cat=", "most": 2}]), tmp_path / "judge.py"
    source = "calls = []\ndef brief(text, record):\n    calls.append(text)\n    assert len(calls) < {}, 'a bug'\n"
    source += "    return len(text) <= record['most']\n"
    words = "grpo", tuned, problems, "--out", tmp_path / "out", "--verifier", f"{judge}:brief", "--resume", *QUICK
    words += "--steps", 12, "--batch", 4, "--max-tokens", 6, "--temperature", 2.5, "--lr-scale", 0.5
    judge.write_text(source.format(33))
    assert finetune(*words) == 1
    assert "p.jsonl, line 1: AssertionError: a bug" in capsys.readouterr().err
    assert elt.read_checkpoint(tmp_path / "out")["schedule"]["progress"]
    judge.write_text(source.format(10**6))
    assert finetune(*words) == 0
    steps = rows(tmp_path / "out")
    assert [row["step"] for row in steps] == list(range(1, 13))
    assert steps[-1]["rollouts"]["correct"] > steps[0]["rollouts"]["correct"] + 0.25
    assert open_run(tmp_path / "out").cfg.matrix_lr == 0.5 * open_run(tiny_run).cfg.matrix_lr


# ---- Accuracy ----


def test_accuracy_table():
    accuracy = pytest.importorskip("eltkit.finetune.accuracy")
    old, new = ({1: np.array(one, bool), 2: np.array(two, bool)} for one, two in [
        ([1, 1, 0, 0, 0], [1, 0, 1, 1, 0]), ([0, 0, 0, 0, 0], [0, 1, 1, 1, 1]),
    ])  # fmt: skip
    table = accuracy.accuracy_table([("old", old), ("new", new)])
    assert [table[1][key] for key in ("accuracy", "self_correction_rate", "overthinking_rate")] == [0.6, 0.4, 0.2]
    assert [(row["won"], row["lost"], row["p"]) for row in table[2:]] == [(0, 2, 0.5), (2, 1, 1.0)]
    assert "+20.0%" in accuracy.show_table(table).splitlines()[-1]


def test_eval_compares_runs(tiny_run, tuned, pairs, capsys):
    pytest.importorskip("scipy")
    assert finetune("eval", tiny_run, tuned, pairs, "--json", "--max-tokens", 16) == 0
    table = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    deepest = [row for row in table if row["loops"] == open_run(tuned).cfg.l_max]
    assert [(row["accuracy"], row.get("won")) for row in deepest] == [(0, None), (1, 4)]


@pytest.mark.parametrize("options", [[], ["--format", ".*#### (.+)"]])
def test_a_model_that_recites_gsm8k_solves_it(base, tmp_path, capsys, monkeypatch, options):
    pytest.importorskip("scipy")
    worked = "10*100=1000. " * 50 + "\n#### 1,000"
    recited = [*base.tokenizer.encode([worked])[0], base.tokenizer.bos_id]
    monkeypatch.setattr("eltkit.finetune.batches.generate", lambda _, rows, most, **__: [recited[:most]] * len(rows))
    path = write_lines(tmp_path / "test.jsonl", [{"question": "How many?", "answer": a} for a in (worked, "1000")])
    assert finetune("eval", base.folder, path, "--json", *options) == 0
    assert {json.loads(line)["accuracy"] for line in capsys.readouterr().out.splitlines()} == {1}
