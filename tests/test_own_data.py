"""Data that would give a flattering score is refused, and data that people really have is not."""

import io
import resource
import shutil

import numpy as np
import pytest
import sentencepiece as spm
from harness import read_json, run_forked, run_small, small_env
from support import write_shard

import train_elt as elt


@pytest.fixture(scope="module")
def documents():
    return elt.demo_documents(200_000)


def folder_of(path, tokenizer, documents):
    """Shards with no tokenizer beside them, as another tool would leave them."""
    path.mkdir()
    for split, texts in zip(("train", "val"), documents, strict=True):
        write_shard(path / f"text_{split}_0.bin", tokenizer.stream(texts))
    return path


def prepared(folder, **knobs):
    return elt.prepare(small_env(folder / "run", folder, **knobs), elt.World())


def stock_tokenizer(texts, **options):
    """As SentencePiece trains it by default: it normalises, adds a space in front, and has no byte fallback."""
    model = io.BytesIO()
    lines = (line for text in texts for line in text.splitlines())
    spm.SentencePieceTrainer.train(
        sentence_iterator=lines, model_writer=model, minloglevel=2, vocab_size=500, **options
    )
    return elt.Tokenizer(model.getvalue())


def test_a_copy_of_a_training_shard_is_no_validation_split(tmp_path, data):
    folder = shutil.copytree(data, tmp_path / "data")
    shutil.copy(folder / "demo_train_000001.bin", folder / "demo_val_000000.bin")
    with pytest.raises(elt.UserError, match="tokens as .*demo_train_000001.bin, so it would be trained on"):
        prepared(folder)
    prepared(folder, VAL_SPLIT="train")


@pytest.mark.parametrize("size", [400, 1000], ids=["the same size", "a larger one"])
def test_shards_are_refused_under_another_tokenizer(size, tmp_path, data, documents):
    folder = folder_of(tmp_path / "data", elt.read_tokenizer(data / "tokenizer.model"), documents)
    (tmp_path / "other.model").write_bytes(elt.train_tokenizer(documents[0][1::3], size).proto)
    prepared(folder, TOKENIZER_PATH=data / "tokenizer.model")
    with pytest.raises(elt.UserError, match="not made by this tokenizer"):
        prepared(folder, TOKENIZER_PATH=tmp_path / "other.model")


@pytest.mark.parametrize("kind", ["bpe", "unigram"])
def test_shards_of_a_normalising_tokenizer_pass(kind, tmp_path, documents):
    tokenizer = stock_tokenizer(documents[0], model_type=kind, byte_fallback=True)
    folder = folder_of(tmp_path / "data", tokenizer, documents)
    (folder / "their.model").write_bytes(tokenizer.proto)
    assert prepared(folder)[0].vocab_size == 500


def test_text_that_became_unk_gets_no_score(tmp_path, documents):
    tokenizer = stock_tokenizer(documents[0], model_type="bpe")
    folder = folder_of(tmp_path / "data", tokenizer, (documents[0], ["return 漢字"]))
    (folder / "their.model").write_bytes(tokenizer.proto)
    with pytest.raises(elt.UserError, match="tokens are UNK"):
        prepared(folder)


def test_an_artifact_on_another_tokenizers_shards_is_told_to_encode_them_again(tmp_path, tiny_run, documents):
    tokenizer = elt.train_tokenizer(documents[0][1::3], 400)
    folder = folder_of(tmp_path / "data", tokenizer, documents)
    (folder / "their.model").write_bytes(tokenizer.proto)
    for named in folder / "their.model", tiny_run / "tokenizer.model":
        env = dict(ARTIFACT=str(tiny_run / "model.elt"), DATA_PATH=str(folder), TOKENIZER_PATH=str(named))
        with pytest.raises(elt.UserError, match="elt prepare FILE --tokenizer"):
            elt.prepare(env, elt.World())


def test_gpt2_shards_are_named_as_such(tmp_path):
    for split in "train", "val":
        write_shard(tmp_path / f"fineweb_{split}_000000.bin", [50256, 464, 3290, 13] * 50)
    with pytest.raises(elt.UserError, match="GPT-2's tokens.*elt prepare"):
        prepared(tmp_path)


def allow_few_files():
    resource.setrlimit(resource.RLIMIT_NOFILE, (100, 100))


def test_more_shards_than_open_files(tmp_path, data):
    folder = shutil.copytree(data, tmp_path / "data")
    for number, part in enumerate(np.array_split(np.asarray(elt.open_shard(data / "demo_train_000000.bin")), 150)):
        write_shard(folder / f"more_train_{number}.bin", part)
    ends, printed = run_forked(tmp_path / "run", folder, setup=allow_few_files)
    assert ends == [0], printed


def test_own_data_under_data_datasets_does_not_ask_for_fineweb(tmp_path, data, monkeypatch):
    shutil.copytree(data, tmp_path / "data/datasets/mine")
    monkeypatch.chdir(tmp_path)
    assert elt.load_config({}).preset == "demo"


def test_val_split_train_scores_documents_that_no_step_sees(tmp_path, data):
    whole = prepared(data)[1].train
    cut = prepared(data, VAL_SPLIT="train")[1]
    joined = np.concatenate([cut.train.read(0, len(cut.train)), cut.val.read(0, len(cut.val))])
    assert np.array_equal(joined, whole.read(0, len(whole))) and joined[len(cut.train)] == cut.tokenizer.bos_id
    trained = run_small(tmp_path / "run", data, VAL_SPLIT="train")
    scored = run_small(tmp_path / "again", data, VAL_SPLIT="train", ARTIFACT=tmp_path / "run/model.elt")
    assert scored["val_bpb"] == trained["val_bpb"]
    assert read_json(tmp_path / "run/result.json")["val_split"] == "train"


def test_every_tokenizer_holds_out_the_same_documents(documents):
    texts = set()
    for size in 400, 900:
        tokenizer = elt.train_tokenizer(documents[0][::3], size)
        _, held = elt.Stream({"all": tokenizer.stream(documents[0])}).hold_out(2**20, tokenizer)
        texts.add(tokenizer.decode(held.read(0, len(held))))
    assert len(texts) == 1
