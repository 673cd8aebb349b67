import bz2
import gzip
import io
import json
import lzma
import random

import numpy as np
import pytest
import sentencepiece as spm
import zstandard
from support import run_tiny, tiny_config

import train_elt as elt
from eltkit.cli import dispatch
from eltkit.prepare import documents, shards

pytest.importorskip("tqdm")

WORDS = ["the", "loop", "runs", "twice", "over", "a", "small", "café", "naïve", "model", "and", "1024", "bytes", "of"]
AWKWARD = [
    "a literal \u2581 mark, \u2581\u2581 two, and one at the end \u2581",
    "  spaces   around\tand\r\nbreaks\u2028of\x85every\rkind \n\n",
    "<s> </s> <unk> <0x41> \u2585 \x00 \ufeff \ufffd",
    "Привет, мир. مرحبا بالعالم. नमस्ते दुनिया. 你好世界 👩‍👩‍👧 ｆｕｌｌ ﬁ e\u0301",
]


def prose(seed, words=60):
    return " ".join(random.Random(seed).choices(WORDS, k=words))


TEXTS = [prose(seed) for seed in range(60)] + AWKWARD
CLEAN = "".join(json.dumps({"id": i, "text": text}, ensure_ascii=False) + "\n" for i, text in enumerate(TEXTS)).encode()


def json_lines(texts):
    return "".join(json.dumps({"text": text}) + "\n" for text in texts).encode()


def zstd(data):
    return zstandard.ZstdCompressor().compress(data)


def parquet(**columns):
    pyarrow, writer = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    writer.write_table(pyarrow.table(columns), buffer := io.BytesIO(), row_group_size=25)
    return buffer.getvalue()


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.suffix != ".json"}


def read_back(folder):
    """Each split's documents, by way of the run's own loader."""
    corpus = elt.load_corpus(tiny_config(data_path=str(folder), vocab_size=0))

    def texts(stream):
        tokens = stream.read(0, len(stream))
        parts = np.split(tokens, np.flatnonzero(tokens == corpus.tokenizer.bos_id))
        assert len(parts[0]) == 0
        return [corpus.tokenizer.decode(part.tolist()).decode() for part in parts[1:]]

    return texts(corpus.train), texts(corpus.val)


def command(folder, files, options):
    """Write {name: bytes} under a folder, and return the command that prepares their top-level paths."""
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    paths = dict.fromkeys(str(folder / name.split("/")[0]) for name in files)
    return ["prepare", *paths, "--out", str(folder / "out"), *map(str, options)]


def prepare(folder, files, *options):
    assert dispatch(command(folder, files, options)) == 0
    return folder / "out"


@pytest.fixture
def refusal(tmp_path, capsys):
    def refuse(files, *options):
        assert dispatch(command(tmp_path, files, options)) == 1
        assert not (tmp_path / "out").exists()
        return capsys.readouterr().err.splitlines()[-1].replace(f"{tmp_path}/", "")

    return refuse


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return prepare(tmp_path_factory.mktemp("clean"), {"a.jsonl": CLEAN})


# ---- What comes out ----


def test_every_document_comes_back_exactly_and_in_order(clean):
    train, val = read_back(clean)
    assert train == [text for text in TEXTS if text not in val]
    assert val == [text for text in TEXTS if text not in train]
    assert 0.05 <= len("".join(val).encode()) / len("".join(TEXTS).encode()) < 0.08


def test_the_folder_is_all_that_a_run_needs_and_val_bytes_is_the_texts_length(tmp_path):
    out = prepare(tmp_path, {"a.jsonl": json_lines(" ".join([text, *AWKWARD]) for text in TEXTS)})
    result = run_tiny(tmp_path / "run", out, ITERATIONS=2, PPM_ENABLED=0, VOCAB_SIZE=0)
    size = len("".join(read_back(out)[1]).encode())
    summary = json.loads((out / "prepare.json").read_text())["val"]
    assert result["val_bytes"] == summary["text_bytes"] == summary["scored_bytes"] == size
    assert result["val_tokens"] == summary["tokens"] - 1


def test_a_document_that_occurs_twice_lands_in_one_split(tmp_path, clean):
    out = prepare(tmp_path, {"a.jsonl": CLEAN, "b.jsonl": json_lines([*TEXTS[::-1], "", " \n", None])})
    summary = json.loads((out / "prepare.json").read_text())
    assert (summary["duplicates"], summary["empty"]) == (len(TEXTS), 3)
    assert contents(out) == contents(clean)


