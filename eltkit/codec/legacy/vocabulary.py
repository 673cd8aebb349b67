"""The bytes that format 1 gives each token."""

from __future__ import annotations

from collections.abc import Sequence

import sentencepiece as spm

SPACE_MARK = chr(0x2581)  # SentencePiece's stand-in for a space


class Vocabulary:
    def __init__(self, proto: bytes) -> None:
        self.processor = processor = spm.SentencePieceProcessor()
        processor.LoadFromSerializedProto(proto)
        self.bos_id = processor.bos_id()
        self.pieces = [self.piece_bytes(token) for token in range(processor.vocab_size())]
        self.alters_first_space = any(self.joined(processor.encode(text)) != text for text in (b"a", b" a"))

    def piece_bytes(self, token: int) -> bytes:
        processor = self.processor
        if processor.is_control(token) or processor.is_unknown(token) or processor.is_unused(token):
            return b""
        piece = processor.id_to_piece(token)
        if processor.is_byte(token):
            return bytes([int(piece[1:-1], 16)])
        return piece.replace(SPACE_MARK, " ").encode()

    def joined(self, tokens: Sequence[int]) -> bytes:
        return b"".join(self.pieces[token] for token in tokens)

    def spell(self, tokens: Sequence[int]) -> bytes:
        """A document's text, without the space that some tokenizers add at its start."""
        text = self.joined(tokens)
        if tokens and self.alters_first_space and self.processor.id_to_piece(tokens[0]).startswith(SPACE_MARK):
            return text[1:]
        return text
