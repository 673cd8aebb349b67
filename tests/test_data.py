"""Byte counts, shards, and the order of training rows."""

import io
import random
import shutil

import numpy as np
import pytest
import sentencepiece as spm
import torch
from support import tiny_config, write_shard

import train_elt as elt

SENTENCES = ["a cat sat on the mat", "the cat ate a rat", "that hat is the cat's"] * 5
CPU = torch.device("cpu")


def foreign_tokenizer(sentences=SENTENCES, **options):
    model = io.BytesIO()
    spm.SentencePieceTrainer.train(
        sentence_iterator=iter(sentences), model_writer=model, model_type="bpe", vocab_size=300, byte_fallback=True,
        hard_vocab_limit=False, num_threads=1, minloglevel=2, **options,
    )  # fmt: skip
    return elt.Tokenizer(model.getvalue())


@pytest.fixture(scope="module")
def lossless():
    return elt.train_tokenizer(SENTENCES, 300)


@pytest.fixture(scope="module", params=["lossless", "challenge", "dummy prefix"])
def tokenizer(request, lossless):
    return lossless if request.param == "lossless" else foreign_tokenizer(add_dummy_prefix=request.param != "challenge")


@pytest.fixture
def folder(tmp_path, data):
    return shutil.copytree(data, tmp_path / "data")


def text_bytes(tokenizer, *documents):
    return tokenizer.byte_counts(tokenizer.stream(documents)).sum()


def load(folder, **fields):
    corpus = elt.load_corpus(tiny_config(**dict(data_path=str(folder), vocab_size=0) | fields))
    return corpus, corpus.hashes()


@pytest.mark.parametrize("text, size", [("a cat", 5), ("é", 2), ("a t", 3), ("the é 猫", 10), ("", 0)])
def test_bytes_are_those_of_the_text(tokenizer, text, size):
    assert text_bytes(tokenizer, text) == size
    assert text_bytes(tokenizer, "the cat", text, text) == 7 + 2 * size


def test_the_challenges_rule_drops_a_space_after_a_boundary():
    tokenizer = foreign_tokenizer(add_dummy_prefix=False)
    cat = tokenizer.processor.piece_to_id("▁cat")
    assert tokenizer.byte_counts(np.array([1, cat, cat, 1, cat])).tolist() == [3, 4, 0, 3]


def test_a_tokenizer_with_no_lone_space_is_refused():
    with pytest.raises(elt.UserError, match="lone space"):
        foreign_tokenizer(["acatsatonthemat"] * 5, add_dummy_prefix=False)


@pytest.mark.parametrize("seed", range(3))
def test_our_tokenizer_keeps_any_text(lossless, seed):
    rng = random.Random(seed)
    parts = [
        " ",
        "  ",
        "\n",
        "\r\n",
        "\t",
        "\0",
        "▁",
        "\ufeff",
        "\ufffd",
        "ﬁ",
        "é",
        "e\u0301",
        "😀",
        "<s>",
        "<0x41>",
        "cat",
    ]
    documents = ["".join(rng.choices(parts, k=rng.randrange(30))) for _ in range(50)]
    whole = "".join(documents).encode()
    assert lossless.decode(lossless.stream(documents)) == whole
    assert text_bytes(lossless, *documents) == len(whole)


@pytest.mark.parametrize("documents", [["hi"], ["nospaces"], ["the cat sat " * 500] * 2])
def test_a_tiny_corpus_and_one_of_long_lines_both_train(documents):
    tokenizer = elt.train_tokenizer(documents, 1024)
    assert text_bytes(tokenizer, "a t") == 3
    assert len(tokenizer.encode(documents)[0]) < len(documents[0])


def test_a_vocabulary_smaller_than_the_bytes_gets_a_message():
    with pytest.raises(elt.UserError, match="100 tokens.*raise the size"):
        elt.train_tokenizer(SENTENCES, 100)


def test_the_demo_corpus_is_split_by_document_and_counted_exactly():
    train, val = elt.demo_documents(200_000)
    assert val and len({*train, *val}) == len(train) + len(val)
    corpus = elt.load_corpus(tiny_config(demo_bytes=200_000))
    assert corpus.tokenizer.byte_counts(corpus.val.read(0, len(corpus.val))).sum() == len("".join(val).encode())
    assert corpus.hashes() == elt.load_corpus(tiny_config(demo_bytes=200_000)).hashes()


@pytest.mark.parametrize(
    "damage, cause",
    [
        (lambda data: data[:-2], "truncated"),
        (lambda data: data[:-1], "truncated"),
        (lambda data: data + b"\0\0", "truncated or damaged"),
        (lambda data: data[:8], "foreign"),
        (lambda data: b"", "foreign"),
        (lambda data: b"<html>" + data[6:], "foreign"),
        (lambda data: data[:4] + b"\7" + data[5:], "foreign"),
        (lambda data: data[:-2] + b"\xff\xff", "token 65535, outside a vocabulary"),
    ],
)
@pytest.mark.parametrize("name", ["demo_train_000001.bin", "demo_val_000000.bin"])
def test_a_bad_shard_is_refused_by_name(folder, name, damage, cause):
    (folder / name).write_bytes(damage((folder / name).read_bytes()))
    with pytest.raises(elt.UserError, match=f"{name}.*{cause}"):
        load(folder)


