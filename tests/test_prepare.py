"""What `elt prepare` makes of a user's files. test_split.py has the choice of validation text."""

import gzip
import json
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import sentencepiece as spm
from support import run_tiny, tiny_config
from test_recordfiles import parquet, pyarrow, saved_dataset

import train_elt as elt
from eltkit import textfiles
from eltkit.cli import dispatch

pytest.importorskip("tqdm")
pytest.importorskip("sourmash")

from eltkit.prepare import documents, shards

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


def refusal_in(folder, capsys, files, *options):
    assert dispatch(command(folder, files, options)) == 1
    assert not (folder / "out").exists()
    return capsys.readouterr().err.splitlines()[-1].replace(f"{folder}/", "")


@pytest.fixture
def refusal(tmp_path, capsys):
    return lambda files, *options: refusal_in(tmp_path, capsys, files, *options)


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

ARRAY = json.dumps([{"text": text} for text in TEXTS], indent=1).encode()
SAME_AS_CLEAN = {
    "array": ({"a.json": ARRAY}, []),
    "named by Notepad": ({"a.jsonl.txt": CLEAN}, []),
    "format": ({"dump.txt": CLEAN}, ["--format", "jsonl"]),
    "encoding": ({"a.json": ARRAY.decode().encode("utf-16-be")}, ["--encoding", "utf-16-be"]),
    "saved by datasets": (saved_dataset(TEXTS, "saved"), []),
    "parquet": ({"a.PARQUET": parquet(pyarrow.table({"body": [None, *TEXTS]}))}, ["--text-field", "body"]),
}


@pytest.mark.parametrize("name", SAME_AS_CLEAN)
def test_another_form_gives_the_same_shards(tmp_path, clean, name):
    files, options = SAME_AS_CLEAN[name]
    assert contents(prepare(tmp_path, files, *options)) == contents(clean)


def test_a_spreadsheets_rows_are_documents(tmp_path):
    table = "id;text\r\n" + "".join(f"{number};{text}\r\n" for number, text in enumerate(TEXTS[:9]))
    train, val = read_back(prepare(tmp_path, {"a.csv": table.encode("cp1252")}, "--encoding", "cp1252"))
    assert sorted(train + val) == sorted(TEXTS[:9])


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.jsonl", b'{"id": 1, "body": "b"}', "line 1: no field 'text'; its fields are 'id', 'body'"),
        ("a.txt", b"line\n" * 20_000 + b"caf\xe9", "line 20001: byte 0xE9 is not valid UTF-8"),
        ("a.txt", "text".encode("utf-16-le"), "--encoding"),
        ("pages-00000-of-01024.gz", gzip.compress(CLEAN), "--format json"),
        ("array.txt", ARRAY, "--format json"),
        ("a.docx", b"PK", "save it as text"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_names_the_file_and_the_cause(refusal, name, data, message):
    error = refusal({"good.jsonl": CLEAN, name: data})
    assert error.startswith(f"error: {name}") and message in error


def test_a_refusal_does_not_wait_for_torch(tmp_path):
    program = "import sys; from eltkit.cli import dispatch; print(dispatch(sys.argv[1:]), 'torch' in sys.modules)"
    words = [sys.executable, "-c", program, *command(tmp_path, {"a.jsonl": b"{"}, [])]
    assert subprocess.run(words, cwd=Path(elt.__file__).parent, capture_output=True).stdout == b"1 False\n"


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


def test_settings_and_earlier_output_among_notes_are_passed_over(tmp_path, capsys):
    notes = {f"in/{number}.md": text.encode() for number, text in enumerate(TEXTS[:5])}
    others = {
        "in/package-lock.json": json.dumps({"packages": TEXTS}).encode(),
        "in/tsconfig.json": b"// a comment\n{}",
        "in/costs.csv": b"item,price\ntea,2\njam,3\n",
        "in/menu.csv": "item;price\ncafé;2\n".encode("cp1252"),
        "in/data/prepare.json": b"{}",
        "in/data/tokenizer.model": b"",
        "in/run/config.json": b"{}",
        "in/run/metrics.jsonl": b'{"step": 1}',
    }
    train, val = read_back(prepare(tmp_path, notes | others))
    assert sorted(train + val) == sorted(TEXTS[:5])
    errors = capsys.readouterr().err
    assert "2 folder of earlier output" in errors and "2 .json with no field 'text'" in errors


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("in/pages.json", ARRAY.replace(b'"text"', b'"body"'), "its fields are 'body'"),
        ("in/pages.json", ARRAY[:30], "broken JSON"),
        ("in/pages.jsonl", b'{"body": "a"}', "its fields are 'body'"),
        ("in/pages.csv", b'id, Text\n1, "a "b" c"', "broken CSV"),
        ("in/pages.csv", "Text\ncafé".encode("cp1252"), "--encoding"),
    ],
    ids=["another field", "broken", "JSON Lines", "a header with a capital", "another encoding"],
)
def test_a_corpus_in_a_folder_is_never_passed_over(refusal, name, data, message):
    assert message in refusal({"in/README.md": prose(0).encode(), "in/NOTES.md": prose(1).encode(), name: data})


