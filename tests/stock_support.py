"""What the tests of unrolled exports share: a model that Qwen3 can express, tokenizers, and awkward text."""

import dataclasses
import functools
import io

import sentencepiece as spm
from support import random_model

import train_elt as elt
from eltkit.runs import open_run

STOCK_KNOBS = dict(gated_mlp=True, shared_query_gain=True, rope_dims=0, reinject=False)
AWKWARD_TEXTS = [
    "def f(x):\n\treturn  x + 1234567.890e-3\r\n",
    "",
    " ",
    " opens with a space, and ends with two  ",
    "".join(" " * count + "x" for count in range(20)),
    "=" * 37 + "-" * 21 + "..." * 5 + "sssssss",
    "\n\n\n",
    "naïve ﬁ Ａ ① x² e\u0301 \u00a0\u200b\ufeff 日本語 👩‍👩‍👧 \U0010ffff",
    "a\0b\x01\x7f\\n",
    "<s> </s><unk><pad> <0x41> <|endoftext|>",
    "McDonald's USA \ue001\ue004I",
]
# Those of the challenge's tokenizers, and SentencePiece's own.
CHALLENGE_OPTIONS = dict(add_dummy_prefix=False, pad_id=0, unk_id=3)
DEFAULT_OPTIONS = {}
PREFIX_OPTIONS = dict(normalization_rule_name="identity", remove_extra_whitespaces=False)


@functools.cache
def sample_lines():
    return "".join(elt.demo_documents(100_000)[0]).splitlines()[:600]


def foreign_tokenizer(**options):
    model = io.BytesIO()
    options = dict(model_type="bpe", vocab_size=400, byte_fallback=True, num_threads=1, minloglevel=2) | options
    spm.SentencePieceTrainer.train(sentence_iterator=iter(sample_lines()), model_writer=model, **options)
    return elt.Tokenizer(model.getvalue())


def stock_run(folder, tokenizer=None, **fields):
    """A run whose model has a prelude, a core of two layers and a coda, and in which every parameter matters."""
    run = open_run(folder)
    tokenizer = tokenizer or run.tokenizer
    shape = dict(vocab_size=tokenizer.size, num_layers=4, loop_end=2, l_max=4, attn_window=24, head_gain=True)
    model = random_model(**STOCK_KNOBS | shape | fields)
    return dataclasses.replace(run, model=model, tokenizer=tokenizer)