def test_the_split_and_the_tokenizer_do_not_depend_on_the_order_of_documents(tmp_path, clean):
    out = prepare(tmp_path, {"a.jsonl": json_lines(TEXTS[::-1])})
    assert read_back(out)[1] == read_back(clean)[1][::-1]
    assert contents(out)["tokenizer.model"] == contents(clean)["tokenizer.model"]


def test_training_shards_are_full_but_for_the_last(tmp_path, clean):
    out = prepare(tmp_path, {"a.jsonl": CLEAN}, "--shard-tokens", 1000)
    *full, last = (len(elt.open_shard(path)) for path in sorted(out.glob("*_train_*.bin")))
    assert set(full) == {1000} and 0 < last <= 1000
    assert read_back(out) == read_back(clean)


def test_val_fraction_sets_the_share_held_out(tmp_path):
    val = read_back(prepare(tmp_path, {"a.jsonl": CLEAN}, "--val-fraction", 0.3))[1]
    assert 0.3 <= len("".join(val).encode()) / len("".join(TEXTS).encode()) < 0.33


def test_a_huge_document_is_encoded_in_parts_and_stays_one_document(tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "BATCH_CHARS", 10_000)
    texts = [*TEXTS, prose(0, 10_000), "字" * 30_000]
    train, val = read_back(prepare(tmp_path, {"a.jsonl": json_lines(texts)}))
    assert sorted(train + val) == sorted(texts)


# ---- Files as people save them ----

SAME_AS_CLEAN = {
    "bom.jsonl": b"\xef\xbb\xbf" + CLEAN,
    "joined.jsonl": CLEAN.replace(b'{"id": 7,', b'\xef\xbb\xbf{"id": 7,'),
    "crlf.jsonl": CLEAN.replace(b"\n", b"\r\n"),
    "blank.jsonl": b"\n" + CLEAN.replace(b"\n", b"\n \t\n\n"),
    "unended.ndjson": CLEAN.rstrip(),
    "escaped.json": json_lines(TEXTS),
    "UPPER.JSONL": CLEAN,
    "UPPER.JSONL.GZ": gzip.compress(b"\xef\xbb\xbf" + CLEAN[:999]) + gzip.compress(CLEAN[999:]),
    "frames.jsonl.zst": zstd(CLEAN[:999]) + zstd(b"") + zstd(CLEAN[999:]),
    "a.jsonl.bz2": bz2.compress(CLEAN),
    "a.jsonl.xz": lzma.compress(CLEAN),
}


@pytest.mark.parametrize("name", SAME_AS_CLEAN)
def test_a_variant_gives_the_same_shards(tmp_path, clean, name):
    assert contents(prepare(tmp_path, {name: SAME_AS_CLEAN[name]})) == contents(clean)


def test_parquet_gives_the_same_shards(tmp_path, clean):
    files = {
        "a.PARQUET": parquet(body=[None, *TEXTS[:40]]),
        "b.parquet": parquet(body=[t.encode() for t in TEXTS[40:]]),
    }
    assert contents(prepare(tmp_path, files, "--text-field", "body")) == contents(clean)