def test_a_note_may_open_with_json(tmp_path):
    note = '{"error": 500} is what the server gave.'
    (tmp_path / "note.md").write_text(note)
    assert list(documents.Reader().documents(tmp_path / "note.md")) == [note]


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


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_plain_text_from_windows_is_cut_at_the_same_paragraphs(tmp_path, encoding):
    (path := tmp_path / "book.txt").write_bytes(BOOK.replace("\n", "\r\n").encode(encoding))
    pieces = list(documents.Reader().documents(path, is_alone=True))
    assert pieces == list(documents.cut(BOOK, documents.PIECE_CHARS))
    assert all(piece.endswith("\n\n") for piece in pieces)


def test_a_long_passage_falls_into_the_same_pieces_wherever_it_starts():
    first, second = (set(documents.cut(start + BOOK, 8192)) for start in ("", prose(0, 700)))
    assert len(first & second) > 0.9 * len(first)


def test_a_separator_ends_documents_across_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr(textfiles, "BLOCK_BYTES", 7)
    train, val = read_back(prepare(tmp_path, {"a.txt": "<|end|>".join(TEXTS[:60]).encode()}, "--separator", "<|end|>"))
    assert sorted(train + val) == sorted(TEXTS[:60])


def test_no_cut_falls_within_a_separator():
    text = "x" * 40 + "<| end |>" + "y"
    for middle in range(len(text)):
        reader = documents.Reader(separator="<| end |>", piece_chars=16)
        assert "".join(reader.split_text([text[:middle], text[middle:]], 16)) == "x" * 40 + "y"


def test_a_separator_that_never_matches_is_refused(refusal):
    assert "occurs in no plain text file" in refusal({"a.txt": BOOK.encode()}, "--separator", r"\n\n")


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
    defaults = dict(model_type="bpe", vocab_size=300, hard_vocab_limit=False, byte_fallback=True, minloglevel=2)
    with path.open("wb") as file:
        spm.SentencePieceTrainer.train(sentence_iterator=iter(sentences), model_writer=file, **defaults | options)
    return path


def test_a_given_tokenizer_is_copied_and_used(tmp_path, clean, capsys):
    assert contents(prepare(tmp_path, {"a.jsonl": CLEAN}, "--tokenizer", clean / "tokenizer.model")) == contents(clean)
    assert "lossy" not in capsys.readouterr().err


def test_the_bytes_of_text_that_a_tokenizer_rewrites_are_counted_both_ways(tmp_path, capsys):
    model = foreign_tokenizer(tmp_path / "lossy.model", TEXTS[:60], add_dummy_prefix=False)
    prepare(tmp_path, {"a.jsonl": json_lines(["a   small\n\nloop", "the model"])}, "--tokenizer", model)
    assert "lossy: its tokens stand for 21 bytes, and the text has 24" in capsys.readouterr().err


def test_text_that_would_become_unk_is_refused(tmp_path, refusal):
    model = foreign_tokenizer(tmp_path / "t.model", TEXTS[:60], byte_fallback=False)
    error = refusal({"a.jsonl": json_lines([*TEXTS[:60], "the 字"])}, "--tokenizer", model)
    assert "cannot spell some of the text, such as '字'" in error


def test_a_tokenizer_that_cannot_work_is_refused(tmp_path, refusal):
    files, model = {"a.jsonl": CLEAN}, tmp_path / "t.model"
    assert "cannot be read" in refusal(files, "--tokenizer", model)
    assert "no SentencePiece model" in refusal(files, "--tokenizer", tmp_path / "a.jsonl")
    assert "no BOS" in refusal(files, "--tokenizer", foreign_tokenizer(model, TEXTS[:60], bos_id=-1))
    assert "lone space" in refusal(files, "--tokenizer", foreign_tokenizer(model, WORDS, add_dummy_prefix=False))
