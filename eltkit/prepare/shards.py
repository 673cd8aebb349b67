"""Writing documents as the challenge's token shards."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from train_elt import Tokenizer, UserError

BATCH_CHARS = 1_000_000
PART_CHARS = 8192
OPENING_SPACE = re.compile(r"(?<=\S) ")
NO_LETTER = re.compile("[^A-Za-z]")
SHARD_MAGIC = 20240520  # the challenge fixes this and the next
SHARD_HEADER_BYTES = 1024
MOST_SHARD_TOKENS = 2**31 - 1  # the header counts them in an int32


@dataclass
class Totals:
    documents: int = 0
    text_bytes: int = 0  # the UTF-8 length of the text
    tokens: int = 0
    scored_bytes: int = 0  # the bytes that a run counts for those tokens


def parts(text: str, folds_case: bool) -> Iterator[str]:
    """A text in parts. They end before a space if they can, as no token spans that, and never within a word to fold."""
    start = 0
    while start < len(text):
        end = start + PART_CHARS
        if space := OPENING_SPACE.search(text, end, end + PART_CHARS):
            end = space.start()
        elif folds_case:
            after_word = NO_LETTER.search(text, end)
            end = after_word.start() if after_word else len(text)
        yield text[start:end]
        start = end


def spans(documents: Iterable[str], tokenizer: Tokenizer) -> Iterator[tuple[bool, str]]:
    """Texts to encode, and whether each opens a document.

    SentencePiece needs some 60 bytes of memory for each character of a text, so a huge document goes in parts. It stays
    whole for a tokenizer that adds or strips a space at the start of a text, as that would change the parts' bytes.
    """
    for text in documents:
        whole = len(text) <= BATCH_CHARS or tokenizer.loses_space.any()
        for number, part in enumerate([text] if whole else parts(text, tokenizer.folds_case)):
            yield number == 0, part


def batches(items: Iterable[tuple[bool, str]]) -> Iterator[list[tuple[bool, str]]]:
    batch = []
    size = 0
    for item in items:
        batch.append(item)
        size += len(item[1]) + 100  # a short text costs more memory than its characters
        if size >= BATCH_CHARS:
            yield batch
            batch = []
            size = 0
    if batch:
        yield batch


def cannot_spell(texts: Iterable[str], tokenizer: Tokenizer) -> UserError:
    """Text that becomes UNK would be neither learned nor paid for."""
    sp = tokenizer.processor
    characters = sorted(set("".join(texts)))
    unknown = "".join(character for character in characters if sp.unk_id() in tokenizer.encode([character])[0])
    return UserError(
        f"the tokenizer cannot spell some of the text, such as {unknown[:10]!r}, so no score would pay for it: "
        "name one with byte fallback, or leave out --tokenizer"
    )


def append_tokens(path: Path, tokens: np.ndarray, total: int) -> None:
    """Add tokens to a shard, which then holds `total`."""
    header = np.zeros(SHARD_HEADER_BYTES // 4, "<i4")
    header[:3] = SHARD_MAGIC, 1, total
    path.touch()
    with path.open("r+b") as file:
        file.write(header.tobytes())
        file.seek(0, os.SEEK_END)
        file.write(tokens.tobytes())


def write_shards(
    prefix: Path, documents: Iterable[str], tokenizer: Tokenizer, shard_tokens: int, advance: Callable[[int], object]
) -> Totals:
    """Write PREFIX_000000.bin and on. `advance` hears how many more bytes of text are done."""
    totals = Totals()
    for batch in batches(spans(documents, tokenizer)):
        opens, texts = zip(*batch, strict=True)
        tokens = tokenizer.stream(texts)
        if tokenizer.processor.unk_id() in tokens:
            raise cannot_spell(texts, tokenizer)
        totals.scored_bytes += int(tokenizer.byte_counts(tokens).sum(dtype=np.int64))
        starts = np.flatnonzero(tokens == tokenizer.bos_id)
        tokens = np.delete(tokens, starts[~np.array(opens)])  # a document's later parts have no BOS
        while len(tokens):
            number, filled = divmod(totals.tokens, shard_tokens)
            part, tokens = np.split(tokens, [shard_tokens - filled])
            append_tokens(Path(f"{prefix}_{number:06d}.bin"), part, filled + len(part))
            totals.tokens += len(part)
        size = sum(len(text.encode()) for text in texts)
        totals.documents += sum(opens)
        totals.text_bytes += size
        advance(size)
    return totals
