"""Reading records from a user's JSON, CSV, Parquet and Arrow files, as a stream.

pyarrow reads the binary formats. The text formats go through the standard library's parsers, since pyarrow's neither
tell a record's line nor keep a JSON number as it was typed.
"""

from __future__ import annotations

import csv
import itertools
import json
import math
import re
from collections.abc import Iterable, Iterator
from decimal import Decimal
from pathlib import Path
from typing import IO, Any, NamedTuple

from eltkit.errors import require, user_error
from eltkit.textfiles import DECOMPRESSORS, MOST_RECORD_CHARS, read_text, split_lines, too_long

RECORD_FORMATS = {
    ".jsonl": "json",
    ".ndjson": "json",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "csv",
    ".parquet": "parquet",
    ".arrow": "arrow",
}
CSV_DELIMITERS = ",;\t"
BETWEEN_RECORDS = re.compile(r"[\s,\ufeff]*")  # files joined by `cat` keep their byte-order marks
LONGEST_JSON_WORD = len("-Infinity")
BATCH_ROWS = 64


class TypedFloat(float):
    """A number that remembers how it was typed: 19.90 is not 19.9 to a model."""

    def __init__(self, typed: str) -> None:
        self.typed = typed


class Record(NamedTuple):
    place: str  # such as "FILE, line 3", to open a message with
    fields: dict[str, Any]

    def spelling(self, field: str) -> str | None:
        """The name under which the record has a field. Spreadsheets' headers often differ in case."""
        if field in self.fields:
            return field
        alike = [name for name in self.fields if name.lower() == field.lower()]
        return alike[0] if len(alike) == 1 else None

    def text(self, field: str, option: str) -> str:
        """A field as text. `option` is the flag that names the field."""
        name = self.spelling(field)
        if name is None:
            names = ", ".join(map(repr, itertools.islice(self.fields, 30))) or "none"
            advice = f"name the right one with {option}"
            raise user_error(f"{self.place}: no field {field!r}; its fields are {names}: {advice}")
        return value_text(self.fields[name], f"{self.place}: field {name!r}")


def value_text(value: object, subject: str) -> str:
    """A value as it was typed, with null as empty. `subject` opens a refusal."""
    if value is None:
        return ""
    if isinstance(value, TypedFloat):
        return value.typed
    if isinstance(value, float):
        require(math.isfinite(value), f"{subject} is {json.dumps(value)}, not text: give it a value, or remove it")
    if isinstance(value, bool):
        return json.dumps(value)
    if isinstance(value, int | float | Decimal):
        return str(value)
    if not isinstance(value, str | bytes):
        raise user_error(f"{subject} is of type {type(value).__name__}, not a string")
    if len(value) > MOST_RECORD_CHARS:
        raise too_long(subject)
    try:
        return value.decode() if isinstance(value, bytes) else value.encode().decode()
    except UnicodeDecodeError as error:
        raise user_error(f"{subject} is not valid UTF-8 ({error.reason})") from None
    except UnicodeEncodeError as error:
        half = f"\\u{ord(error.object[error.start]):04x}"
        raise user_error(f"{subject} has {half}, half of a surrogate pair, with no UTF-8 form: remove it") from None


def extension(path: Path) -> str:
    """The extension that tells the format. That of `A.JSONL.GZ` is `.jsonl`, as is that of Notepad's `a.jsonl.txt`."""
    name = Path(path.name.lower())
    if name.suffix in DECOMPRESSORS:
        name = Path(name.stem)
    if name.suffix == ".txt" and Path(name.stem).suffix in RECORD_FORMATS:
        name = Path(name.stem)
    return name.suffix


def read_records(
    path: Path, encoding: str = "utf-8", format: str | None = None, only: str | None = None
) -> Iterator[Record]:
    """The records of a file, or of a folder saved by `datasets`.

    The format is one of RECORD_FORMATS' values: by default that of the extension, and else JSON. With `only`, the
    fields of other names may be left out.
    """
    if path.is_dir():
        return itertools.chain.from_iterable(read_table(file, "arrow", only) for file in saved_files(path))
    format = format or RECORD_FORMATS.get(extension(path), "json")
    if format == "json":
        return read_json(path, encoding)
    if format == "csv":
        return read_csv(path, encoding)
    return read_table(path, format, only)


