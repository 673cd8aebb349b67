"""An exported folder gives our numbers in the hands of the real lm-eval and trl."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from test_export import logits_of, needs, restless_run, run_without_project

import train_elt as elt
from eltkit.export import export
from eltkit.sample import GREEDY, complete, prompt_tokens

pytestmark = pytest.mark.slow

MANUAL = Path(__file__).parents[1] / "docs" / "export.md"
PAIRS = [("def f(x):", " return x"), ("import", " sympy as SP"), ("The <s> of NASA:", " McDonald's <unk>")]
LONG_PAIR = "def f(x):\n" * 40 + "pass", " return None"  # many attention windows long


@pytest.fixture(scope="module", params=["plain", "CaseOps and canonical pairs"])
def run(request, tiny_run):
    if request.param != "plain":
        run = restless_run(tiny_run, caseops=True)
        run.model.use_tokenizer(run.tokenizer)
        return run
    return restless_run(tiny_run, caseops=False, canonical_pairs=False, doc_attention=False)


def nats_of(run, row, loops):
    return elt.token_nats(logits_of(run.model, row[:-1], loops), torch.tensor(row[1:]))


def write_tasks(folder, pairs):
    """A task for each kind of request. Returns their files."""
    documents = [{"prompt": prompt, "answer": answer, "text": prompt + answer} for prompt, answer in pairs]
    (folder / "documents.jsonl").write_text("\n".join(map(json.dumps, documents)))
    common = {
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": "documents.jsonl"}},
        "test_split": "test",
        "doc_to_text": "prompt",
        "doc_to_target": "answer",
        "target_delimiter": "",
    }
    kinds = {
        "loglikelihood": {"metric_list": [{"metric": "perplexity"}]},
        "loglikelihood_rolling": {"doc_to_text": "", "doc_to_target": "text"},
        "generate_until": {"generation_kwargs": {"until": ["<none>"], "max_gen_toks": 4}},
    }
    for kind, more in kinds.items():
        (folder / f"{kind}.yaml").write_text(json.dumps(common | more | {"task": kind, "output_type": kind}))
    return [f"{kind}.yaml" for kind in kinds]


def responses(folder, kind):
    [samples] = folder.glob(f"results/*/samples_{kind}_[0-9]*.jsonl")
    return [json.loads(line)["filtered_resps"][0] for line in samples.open()]


@needs("lm_eval")
def test_the_documented_lm_eval_command_gives_our_numbers(run, tmp_path):
    export(run, tmp_path / "exported")
    pairs = [*PAIRS, LONG_PAIR]
    command = re.search(r"lm_eval .*L=2.*", MANUAL.read_text())[0].replace(
        "TASK", ",".join(write_tasks(tmp_path, pairs))
    )
    run_without_project(tmp_path, *command.split(), "--batch_size", "3", "--log_samples", "--output_path", "results")

    prompts = [prompt for prompt, _ in pairs]
    nats = [nats_of(run, prompt_tokens(run.tokenizer, prompt + answer), loops=2) for prompt, answer in pairs]
    starts = [len(prompt_tokens(run.tokenizer, prompt)) - 1 for prompt in prompts]
    of_answers = [-row[start:].sum().item() for row, start in zip(nats, starts, strict=True)]
    of_texts = [-row.sum().item() for row in nats]
    assert [float(score) for score, _ in responses(tmp_path, "loglikelihood")] == pytest.approx(of_answers, abs=1e-3)
    assert list(map(float, responses(tmp_path, "loglikelihood_rolling"))) == pytest.approx(of_texts, abs=1e-3)
    assert responses(tmp_path, "generate_until") == complete(run, prompts, 4, loops=2, sampling=GREEDY)


def loss_of(run, pairs):
    """Over each response and the BOS that ends it."""
    nats = []
    for prompt, response in pairs:
        row = [*prompt_tokens(run.tokenizer, prompt + response), run.tokenizer.bos_id]
        nats.append(nats_of(run, row, run.cfg.l_max)[len(prompt_tokens(run.tokenizer, prompt)) - 1 :])
    return torch.cat(nats).mean()


@needs("trl")
def test_trl_trains_on_our_loss(run, tmp_path):
    export(run, tmp_path / "exported")
    parameters = list(run.model.requires_grad_().parameters())
    loss = loss_of(run, PAIRS)
    gradients = torch.autograd.grad(loss, parameters, materialize_grads=True)
    run.model.requires_grad_(False)
    chats = [(f"User: {prompt}\nAssistant:", response) for prompt, response in PAIRS]
    ours = {
        "pairs": PAIRS,
        "example": re.search("```python\n(from datasets.*?)```", MANUAL.read_text(), re.S)[1],
        "loss": loss.item(),
        "grad_norm": torch.nn.utils.get_total_norm(gradients).item(),
        "text_loss": loss_of(run, [("", prompt + response) for prompt, response in PAIRS]).item(),
        "chat_loss": loss_of(run, chats).item(),
    }
    (tmp_path / "ours.json").write_text(json.dumps(ours))
    checks = shutil.copy(Path(__file__).with_name("exported_trl_checks.py"), tmp_path)
    run_without_project(tmp_path, "pytest", "-q", "--tb=short", checks)
