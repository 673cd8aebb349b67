"""Tiny random Llamas and Qwens, and adapters in which every parameter matters."""

import pytest
import torch

pytest.importorskip("transformers")
pytest.importorskip("webencodings")

import transformers
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from eltkit.pretrained import open_base
from eltkit.pretrained.folder import result_files

TEMPLATE = "{% for m in messages %}<{{ m.role[0] }}>{{ m.content }}</s>{% endfor %}<a>"
# As in Llama 3, the template writes the BOS, and a turn ends with another token than EOS.
TURNS = """<s>{% for m in messages %}<{{ m.role[0] }}>
{%- if loop.last and m.role == 'assistant' %}{{ 'LEAD' }}{% endif %}{{ m.content | trim }}<eot>{% endfor %}
{%- if add_generation_prompt %}<a>{{ 'CUE' }}{% endif %}"""
TEXT = "The cat sat on 12345 mats, and it's\n\n  not there: 67 89. Ünïcode 日本!"
SIZES = dict(
    vocab_size=320, hidden_size=32, intermediate_size=64, num_hidden_layers=4, num_attention_heads=4,
    num_key_value_heads=2, max_position_embeddings=128, bos_token_id=0, eos_token_id=0,
)  # fmt: skip
LLAMA3_ROPE = dict(
    rope_type="llama3", rope_theta=500.0, factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0,
    original_max_position_embeddings=16,
)  # fmt: skip
KINDS = {
    "llama": dict(tie_word_embeddings=True, rope_parameters=LLAMA3_ROPE),
    "qwen2": {},  # its queries, keys and values have biases
    "qwen3": dict(head_dim=16, tie_word_embeddings=True),
}


def tiny_tokenizer(template=None, words=None):
    """Byte-level BPE. `words` is the expression that splits a text, and GPT-2's by default."""
    tokenizer = Tokenizer(models.BPE())
    steps = [pre_tokenizers.Split(Regex(words), "isolated")] if words else []
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not words)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*steps, as_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=300, special_tokens=["</s>"], initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator([TEXT], trainer)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="</s>", chat_template=template)


def turns_tokenizer(lead="", cue=""):
    tokenizer = tiny_tokenizer(TURNS.replace("LEAD", lead).replace("CUE", cue))
    tokenizer.add_special_tokens({"bos_token": "<s>", "extra_special_tokens": ["<eot>"]})
    opening = [("<s>", tokenizer.bos_token_id)]
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=opening)
    return tokenizer


def save_base(folder, kind="llama", tokenizer=None, seed=0, **settings):
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(kind, **(SIZES | KINDS.get(kind, {}) | settings))
    model = transformers.AutoModelForCausalLM.from_config(config).requires_grad_(False)
    for parameter in model.parameters():
        parameter.add_(torch.randn_like(parameter) * 0.15)
    model.save_pretrained(folder)
    (tokenizer or tiny_tokenizer()).save_pretrained(folder)
    return str(folder)


def stirred(base, **options):
    adapted = open_base(base, loops=3, rank=4, **options)
    adapted.model.raise_level(0.2, 1)
    for parameter in adapted.model.parameters():
        parameter.add_(torch.randn_like(parameter) * 0.2)
    return adapted


def save_result(folder, adapted):
    folder.mkdir()
    for name, data in result_files(adapted.model, adapted.design).items():
        (folder / name).write_bytes(data)
    return folder


def logits_of(model, tokens, loops=0):
    tokens = torch.as_tensor(tokens).view(1, -1)
    return model.logits(model(tokens, loops))[0]
