"""A network's tokenizer, held to one rule: a document's tokens decode to exactly that document."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from typing import Any

from sentencepiece import SentencePieceProcessor

from train_elt import Tokenizer, UserError, require

SPACE_MARK = "\u2581"


class Vocabulary:
    """The network reads `opener` before a document, and pays for `ender` after it."""

    name: str
    pieces: list[bytes]  # each token's bytes. They only inform the mixer: the score divides by the text's own
    opener: int
    ender: int

    def encode(self, text: str) -> list[int]:
        raise NotImplementedError

    def decode(self, tokens: list[int]) -> str:
        raise NotImplementedError

    def exact_tokens(self, text: str) -> list[int]:
        tokens = self.encode(text)
        returned = self.decode(tokens)
        if returned != text and text.startswith(" "):  # some tokenizers take the first space for one of their own
            tokens = self.encode(" " + text)
            returned = self.decode(tokens)
        if returned != text:
            at = len(os.path.commonprefix([text, returned]))
            raise UserError(
                f"the tokenizer of {self.name} cannot give the text back, so its score would be no code length: "
                f"{text[at : at + 12]!a} comes back as {returned[at : at + 12]!a}"
            )
        return tokens


class ScriptVocabulary(Vocabulary):
    """A SentencePiece model, as the challenge's scripts use it."""

    def __init__(self, tokenizer: Tokenizer, name: str) -> None:
        require(tokenizer.bos_id >= 0, f"the tokenizer of {name} has no BOS to open a document with")
        self.tokenizer = tokenizer
        self.name = name
        self.pieces = tokenizer.pieces
        self.opener = self.ender = tokenizer.bos_id

    def encode(self, text: str) -> list[int]:
        return self.tokenizer.encode([text])[0]

    def decode(self, tokens: list[int]) -> str:
        text = self.tokenizer.decode(tokens).decode(errors="replace")
        return text[1:] if tokens and self.tokenizer.loses_space[tokens[0]] else text


class TransformersVocabulary(Vocabulary):
    """One without a BOS opens documents with its EOS, which is what stood before them in training."""

    def __init__(self, tokenizer: Any, name: str) -> None:
        self.tokenizer = tokenizer
        self.name = name
        added = tokenizer.added_tokens_decoder
        self.special = {*tokenizer.all_special_ids, *(token for token in added if added[token].special)}
        marks = [token for token in (tokenizer.bos_token_id, tokenizer.eos_token_id) if token is not None]
        require(marks, f"the tokenizer of {name} has neither a BOS nor an EOS, so nothing can open or end a document")
        self.opener = marks[0]
        self.ender = marks[-1]

        tokens = tokenizer.get_vocab()
        require(len(tokens) > len(self.special), f"{name} has no tokenizer: save one beside the model")
        returned = tokenizer.decode(self.encode("a"), clean_up_tokenization_spaces=False)
        self.added_space = " " if returned == " a" else ""
        spell = byte_level_speller() if tokenizer.convert_tokens_to_string(["a", "Ġa"]) == "a a" else piece_bytes
        self.pieces = [b""] * (max(tokens.values()) + 1)
        for piece, token in tokens.items():
            if token not in self.special:
                self.pieces[token] = piece_bytes(piece) if token in added else spell(piece)

    def encode(self, text: str) -> list[int]:
        tokens = self.tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True, verbose=False)
        if self.special.isdisjoint(tokens):
            return tokens
        return [part for token in tokens for part in self.as_text(token)]

    def as_text(self, token: int) -> list[int]:
        """A unigram model finds its special tokens in text as it finds any piece. They are spelt letter by letter."""
        if token not in self.special:
            return [token]
        letters = self.tokenizer.convert_tokens_to_ids(list(self.tokenizer.convert_ids_to_tokens(token)))
        return [letter for letter in letters if letter is not None and letter not in self.special]

    def decode(self, tokens: list[int]) -> str:
        return self.tokenizer.decode(tokens, clean_up_tokenization_spaces=False).removeprefix(self.added_space)


def piece_bytes(piece: str) -> bytes:
    """In SentencePiece's notation."""
    if byte := re.fullmatch("<0x([0-9A-F]{2})>", piece):
        return bytes.fromhex(byte[1])
    return piece.replace(SPACE_MARK, " ").encode()


def byte_level_speller() -> Callable[[str], bytes]:
    """For GPT-2's notation, in which each byte has a printable letter."""
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    as_latin1 = {ord(letter): byte for byte, letter in bytes_to_unicode().items()}
    return lambda piece: piece.translate(as_latin1).encode("latin-1", errors="replace")


def vocabulary_of(tokenizer: Any, name: str) -> Vocabulary:
    """From a SentencePiece model or its path, or from a Transformers tokenizer."""
    if isinstance(tokenizer, SentencePieceProcessor):
        return ScriptVocabulary(Tokenizer(tokenizer.serialized_model_proto(), f"the tokenizer of {name}"), name)
    if isinstance(tokenizer, str | os.PathLike):
        with open(tokenizer, "rb") as file:
            return ScriptVocabulary(Tokenizer(file.read(), str(tokenizer)), name)
    return TransformersVocabulary(tokenizer, name)
