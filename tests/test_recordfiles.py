"""The reader of users' record files."""

import bz2
import gzip
import io
import json
import lzma
import pickle

import pytest
import zstandard

import train_elt as elt

pytest.importorskip("webencodings")
pyarrow = pytest.importorskip("pyarrow")
pytest.importorskip("pyarrow.parquet")

from eltkit import recordfiles, textfiles  # noqa: E402

TEXTS = ["plain", 'a "quote", a comma; and\ttab', "two\n\nparagraphs\n", "café € \u2028 [x], {y}", "007"]
ROWS = [{"id": str(number), "text": text} for number, text in enumerate(TEXTS)]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
TABLE = pyarrow.Table.from_pylist(ROWS)


def csv_text(delimiter=","):
    quoted = (row["id"] + delimiter + '"' + row["text"].replace('"', '""') + '"\n' for row in ROWS)
    return f"id{delimiter}text\n" + "".join(quoted)


def zstd(data):
    return zstandard.ZstdCompressor().compress(data)


def parquet(table):
    pyarrow.parquet.write_table(table, buffer := io.BytesIO(), row_group_size=2)
    return buffer.getvalue()


def arrow(table, new=pyarrow.ipc.new_stream):
    with new(buffer := io.BytesIO(), table.schema) as writer:
        writer.write_table(table, max_chunksize=2)
    return buffer.getvalue()


def saved_dataset(texts, folder):
    """The files that `Dataset.save_to_disk` writes, and a cache that a later `map` leaves."""
    data = arrow(pyarrow.table({"text": texts}))
    state = {"_data_files": [{"filename": "data-00000-of-00001.arrow"}]}
    files = {"data-00000-of-00001.arrow": data, "cache-1f.arrow": data, "dataset_info.json": b"{}"}
    files["state.json"] = json.dumps(state).encode()
    return {f"{folder}/{name}": content for name, content in files.items()}


def write(folder, name, data):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    (folder / name).write_bytes(data.encode() if isinstance(data, str) else data)
    return folder / name


def texts_of(path, **options):
    return [record.text("text", "--text-field") for record in recordfiles.read_records(path, **options)]


SAME = {
    "a.jsonl": LINES,
    "no_extension": LINES,
    "bom.jsonl": LINES.encode("utf-8-sig"),
    "utf16.jsonl": LINES.encode("utf-16"),
    "joined.jsonl": LINES.replace('{"id": "2"', '\ufeff{"id": "2"'),
    "crlf.jsonl": LINES.replace("\n", "\r\n"),
    "blank.ndjson": "\n" + LINES.replace("\n", "\n \t\n\n").rstrip(),
    "array.json": json.dumps(ROWS),
    "indented.json": json.dumps(ROWS, indent=2),
    "jq.json": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "UPPER.JSONL.GZ": gzip.compress(LINES[:50].encode()) + gzip.compress(LINES[50:].encode()),
    "frames.jsonl.zst": zstd(LINES[:50].encode()) + zstd(b"") + zstd(LINES[50:].encode()),
    "a.jsonl.bz2": bz2.compress(LINES.encode()),
    "a.csv.xz": lzma.compress(csv_text().encode()),
    "a.csv": csv_text(),
    "notepad.csv.txt": csv_text(),
    "excel.csv": csv_text(";").replace("\n", "\r\n").encode("utf-8-sig"),
    "hint.csv": "sep=;\n" + csv_text(";"),
    "spaced.csv": csv_text(", "),
    "mac.csv": csv_text().replace("\n", "\r"),
    "padded.csv": "\n" + csv_text().replace("id,text", "id, text ,,") + ",,,\n\n",
    "joined.csv": csv_text() + "\ufeffid,text\n",
    "unicode.tsv": csv_text("\t").encode("utf-16"),
    "a.parquet": parquet(TABLE),
    "stream.arrow": arrow(TABLE),
    "file.arrow": arrow(TABLE, pyarrow.ipc.new_file),
}


@pytest.mark.parametrize("block_bytes", [1, 1000])
@pytest.mark.parametrize("name", SAME)
def test_every_form_gives_the_same_records(tmp_path, monkeypatch, name, block_bytes):
    monkeypatch.setattr(textfiles, "BLOCK_BYTES", block_bytes)
    assert [record.fields for record in recordfiles.read_records(write(tmp_path, name, SAME[name]))] == ROWS


def test_a_record_knows_its_line(tmp_path):
    def places(name):
        records = recordfiles.read_records(write(tmp_path, name, SAME[name]))
        return [record.place.removeprefix(f"{tmp_path / name}, ") for record in records]

    assert places("blank.ndjson")[:2] == ["line 2", "line 5"]
    assert places("indented.json")[1] == "line 6, record 2"
    assert places("padded.csv")[2:4] == ["line 5", "line 9"]
    assert places("a.parquet")[4] == "row 5"


