"""Between a document's bytes and its tokens, with nothing lost."""

from __future__ import annotations

import os

from train_elt import Tokenizer, UserError


def spell(tokenizer: Tokenizer, tokens: list[int]) -> bytes:
    """A document's text, without the space that some tokenizers add at its start."""
    text = tokenizer.decode(tokens)
    return text[1:] if tokens and tokenizer.loses_space[tokens[0]] else text


def exact_tokens(tokenizer: Tokenizer, data: bytes) -> list[int]:
    """Tokens that spell exactly these bytes."""
    try:
        text = data.decode("utf-8")
    except UnicodeDecodeError as error:
        raise UserError(f"the input is not UTF-8 text: byte {error.start} is {data[error.start]:#04x}") from None
    tokens = tokenizer.encode([text])[0]
    if (spelled := spell(tokenizer, tokens)) != data:
        altered = spelled.decode(errors="replace")
        at = len(os.path.commonprefix([text, altered]))
        line = text.count("\n", 0, at) + 1
        raise UserError(
            f"this run's tokenizer is lossy, and would alter the text: on line {line}, {text[at : at + 12]!a} would "
            f"come back as {altered[at : at + 12]!a}. A run on a tokenizer from `elt prepare` takes any UTF-8 text"
        )
    return tokens
