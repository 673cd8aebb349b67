"""The documents that a folder of shards spells, read a block at a time."""

from __future__ import annotations

import codecs
import dataclasses
import itertools
import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from train_elt import Config, Corpus, Speller, Stream, Tokenizer, UserError, check_denominator, load_corpus, require

BLOCK_TOKENS = 2**18  # also the longest document. A longer one counts as several, so that memory stays bounded
SAMPLE_TOKENS = 2**13


@dataclasses.dataclass(frozen=True)
class Text:
    """The validation documents of a corpus, up to the last that ends within `max_bytes`."""

    corpus: Corpus
    max_bytes: int | None = None

    def __iter__(self) -> Iterator[str]:
        room = math.inf if self.max_bytes is None else self.max_bytes
        for number, document in enumerate(documents_of(self.corpus.val, self.corpus.tokenizer)):
            size = len(document.encode())
            if size > room:
                require(number, f"--max-bytes {self.max_bytes} holds no whole document: the first has {size:,} bytes")
                return
            room -= size
            yield document

    def training_samples(self, count: int) -> Iterator[str]:
        """About `count` texts from all over the training shards, shuffled. Each opens a document, if one is near."""
        train = self.corpus.train
        require(len(train), "calibration needs training text, and the data holds no *_train_*.bin")
        starts = np.unique(np.linspace(0, len(train), count + 1, dtype=np.int64))
        for number in np.random.default_rng(0).permutation(len(starts) - 1):
            stop = min(starts[number + 1], starts[number] + SAMPLE_TOKENS)
            documents = documents_of(Stream(train.parts(starts[number], stop)), self.corpus.tokenizer)
            yield from list(itertools.islice(documents, 2))[-1:]  # the first is the end of one

    def cannot_hold(self, pieces: list[bytes]) -> np.ndarray:
        """[V]: which pieces no text holds once the shards' tokenizer has normalised it. It reads no shard."""
        tokenizer = self.corpus.tokenizer
        texts = [piece.decode(errors="replace") for piece in pieces]
        parts = ["  ", *set("".join(texts)) - {"\ufffd"}]  # that one stands for a part of a character
        encoded = tokenizer.encode([f"|{part}|" for part in parts])
        returned = (tokenizer.decode(tokens).decode(errors="replace") for tokens in encoded)
        lost = {part for part, text in zip(parts, returned, strict=True) if part not in text}
        joins_spaces = "  " in lost
        return np.array([not lost.isdisjoint(text) or (joins_spaces and "  " in text) for text in texts])


def token_runs(stream: Stream, tokenizer: Tokenizer) -> Iterator[np.ndarray]:
    """Each document's tokens with its BOS. Only the stream's first run and the rest of a long document lack one."""
    start = 0
    while start < len(stream):
        block = stream.read(start, min(start + BLOCK_TOKENS, len(stream)))
        is_known = block.max() < tokenizer.size and tokenizer.processor.unk_id() not in block
        require(is_known, "the shards hold UNK or a token that their tokenizer lacks, so their text is not known")
        runs = np.split(block, np.flatnonzero(block[1:] == tokenizer.bos_id) + 1)
        if len(runs) > 1 and start + len(block) < len(stream):
            runs.pop()  # it may go on, so the next block starts with it
        start += sum(map(len, runs))
        yield from runs


def documents_of(stream: Stream, tokenizer: Tokenizer) -> Iterator[str]:
    """Those that hold any text. Half a character at an end of the stream is neither scored nor counted."""
    speller = Speller(tokenizer)
    decoder = codecs.getincrementaldecoder("utf-8")(errors="ignore")
    for run in token_runs(stream, tokenizer):
        spelled = b"".join(map(speller, run.tolist()))
        if len(run) > 1 and run[0] == tokenizer.bos_id and tokenizer.loses_space[run[1]]:
            spelled = spelled[1:]
        if document := decoder.decode(spelled):
            yield document


def open_text(folder: Path | str, max_bytes: int | None = None, split: str = "val", tokenizer: str = "") -> Text:
    """A folder's validation text or, with split="train", the end of its training text, as a run holds it out."""
    require(split in ("val", "train"), f"the split is val or train, and not {split!r}")
    folder = Path(folder)
    cfg = Config(data_path=str(folder), tokenizer_path=str(tokenizer), val_split=split)
    if not any(folder.glob("*_train_*.bin")):
        cfg = dataclasses.replace(cfg, artifact=str(folder / "model.elt"))  # a stored model needs no training shards
    try:
        corpus = load_corpus(cfg)
        opening = Stream(corpus.val.parts(0, 4 * BLOCK_TOKENS))
        opening.checked_hash(corpus.tokenizer.size)
        check_denominator(dataclasses.replace(corpus, val=opening), folder)
    except UserError as error:
        problem = str(error).replace("DATA_PATH=", "--data ").replace("TOKENIZER_PATH=", "--tokenizer ")
        raise UserError(problem.replace("TOKENIZER_PATH", "--tokenizer")) from None
    return Text(corpus, max_bytes)
