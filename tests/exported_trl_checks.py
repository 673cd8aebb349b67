"""Checks under trl. test_export_tools.py runs a copy of them in a process that cannot import the project."""

import json
from pathlib import Path

import pytest
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import SFTConfig, SFTTrainer

OURS = json.loads(Path("ours.json").read_text())
COMPLETIONS = [{"prompt": prompt, "completion": response} for prompt, response in OURS["pairs"]]
TEXTS = [{"text": prompt + response} for prompt, response in OURS["pairs"]]
CHATS = [
    {"prompt": [{"role": "user", "content": prompt}], "completion": [{"role": "assistant", "content": response}]}
    for prompt, response in OURS["pairs"]
]


def train(rows, **options):
    settings = dict(trust_remote_code=True, use_cpu=True, bf16=False, max_steps=1, logging_steps=1, save_strategy="no")
    trainer = SFTTrainer(
        "exported", SFTConfig("tuned", disable_tqdm=True, **settings | options), train_dataset=Dataset.from_list(rows)
    )
    trainer.train()
    return trainer


@pytest.mark.parametrize("options", [{}, {"packing": True}, {"padding_free": True, "max_length": None}])
def test_the_first_step_has_our_loss_and_gradient(options):
    step = train(COMPLETIONS, **options).state.log_history[0]
    assert (step["loss"], step["grad_norm"]) == pytest.approx((OURS["loss"], OURS["grad_norm"]), rel=1e-3)


@pytest.mark.parametrize(("rows", "name"), [(TEXTS, "text_loss"), (CHATS, "chat_loss")])
def test_texts_and_chats_have_our_loss(rows, name):
    assert train(rows).state.log_history[0]["loss"] == pytest.approx(OURS[name], rel=1e-3)


def test_mixed_precision_is_near():
    assert train(COMPLETIONS, bf16=True).state.log_history[0]["loss"] == pytest.approx(OURS["loss"], rel=0.03)


def test_the_saved_model_recites_and_stops():
    train(COMPLETIONS[:1], max_steps=40, learning_rate=0.03).save_model("recites")
    tokenizer = AutoTokenizer.from_pretrained("recites", trust_remote_code=True)
    model = AutoModelForCausalLM.from_pretrained("recites", trust_remote_code=True)
    output = model.generate(**tokenizer(COMPLETIONS[0]["prompt"], return_tensors="pt"), max_new_tokens=20)
    assert tokenizer.decode(output[0]) == f"<s>{TEXTS[0]['text']}<s>"


def test_the_example_in_the_manual_runs():
    Path("pairs.jsonl").write_text("\n".join(map(json.dumps, COMPLETIONS)))
    exec(OURS["example"], {})
    assert AutoModelForCausalLM.from_pretrained("tuned", trust_remote_code=True).config.model_type == "elt"