# ---- JSON ----


class JsonText:
    """A window on a file's text that grows until it holds the next value."""

    decoder = json.JSONDecoder(parse_float=TypedFloat)

    def __init__(self, blocks: Iterator[str]) -> None:
        self.blocks = blocks
        self.window = ""
        self.at = 0
        self.line = 1

    def move_to(self, end: int) -> None:
        self.line += self.window.count("\n", self.at, end)
        self.at = end

    def grow(self) -> bool:
        """Double the unread text, so that a long value is parsed only a few times. False at the end of the file."""
        parts = [self.window[self.at :]]
        wanted = min(len(parts[0]), MOST_RECORD_CHARS - len(parts[0]))
        added = 0
        for block in self.blocks:
            parts.append(block)
            added += len(block)
            if added > wanted:
                break
        if added:
            self.window = "".join(parts)
            self.at = 0
        return added > 0

    def next_character(self) -> str:
        """The character that opens the next value, or "" at the end of the file."""
        while True:
            gap = BETWEEN_RECORDS.match(self.window, self.at)
            self.move_to(gap.end() if gap else self.at)
            if self.at < len(self.window) or not self.grow():
                return self.window[self.at : self.at + 1]

    def take_value(self, place: str) -> Any:
        while True:
            try:
                value, end = self.decoder.raw_decode(self.window, self.at)
            except json.JSONDecodeError as error:
                may_go_on = error.msg.startswith("Unterminated") or error.pos >= len(self.window) - LONGEST_JSON_WORD
                if may_go_on and len(self.window) - self.at > MOST_RECORD_CHARS:
                    raise too_long(place) from None
                if not (may_go_on and self.grow()):
                    near = self.window[max(error.pos - 20, self.at) : error.pos + 20]
                    raise user_error(f"{place}: broken JSON ({error.msg.removesuffix(' at')}) near {near!r}") from None
            except (ValueError, RecursionError) as error:
                raise user_error(f"{place}: JSON that cannot be read ({error})") from None
            else:
                self.move_to(end)
                return value


def read_json(path: Path, encoding: str) -> Iterator[Record]:
    """Objects that follow one another, as in JSON Lines, or that stand in an array."""
    text = JsonText(read_text(path, encoding))
    in_array = False
    count = 0
    while character := text.next_character():
        if character == ("]" if in_array else "["):
            in_array = not in_array
            text.move_to(text.at + 1)
            continue
        count += 1
        place = f"{path}, line {text.line}"
        if in_array:  # which may be all on one line
            place += f", record {count}"
        fields = text.take_value(place)
        require(isinstance(fields, dict), f"{place}: a record must be a JSON object, with named fields")
        yield Record(place, fields)
    require(not in_array, f"{path}, line {text.line}: broken JSON (the file ends inside an array)")


# ---- CSV ----


def csv_rows(path: Path, encoding: str) -> Iterator[tuple[str, list[str]]]:
    """The rows that hold anything, each after its place. The first line tells the delimiter."""
    lines = enumerate(split_lines(path, read_text(path, encoding)))
    skipped, first = next(((number, line) for number, line in lines if line.strip()), (0, ""))
    delimiter = max(CSV_DELIMITERS, key=first.count)
    if first.strip() == f"sep={delimiter}":  # a hint for Excel
        first = "\n"
    csv.field_size_limit(MOST_RECORD_CHARS)
    is_spaced = 0 < first.count(delimiter) == first.count(f"{delimiter} ")
    all_lines = itertools.chain([first], (line for _, line in lines))
    reader = csv.reader(all_lines, delimiter=delimiter, skipinitialspace=is_spaced, strict=True)
    place = f"{path}, line {skipped + 1}"
    try:
        for row in reader:
            if any(map(str.strip, row)):
                yield place, row
            place = f"{path}, line {skipped + reader.line_num + 1}"
    except csv.Error as error:
        if "field limit" in str(error):
            raise too_long(place) from None
        raise user_error(f"{place}: broken CSV ({error}): a quote within a quoted cell is written twice") from None