@pytest.mark.parametrize(
    "missing, cause", [("*_val_*", r"no \*_val_"), ("*_train_*", r"no \*_train_"), ("*.model", "set TOKENIZER_PATH")]
)
def test_missing_files_are_named(folder, missing, cause):
    for path in folder.glob(missing):
        path.unlink()
    with pytest.raises(elt.UserError, match=cause):
        load(folder)


def test_named_data_that_is_missing_never_becomes_the_demo(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(elt.UserError, match="DATA_PATH=nowhere"):
        load("nowhere")
    with pytest.raises(elt.UserError, match="make data VOCAB_SIZE=8192"):
        elt.load_corpus(elt.load_config({"PRESET": "golf"}))


def test_two_tokenizers_are_ambiguous_until_one_is_named(folder, lossless):
    (folder / "other.model").write_bytes(lossless.proto)
    with pytest.raises(elt.UserError, match="2 .*set TOKENIZER_PATH"):
        load(folder)
    assert load(folder, tokenizer_path=str(folder / "tokenizer.model"))[0].tokenizer.size == 400


@pytest.mark.parametrize("content", [b"", b'{"model": "a tokenizer.json"}'])
def test_a_file_that_is_no_tokenizer_is_named(folder, content):
    (folder / "tokenizer.model").write_bytes(content)
    with pytest.raises(elt.UserError, match="tokenizer.model is no SentencePiece model"):
        load(folder)


def test_a_shard_cannot_be_in_both_splits(folder):
    write_shard(folder / "my_train_and_val_0.bin", [1, 5])
    with pytest.raises(elt.UserError, match="both training and validation"):
        load(folder)


def test_the_challenges_layout_needs_no_paths(tmp_path, data, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shards = shutil.copytree(data, tmp_path / "data/datasets/fineweb10B_sp400")
    (tmp_path / "data/tokenizers").mkdir()
    (shards / "tokenizer.model").rename("data/tokenizers/fineweb_400_bpe.model")
    assert elt.load_corpus(elt.load_config({"VOCAB_SIZE": "400"})).hashes() == load(data)[1]
    assert load(shards)[1] == load(data)[1]


def test_one_changed_token_changes_its_splits_hash_alone(folder, data):
    tokens = np.array(elt.open_shard(folder / "demo_train_000001.bin"))
    tokens[-1] ^= 1
    write_shard(folder / "demo_train_000001.bin", tokens)
    old, new = load(data)[1], load(folder)[1]
    assert [name for name in old if old[name] != new[name]] == ["train"]


@pytest.mark.parametrize("seed", range(3))
def test_shards_read_as_one_sequence(tmp_path, seed):
    rng, tokens = np.random.default_rng(seed), np.arange(60)
    shards = {}
    for number, part in enumerate(np.split(tokens, sorted([0, 60, 30, 30, *rng.integers(60, size=5)]))):
        write_shard(tmp_path / str(number), part)
        shards[number] = elt.open_shard(tmp_path / str(number))
    stream = elt.Stream(shards)
    assert len(stream) == 60
    for start, stop in [(0, 60), *(sorted(rng.choice(61, 2, replace=False)) for _ in range(100))]:
        assert stream.read(start, stop).tolist() == tokens[start:stop].tolist()


@pytest.mark.parametrize("tokens", [9, 10, 17, 18, 25, 26, 1000])
def test_rows_are_real_text_and_an_epoch_repeats_no_target(tokens):
    stream = elt.Stream(dict(a=np.arange(5), b=np.arange(5, tokens)))
    count = len(elt.epoch_starts(3, 0, tokens, 8))
    for epoch in elt.read_rows(stream, 3, 8, range(6 * count), CPU).split(count):
        assert (epoch.diff() == 1).all() and epoch.shape == (count, 9)
        assert len(epoch[:, 1:].unique()) == 8 * count >= tokens - 2 * 8


def test_a_row_follows_from_the_seed_and_its_number_alone():
    stream = elt.Stream(dict(a=np.arange(1000)))
    rows = elt.read_rows(stream, 3, 8, range(400), CPU)
    assert torch.equal(elt.read_rows(stream, 3, 8, [399, 2, 200], CPU), rows[[399, 2, 200]])
    assert not torch.equal(elt.read_rows(stream, 4, 8, range(400), CPU), rows)
    assert len(rows.unique(dim=0)) > 1000 / 8, "every epoch cut the text at the same places"