def test_format_overrides_the_extension(tmp_path, clean):
    assert contents(prepare(tmp_path, {"dump.txt": CLEAN}, "--format", "jsonl")) == contents(clean)


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.jsonl", b'{"text": "a"}\n\n{"id": 1, "body": "b"}', "line 3: no field 'text'; its fields are 'id', 'body'"),
        ("a.jsonl", b'{"text": "a"}\r\n{"text": "caf\xe9"}', "line 2: invalid UTF-8 (byte 0xE9)"),
        ("a.jsonl", b'{"text": "a"}\n{"text": "b', "line 2: broken JSON (Unterminated string starting at: column 10)"),
        ("a.jsonl", b'{"text": ["a"]}', "line 1: field 'text' is of type list"),
        ("a.jsonl", b'{"text": "\\ud83d"}', "line 1: \\ud83d is half of a surrogate pair"),
        ("a.jsonl", b"[" * 100_000, "line 1: JSON that cannot be read"),
        ("a.jsonl", '{"text": "a"}'.encode("utf-16"), "line 1: invalid UTF-8 (byte 0xFF)"),
        ("a.json", b'[{"text": "a"}]', "line 1: a list, not an object"),
        ("a.txt", b"line\n" * 20_000 + b"caf\xe9", "line 20001: invalid UTF-8 (byte 0xE9)"),
        ("a.txt", "text".encode("utf-16-le"), "line 1: a NUL byte"),
        ("a.jsonl.zst", zstd(CLEAN)[:-5], "is damaged"),
        ("a.jsonl.gz", gzip.compress(CLEAN)[:-20], "is damaged"),
        ("a.jsonl.gz", CLEAN, "not what its extension says"),
        ("a.jsonl.zst", CLEAN, "not what its extension says"),
        ("a.csv", b"id,text\n1,a", "convert or unpack it"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_names_the_file_the_line_and_the_cause(refusal, name, data, message):
    error = refusal({"good.jsonl": CLEAN, name: data})
    assert error.startswith(f"error: {name}") and message in error


def test_bad_parquet_names_the_file_and_the_cause(refusal):
    assert "a.parquet: no field 'text'; its fields are 'body'" in refusal({"a.parquet": parquet(body=TEXTS)})
    assert "a.parquet, row 1: field 'text' is of type int64" in refusal({"a.parquet": parquet(text=[1])})
    assert "a.parquet, row 2: invalid UTF-8" in refusal({"a.parquet": parquet(text=[b"a", b"\xff"])})
    assert "a.parquet cannot be read as Parquet" in refusal({"a.parquet": parquet(text=TEXTS)[:-9]})


@pytest.mark.parametrize("option", [("--vocab-size", 100), ("--val-fraction", 5), ("--val-fraction", "nan")])
def test_an_option_out_of_range_is_named(refusal, option):
    assert refusal({"a.jsonl": CLEAN}, *option).startswith(f"error: {option[0]} {option[1]}")


def test_a_folder_that_holds_anything_is_left_alone(tmp_path, clean, capsys):
    before = contents(clean)
    assert dispatch([*command(tmp_path, {"a.txt": b"other"}, []), "--out", str(clean)]) == 1
    assert "is no empty folder" in capsys.readouterr().err
    assert contents(clean) == before


def test_an_interruption_leaves_nothing(tmp_path, monkeypatch):
    def interrupt(path, *rest):
        append(path, *rest)
        if "_val_" in path.name:
            raise KeyboardInterrupt

    append = shards.append_tokens
    monkeypatch.setattr(shards, "append_tokens", interrupt)
    (tmp_path / "out").mkdir()
    assert dispatch(command(tmp_path, {"a.jsonl": CLEAN}, [])) == 130
    assert not any((tmp_path / "out").iterdir())


# ---- Plain text and folders ----

BOOK = "".join(prose(seed, 20 + seed % 90) + "\n\n" for seed in range(700))


def test_a_folders_files_are_its_documents(tmp_path, capsys):
    texts = {"in/a.txt": prose(1, 3000), "in/deep/b.MD": prose(2), "in/c.txt": prose(3)}
    others = {"in/d.png": b"\x89PNG", "in/.git/e.txt": b"hidden", "in/._a.txt": b"\0"}
    (tmp_path / "in").mkdir()
    (tmp_path / "in/circle").symlink_to(tmp_path / "in")
    train, val = read_back(prepare(tmp_path, {name: text.encode() for name, text in texts.items()} | others))
    assert sorted(train + val) == sorted(texts.values())
    assert "not read (see --glob): 1 .png" in capsys.readouterr().err


def test_glob_picks_a_folders_files(tmp_path, refusal):
    files = {"in/a.py": b"import os\n", "in/sub/b.py": b"x = 1\n", "in/c.pyc": b"\0"}
    assert "--glob" in refusal(files)
    assert "--glob needs a pattern" in refusal(files, "--glob", ".")
    assert sorted(sum(read_back(prepare(tmp_path, files, "--glob", "*.py")), [])) == ["import os\n", "x = 1\n"]


@pytest.mark.parametrize("text", [BOOK, BOOK.replace("\n", " "), BOOK.replace("\n", "").replace(" ", "")], ids=len)
def test_one_large_file_is_cut_and_nothing_is_lost(tmp_path, text):
    train, val = read_back(prepare(tmp_path, {"book": text.encode()}, "--tokenizer-bytes", 20_000))
    assert "".join(sorted(train + val, key=text.index)) == text
    assert max(map(len, train + val)) <= documents.PIECE_CHARS
    assert 0.05 <= len("".join(val).encode()) / len(text.encode()) < 0.1


def test_plain_text_from_windows_is_cut_at_the_same_paragraphs(tmp_path):
    (path := tmp_path / "book.txt").write_bytes(BOOK.replace("\n", "\r\n").encode("utf-8-sig"))
    pieces = list(documents.read_documents(path, documents.Reading(whole_chars=10_000)))
    assert pieces == list(documents.cut(BOOK, documents.PIECE_CHARS))
    assert all(piece.endswith("\n\n") for piece in pieces)


def test_a_long_passage_falls_into_the_same_pieces_wherever_it_starts():
    first, second = (set(documents.cut(start + BOOK, 8192)) for start in ("", prose(0, 700)))
    assert len(first & second) > 0.9 * len(first)


def test_a_separator_ends_documents_across_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr(documents, "BLOCK_CHARS", 7)
    train, val = read_back(prepare(tmp_path, {"a.txt": "<|end|>".join(TEXTS[:60]).encode()}, "--separator", "<|end|>"))
    assert sorted(train + val) == sorted(TEXTS[:60])


def test_a_validation_split_far_under_its_share_gets_a_warning(tmp_path, capsys):
    prepare(tmp_path, {"book.txt": BOOK[:20_000].encode(), "notice.txt": b"A book."})
    assert "warning: documents are few or large, so 7 of " in capsys.readouterr().err


def test_too_little_text_says_what_to_do(tmp_path, refusal):
    assert "hold no text" in refusal({"a.txt": b"\n"})
    assert "--piece-chars" in refusal({"a.txt": prose(0).encode()})
    assert all(read_back(prepare(tmp_path, {"a.txt": prose(0).encode()}, "--piece-chars", 50)))


# ---- Tokenizers ----


def chinese(seed):
    return "".join(map(chr, random.Random(seed).choices(range(0x4E00, 0x6000), k=300)))


@pytest.mark.parametrize(
    "texts",
    [["a", "b"], [prose(seed, 1300) for seed in range(5)], [chinese(seed) for seed in range(40)]],
    ids=["tiny", "6 KB lines", "no spaces and more characters than tokens"],
)
def test_a_tokenizer_trains_on_any_text_and_counts_bytes_right(tmp_path, texts):
    out = prepare(tmp_path, {"a.jsonl": json_lines(texts)})
    assert sorted(sum(read_back(out), [])) == sorted(texts)
    tokenizer = elt.Tokenizer((out / "tokenizer.model").read_bytes())
    sizes = {"a cat": 5, "a t": 3, "ß": 2, " the": 4, "\u2581": 3}
    assert {text: tokenizer.byte_counts(tokenizer.stream([text])).sum() for text in sizes} == sizes


def test_the_tokenizer_never_sees_validation_text(tmp_path):
    out = prepare(tmp_path, {"a.jsonl": json_lines(["aardvark " * 50, "zebu " * 50])})
    pieces = elt.Tokenizer((out / "tokenizer.model").read_bytes()).pieces
    assert read_back(out)[1] == ["zebu " * 50]
    assert b" aardvark" in pieces and not any(b"ze" in piece for piece in pieces)


def foreign_tokenizer(path, sentences, **options):
    with path.open("wb") as file:
        spm.SentencePieceTrainer.train(
            sentence_iterator=iter(sentences), model_writer=file, model_type="bpe", vocab_size=300,
            hard_vocab_limit=False, byte_fallback=True, minloglevel=2, num_threads=1, **options,
        )  # fmt: skip
    return path


def test_a_given_tokenizer_is_copied_and_used(tmp_path, clean, capsys):
    assert contents(prepare(tmp_path, {"a.jsonl": CLEAN}, "--tokenizer", clean / "tokenizer.model")) == contents(clean)
    assert "lossy" not in capsys.readouterr().err


def test_a_lossy_tokenizer_gets_a_warning(tmp_path, capsys):
    model = foreign_tokenizer(tmp_path / "lossy.model", TEXTS[:60], add_dummy_prefix=False)
    prepare(tmp_path, {"a.jsonl": json_lines(["a   small\n\nloop", "the model"])}, "--tokenizer", model)
    assert "lossy: its tokens stand for 21 bytes, and the text has 24" in capsys.readouterr().err


def test_a_tokenizer_that_cannot_work_is_refused(tmp_path, refusal):
    files, model = {"a.jsonl": CLEAN}, tmp_path / "t.model"
    assert "cannot be read" in refusal(files, "--tokenizer", model)
    assert "no SentencePiece model" in refusal(files, "--tokenizer", tmp_path / "a.jsonl")
    assert "no BOS" in refusal(files, "--tokenizer", foreign_tokenizer(model, TEXTS[:60], bos_id=-1))
    assert "lone space" in refusal(files, "--tokenizer", foreign_tokenizer(model, WORDS, add_dummy_prefix=False))
