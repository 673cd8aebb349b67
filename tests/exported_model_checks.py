"""Checks of an exported folder. test_export.py runs a copy of them in a process that cannot import the project."""

import importlib
import pickle
import re
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

FOLDER = str(Path(__file__).parent / "model")
OURS = torch.load(Path(__file__).parent / "ours.pt")


def load(folder=FOLDER, **options):
    return AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True, **options)


@pytest.fixture(scope="module")
def model():
    return load()


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(FOLDER, trust_remote_code=True)


def assert_close(logits, expected):
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=1e-4)


def our_loss():
    logits = torch.cat([logits[:-1] for logits in OURS["logits"][3]])
    targets = [token for row in OURS["tokens"].values() for token in row[1:]]
    return torch.nn.functional.cross_entropy(logits, torch.tensor(targets))


@pytest.mark.parametrize("name", ["train_elt", "eltkit"])
def test_the_project_is_out_of_reach(name):
    with pytest.raises(ImportError):
        importlib.import_module(name)


def test_tokens_are_ours_and_decode_to_the_text(tokenizer):
    for text, tokens in OURS["tokens"].items():
        assert tokenizer(text).input_ids == tokens
        assert tokenizer.encode(text, add_special_tokens=False) == tokens[1:]
        assert tokenizer.decode(tokens, skip_special_tokens=True) == text
        assert tokenizer.decode(tokens) == "<s>" + text
    assert tokenizer("<s>", split_special_tokens=False).input_ids == [tokenizer.bos_token_id] * 2
    assert pickle.loads(pickle.dumps(tokenizer))(text).input_ids == tokens


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("loops", [1, 2, 3])
def test_logits_of_a_padded_batch_are_ours(model, tokenizer, side, loops):
    batch = tokenizer(list(OURS["tokens"]), padding=True, padding_side=side, return_tensors="pt")
    with torch.no_grad():
        logits = model(**batch, L=loops).logits
    for row, real, expected in zip(logits, batch.attention_mask.bool(), OURS["logits"][loops], strict=True):
        assert_close(row[real], expected)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("pad_label", [-100, 0])
@pytest.mark.parametrize("use_cache", [True, False])
def test_the_loss_of_a_padded_batch_is_ours(model, tokenizer, side, pad_label, use_cache):
    batch = tokenizer(list(OURS["tokens"]), padding=True, padding_side=side, return_tensors="pt")
    labels = batch.input_ids.masked_fill(batch.attention_mask == 0, pad_label)
    assert_close(model(**batch, labels=labels, use_cache=use_cache).loss, our_loss())


def test_packed_texts_do_not_see_one_another(model):
    tokens = torch.tensor([sum(OURS["tokens"].values(), [])])
    places = torch.cat([torch.arange(len(row)) for row in OURS["tokens"].values()])[None]
    output = model(tokens, position_ids=places, labels=tokens)
    assert_close(output.logits[0], torch.cat(OURS["logits"][3]))
    assert_close(output.loss, our_loss())


def test_a_second_bos_costs_nothing_and_changes_nothing(model):
    row = [*OURS["tokens"].values()][0]
    logits = model(torch.tensor([row[:1] + row])).logits[0]
    assert logits[0].softmax(-1)[row[0]] == 1
    assert_close(logits[1:], OURS["logits"][3][0])


def test_the_eos_is_a_token_within_a_text(tokenizer):
    text, row = next(iter(OURS["tokens"].items()))
    assert tokenizer((text + tokenizer.eos_token) * 2).input_ids == row + row + [tokenizer.eos_token_id]
    assert tokenizer.eos_token_id == row[0]


def test_the_default_depth_is_l_max_or_what_loading_names(model):
    tokens = torch.tensor([*OURS["tokens"].values()][:1])
    assert_close(model(tokens).logits[0], OURS["logits"][3][0])
    assert_close(load(L=1)(tokens).logits[0], OURS["logits"][1][0])


@pytest.mark.parametrize("use_cache", [True, False])
def test_generate_continues_a_padded_batch_as_we_do(model, tokenizer, use_cache):
    batch = tokenizer(list(OURS["tokens"]), padding=True, return_tensors="pt")
    output = model.generate(**batch, max_new_tokens=6, L=2, use_cache=use_cache, eos_token_id=-1)
    assert output[:, -6:].tolist() == OURS["greedy"]


def test_beams_are_the_same_with_and_without_the_cache(model, tokenizer):
    batch = tokenizer(list(OURS["tokens"])[:2], padding=True, return_tensors="pt")
    beams = [model.generate(**batch, max_new_tokens=5, num_beams=3, L=1, use_cache=use) for use in (True, False)]
    assert torch.equal(*beams)


def test_a_cache_can_be_carried_by_hand(model):
    tokens = torch.tensor([*OURS["tokens"].values()][:1])
    cache = model(tokens[:, :5], L=2, use_cache=True).past_key_values
    with pytest.raises(ValueError, match="L=1"):
        model(tokens[:, 5:], past_key_values=cache, L=1)
    assert_close(model(tokens[:, 5:], past_key_values=cache).logits[0], OURS["logits"][2][0][5:])


def test_a_padded_loss_has_the_gradients_of_the_plain_one(model):
    tokens, results = torch.tensor([*OURS["tokens"].values()][:1]), []
    for pad in (0, 3):
        padded = torch.nn.functional.pad(tokens, (pad, 0))
        places = torch.arange(padded.size(1))[None]
        loss = model(padded, (places >= pad).long(), padded.masked_fill(places <= pad, -100)).loss
        assert_close(loss, torch.nn.functional.cross_entropy(OURS["logits"][3][0][:-1], tokens[0, 1:]))
        results.append(torch.autograd.grad(loss, list(model.parameters())))
    assert_close(*results)


def test_what_cannot_work_is_refused(model):
    tokens = torch.tensor([[1, 5, 6]])
    for problem, options in [
        ("L=0", {"L": 0}),
        ("pad on the left", {"attention_mask": torch.tensor([[1, 0, 1]])}),
        ("not supported", {"output_hidden_states": True}),
    ]:
        with pytest.raises(ValueError, match=problem):
            model(tokens, **options)


def test_half_precision_is_near(tokenizer):
    batch = tokenizer(list(OURS["tokens"]), padding=True, return_tensors="pt")
    logits, expected = load(dtype=torch.bfloat16)(**batch).logits[0, -3:], OURS["logits"][3][0][-3:]
    assert (logits - expected).norm() < 0.2 * expected.norm()


def test_it_can_be_saved_and_loaded_again(model, tokenizer, tmp_path):
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    again = AutoTokenizer.from_pretrained(tmp_path, trust_remote_code=True)
    assert (len(again), again.eos_token, again.eos_token_id) == (400, tokenizer.eos_token, tokenizer.bos_token_id)
    batch = again(list(OURS["tokens"])[0], return_tensors="pt")
    assert_close(load(tmp_path)(**batch).logits[0], OURS["logits"][3][0])


def test_the_example_on_the_card_runs(capsys):
    exec(re.search("```python\n(.*?)```", Path(FOLDER, "README.md").read_text(), re.S)[1], {"DIR": FOLDER})
    assert capsys.readouterr().out.startswith("The")
