"""The tokenizer of a prepared folder: the user's own, or one trained on the text."""

from __future__ import annotations

import re
import string
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from train_elt import Tokenizer, read_file, require, train_tokenizer

FIXED_TOKENS = 4 + 256  # pad, BOS, EOS and UNK, then the bytes
CASEOPS_MARKERS = 4


def open_tokenizer(path: Path, caseops: bool) -> Tokenizer:
    tokenizer = Tokenizer(read_file(path, "--tokenizer"), f"--tokenizer {path}")
    require(tokenizer.bos_id >= 0, f"--tokenizer {path} has no BOS token to open documents with")
    require(tokenizer.folds_case or not caseops, f"--tokenizer {path} has no markers for --caseops: leave either out")
    return tokenizer


def fit_tokenizer(documents: Iterable[str], vocab_size: int, sample_bytes: int, caseops: bool) -> Tokenizer:
    """Train on the first documents.

    The trainer insists on a token for nearly every character that it sees, and Chinese alone has thousands. So it is
    shown only the commonest characters, and the others are spelt in bytes.
    """
    sample = []
    counts = Counter[str]()
    for text in documents:
        taken = text[:sample_bytes]
        sample.append(taken)
        counts.update(taken)
        sample_bytes -= len(taken.encode())
        if sample_bytes <= 0:
            break
    learned_tokens = vocab_size - FIXED_TOKENS
    flags = 0
    if caseops:  # the trainer sees a capital as its small letter
        learned_tokens -= CASEOPS_MARKERS
        flags = re.ASCII | re.IGNORECASE
        for capital in string.ascii_uppercase:
            counts[capital.lower()] += counts.pop(capital, 0)
    rare = [character for character, _ in counts.most_common()[learned_tokens * 3 // 4 :]]
    if rare:
        pattern = re.compile(f"[{re.escape(''.join(rare))}]+", flags)
        sample = [part for text in sample for part in pattern.split(text)]
    return train_tokenizer(sample, vocab_size, caseops)
