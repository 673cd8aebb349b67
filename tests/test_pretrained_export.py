"""A looped and adapted base in the hands of stock Transformers, peft and llama.cpp."""

import pytest
import torch
from pretrained_support import (
    TEMPLATE,
    TEXT,
    logits_of,
    save_base,
    save_result,
    stirred,
    tiny_tokenizer,
    transformers,
    turns_tokenizer,
)

pytest.importorskip("gguf")

import gguf
from test_llama_cpp import need_llama_cpp, their_tokens

from eltkit.bench.llama_cpp import call, reading, saved_predictions
from eltkit.cli import dispatch
from eltkit.export import merged
from eltkit.export.merged_gguf import SPLITTERS
from eltkit.sample import GREEDY, generate

TOKENS = torch.arange(5, 300, 17)
WORDS = {name: steps[0] for steps, name in SPLITTERS.items()}


def exported(tmp_path, adapted, name, *options):
    result = save_result(tmp_path / "result", adapted)
    assert dispatch(["export", str(result), str(tmp_path / name), *map(str, options)]) == 0
    return tmp_path / name


def assert_is_the_looped_model(theirs, model, loops):
    ours = logits_of(model, TOKENS, loops)
    torch.testing.assert_close(theirs(TOKENS[None]).logits[0], ours, atol=1e-4, rtol=1e-4)
    assert not ours.allclose(logits_of(model, TOKENS, loops + 1), atol=0.01)
    written = theirs.generate(TOKENS[None], max_new_tokens=5)[:, len(TOKENS) :]
    assert written.tolist() == generate(model, [TOKENS.tolist()], 5, loops=loops, sampling=GREEDY, stop=0)


@pytest.mark.parametrize(
    "kind, loops, settings",
    [("llama", 4, {"attention_bias": True, "mlp_bias": True}), ("qwen2", 2, {}), ("qwen3", 3, {})],
)
def test_a_merged_folder_is_a_stock_model(kind, loops, settings, tmp_path):
    adapted = stirred(save_base(tmp_path / "base", kind, tiny_tokenizer(TEMPLATE), **settings))
    folder = exported(tmp_path, adapted, "out", "--loops", loops)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder)
    assert (theirs.config.model_type, len(theirs.model.layers)) == (kind, 2 + 2 * loops)
    assert_is_the_looped_model(theirs, adapted.model, loops)
    assert transformers.AutoTokenizer.from_pretrained(folder).chat_template == TEMPLATE


def test_a_head_of_its_own_is_exported_though_the_config_calls_it_tied(tmp_path):
    base = save_base(tmp_path / "base", tie_word_embeddings=False)
    transformers.AutoConfig.from_pretrained(base, tie_word_embeddings=True).save_pretrained(base)
    adapted = stirred(base)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(exported(tmp_path, adapted, "out", "--loops", 2))
    assert_is_the_looped_model(theirs, adapted.model, 2)


def test_an_export_starts_and_ends_a_turn_as_training_did(tmp_path):
    tokenizer = turns_tokenizer()
    end = tokenizer.convert_tokens_to_ids("<eot>")
    result = save_result(
        tmp_path / "result", stirred(save_base(tmp_path / "base", "llama", tokenizer, eos_token_id=end))
    )
    for name in "merged", "model.gguf":
        assert dispatch(["export", str(result), str(tmp_path / name)]) == 0
    assert transformers.GenerationConfig.from_pretrained(tmp_path / "merged").eos_token_id == [0, end]
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "merged").encode("a") == tokenizer.encode("a")
    fields = gguf.GGUFReader(tmp_path / "model.gguf").fields
    names = "eos_token_id", "eot_token_id", "add_bos_token"
    assert [fields[f"tokenizer.ggml.{name}"].contents() for name in names] == [0, end, True]


@pytest.mark.parametrize("kind, options, loops", [("llama", [], 3), ("llama", ["--loops", 1], 1), ("qwen3", [], 1)])
def test_stock_peft_loads_the_adapter_as_its_card_says(kind, options, loops, tmp_path, capsys):
    pytest.importorskip("peft")
    adapted = stirred(save_base(tmp_path / "base", kind, eos_token_id=None), adapt=(1, 2) if loops > 1 else (0, 3))
    folder = exported(tmp_path, adapted, "out", "--format", "peft", *options)
    assert f"gives L = {loops}," in capsys.readouterr().out
    names = {"DIR": folder}
    exec((folder / "README.md").read_text().split("```")[1].removeprefix("python"), names)
    assert_is_the_looped_model(names["model"], adapted.model, loops)
    assert names["model"].generation_config.eos_token_id == [adapted.tokenizer.end]


@pytest.mark.parametrize(
    "options, cause",
    [
        ("--format peft --loops 2", "peft cannot repeat the layers of a qwen3 model"),
        ("--format gguf", "convert_hf_to_gguf.py"),
        ("--loops 300", "makes 602 layers"),
        ("--loops 2", "logits are off by"),
    ],
)
def test_a_refused_export_leaves_nothing(options, cause, tmp_path, capsys, monkeypatch):
    pytest.importorskip("peft")
    monkeypatch.setattr(merged, "BRANCH_ENDS", merged.BRANCH_ENDS[::-1])
    result = save_result(tmp_path / "result", stirred(save_base(tmp_path / "base", "qwen3", tiny_tokenizer(words="a"))))
    assert dispatch(["export", str(result), str(tmp_path / "out"), *options.split()]) == 1
    assert cause in capsys.readouterr().err
    assert sorted(path.name for path in tmp_path.iterdir()) == ["base", "result"]


@pytest.mark.slow
@pytest.mark.parametrize("kind, words", [("llama", "llama-bpe"), ("qwen2", "qwen2"), ("qwen3", None)])
def test_llama_cpp_gives_our_tokens_and_predictions(kind, words, tmp_path):
    need_llama_cpp()
    adapted = stirred(save_base(tmp_path / "base", kind, tiny_tokenizer(words=WORDS.get(words))))
    file = exported(tmp_path, adapted, "model.gguf", "--loops", 2)
    [tokens] = adapted.tokenizer.encode([TEXT * 8])
    assert their_tokens(file, TEXT * 8) == tokens
    saved = tmp_path / "logits"
    call("llama-perplexity", "-m", file, *reading(tmp_path / "text.txt", 64, 1), "--save-all-logits", saved)
    theirs = next(saved_predictions(saved))

    def divergence(loops):
        ours = logits_of(adapted.model, tokens[:63], loops)[32:].log_softmax(-1)
        return (ours.exp() * (ours - theirs)).sum(-1).mean()

    assert divergence(2) < 2e-4 < divergence(3) / 10