def test_numbers_stay_as_typed_and_are_still_numbers(tmp_path):
    typed = ["19.90", "0.00001", "1e-05", "true", "12345678901234567890"]
    path = write(tmp_path, "a.jsonl", "".join(f'{{"text": {value}, "score": NaN}}\n' for value in typed))
    assert texts_of(path) == typed
    assert pickle.loads(pickle.dumps(next(recordfiles.read_records(path)).fields))["text"] == 19.9
    narrow = pyarrow.table({"text": pyarrow.array([19.9, None], "float32")})
    assert texts_of(write(tmp_path, "a.parquet", parquet(narrow))) == ["19.9", ""]


def test_an_encoding_is_for_files_without_a_mark(tmp_path):
    for encoding in ("cp1252", "utf-8-sig", "utf-16"):
        assert texts_of(write(tmp_path, "a.csv", "text\ncafé €".encode(encoding)), encoding="cp1252") == ["café €"]


def test_a_header_may_differ_in_case(tmp_path):
    assert texts_of(write(tmp_path, "a.csv", "ID,Text\n1,a")) == ["a"]
    assert texts_of(write(tmp_path, "a.csv", "Text,text\na,b")) == ["b"]


def test_a_folder_saved_by_datasets(tmp_path):
    files = saved_dataset(TEXTS, "train") | {"dataset_dict.json": "{}"}
    for name, data in files.items():
        write(tmp_path, name, data)
    assert texts_of(tmp_path) == texts_of(tmp_path / "train") == TEXTS
    for name, data in saved_dataset(["other"], "test").items():
        write(tmp_path, name, data)
    with pytest.raises(elt.UserError, match="several splits: name one of .*test, .*train"):
        texts_of(tmp_path)


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.jsonl", '{"text": "a"}\n\n{"id": 1, "body": "b"}', "line 3: no field 'text'; its fields are 'id', 'body'"),
        ("a.jsonl", b'{"text": "a"}\r\n{"text": "caf\xe9"}', "line 2: byte 0xE9 is not valid UTF-8: .*--encoding"),
        ("a.jsonl", '{"text": "a"}'.encode("utf-16-le"), "line 1: a NUL byte.*--encoding"),
        ("a.jsonl", '{"text": "a"}\n{"text": "b', "line 2: broken JSON .Unterminated string"),
        ("a.jsonl", '{"text": "a"\n' + LINES, "line 1: broken JSON"),
        ("a.jsonl", '{"text": "a"}\n{"text": NaN}', "line 2: field 'text' is NaN"),
        ("a.jsonl", '{"text": ["a"]}', "line 1: field 'text' is of type list"),
        ("a.jsonl", '{"text": "\\ud83d"}', "line 1: .*ud83d, half of a surrogate pair"),
        ("a.json", "[" * 100_000, "JSON that cannot be read"),
        ("a.json", '["a"]', "line 1, record 1: a record must be a JSON object"),
        ("a.json", '[{"text": "a"},\n', "line 2: broken JSON .the file ends inside an array"),
        ("a.csv", 'text\na\n"b\nc', "line 3: broken CSV"),
        ("a.csv", "id,text\n1,a\n2,b, c", "line 3: 3 cells, and the first row names 2"),
        ("a.csv", "id,text\n1,a\nb", "line 3: 1 cells"),
        ("a.csv", "text,text\na,b", "line 1: .*a name of its own"),
        ("a.jsonl.zst", zstd(LINES.encode())[:-5], "is damaged"),
        ("a.jsonl.gz", gzip.compress(LINES.encode(), mtime=0)[:-20], "is damaged"),
        ("a.jsonl.zst", LINES, "not what its extension says"),
        ("a.parquet", parquet(pyarrow.table({"body": ["a"]})), "row 1: no field 'text'; its fields are 'body'"),
        ("a.parquet", parquet(pyarrow.table({"text": [b"a", b"\xff"]})), "row 2: .*not valid UTF-8"),
        ("a.parquet", parquet(pyarrow.table({"text": [float("nan")]})), "row 1: field 'text' is NaN"),
        ("a.parquet", parquet(TABLE)[:-9], "cannot be read as Parquet"),
        ("a.arrow", arrow(TABLE)[:-30], "cannot be read as Arrow"),
    ],
    ids=lambda value: value[:40] if isinstance(value, str) else "",
)
def test_bad_input_names_the_file_the_line_and_the_cause(tmp_path, name, data, message):
    with pytest.raises(elt.UserError, match=f"{name}.*{message}"):
        texts_of(write(tmp_path, name, data), only="text")


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv"])
def test_an_endless_record_is_refused_without_reading_on(tmp_path, monkeypatch, name):
    for module in (textfiles, recordfiles):
        monkeypatch.setattr(module, "MOST_RECORD_CHARS", 1000)
    with pytest.raises(elt.UserError, match="at most 1,000 characters"):
        texts_of(write(tmp_path, name, b'{"text": "' + b"a" * 200_000 + b"\xff"))