def read_csv(path: Path, encoding: str) -> Iterator[Record]:
    rows = csv_rows(path, encoding)
    place, header = next(rows, ("", []))
    names = [name.strip() for name in header]
    named = list(filter(None, names))
    require(len(set(named)) == len(named), f"{place}: the first row must give each column a name of its own")
    for place, row in rows:
        require(
            len(row) >= len(named) and not any(row[len(names) :]),
            f"{place}: {len(row)} cells, and the first row names {len(named)}: "
            "that row must be the header, and a cell that holds a delimiter or a line end needs quotes",
        )
        if [cell.removeprefix("\ufeff") for cell in row] != header:  # files joined by `cat` repeat it
            yield Record(place, {name: cell for name, cell in zip(names, row, strict=False) if name})


# ---- Parquet and Arrow ----


def table_batches(file: IO[bytes], format: str, only: str | None) -> Iterable[Any]:
    import pyarrow.parquet

    if format == "parquet":
        table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        columns = [only] if only in table.schema_arrow.names else None
        return table.iter_batches(BATCH_ROWS, columns=columns, use_threads=False)
    has_footer = file.read(6) == b"ARROW1"  # `datasets` writes the other kind, a stream
    file.seek(0)
    if has_footer:
        reader = pyarrow.ipc.open_file(file)
        return map(reader.get_batch, range(reader.num_record_batches))
    return pyarrow.ipc.open_stream(file)


def cell_value(cell: Any) -> Any:
    if cell.type == "float32" and cell.is_valid:  # or 19.9 would be 19.899999618530273
        return float(cell.cast("string").as_py())
    return cell.as_py()


def read_table(path: Path, format: str, only: str | None) -> Iterator[Record]:
    import pyarrow  # only these formats pay for this import

    require(path.suffix.lower() not in DECOMPRESSORS, f"{path} is {format.title()} in a compressed file: unpack it")
    row = 1
    with path.open("rb") as file:
        try:
            for batch in table_batches(file, format, only):
                names = [only] if only and only in batch.schema.names else batch.schema.names
                for cells in zip(*map(batch.column, names), strict=True):
                    yield Record(f"{path}, row {row}", dict(zip(names, map(cell_value, cells), strict=True)))
                    row += 1
        except UnicodeDecodeError as error:
            raise user_error(f"{path}, row {row} is not valid UTF-8 ({error.reason})") from None
        except (pyarrow.ArrowException, OSError, ValueError, KeyError) as error:
            raise user_error(f"{path} cannot be read as {format.title()}: {error}") from None


# ---- Folders saved by `datasets` ----


def is_saved(folder: Path) -> bool:
    """Whether `save_to_disk` wrote this folder for one split."""
    return (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file()


def saved_splits(folder: Path) -> dict[str, Path]:
    """The folder of each split, if `save_to_disk` wrote this one for a DatasetDict."""
    if not (folder / "dataset_dict.json").is_file():
        return {}
    return {path.name: path for path in sorted(folder.iterdir()) if is_saved(path)}


def saved_files(folder: Path) -> list[Path]:
    """The files with a saved dataset's rows. Its `cache-*.arrow` files hold the same rows again."""
    if splits := list(saved_splits(folder).values()):
        require(len(splits) == 1, f"{folder} holds several splits: name one of {', '.join(map(str, splits))}")
        [folder] = splits
    require(is_saved(folder), f"{folder} is a folder, and not one saved by `datasets`: name a file")
    try:
        state = json.loads((folder / "state.json").read_bytes())
        return [folder / file["filename"] for file in state["_data_files"]]
    except (ValueError, KeyError, TypeError):
        raise user_error(f"{folder / 'state.json'} is damaged: save the dataset again") from None
