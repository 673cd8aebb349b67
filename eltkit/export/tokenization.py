"""The tokenizer of an Elastic Looped Transformer, for Hugging Face Transformers.

`elt export` writes this file: the tokenizer as train_elt.py defines it, then the class that wraps it.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizer

from eltkit.export.conventions import BOUNDARY
from train_elt import Speller, Tokenizer


class EltTokenizer(PreTrainedTokenizer):
    """Gives exactly the tokens that the model was trained on, which a converted tokenizer does not for every text."""

    vocab_files_names = {"vocab_file": "tokenizer.model"}
    model_input_names = ["input_ids", "attention_mask"]

    def __init__(self, vocab_file: str, **kwargs: Any) -> None:
        self.core = Tokenizer(Path(vocab_file).read_bytes())
        has_bos = self.core.bos_id >= 0
        if kwargs.get("eos_token") == BOUNDARY:  # Transformers would add a token of that name
            del kwargs["eos_token"]
        super().__init__(**kwargs | {"special_tokens_pattern": "bos" if has_bos else "none"})
        if has_bos and "eos_token" not in kwargs:
            self.eos_token = BOUNDARY

    @property
    def vocab_size(self) -> int:
        return self.core.size

    def get_vocab(self) -> dict[str, int]:
        return {self._convert_id_to_token(token): token for token in range(self.core.size)} | self.added_tokens_encoder

    def _tokenize(self, text: str, **kwargs: Any) -> list[str]:
        tokens, *others = self.core.encode(text.split(BOUNDARY) if self.core.bos_id >= 0 else [text])
        for document in others:
            tokens += [self.core.bos_id, *document]
        return [self._convert_id_to_token(token) for token in tokens]

    def _convert_token_to_id(self, token: str) -> int:
        return self.core.bos_id if token == BOUNDARY else self.core.processor.piece_to_id(token)

    def _convert_id_to_token(self, index: int) -> str:
        return self.core.processor.id_to_piece(index)

    def convert_tokens_to_string(self, tokens: list[str]) -> str:
        return self._decode([self._convert_token_to_id_with_added_voc(token) for token in tokens])

    def _decode(self, token_ids: int | list[int], skip_special_tokens: bool = False, *args: Any, **kwargs: Any) -> str:
        core = self.core
        added = self.added_tokens_decoder
        speller = Speller(core)
        parts = []
        opens = False
        for token in [token_ids] if isinstance(token_ids, int) else token_ids:
            if token in added:
                parts.append(b"" if skip_special_tokens and added[token].special else added[token].content.encode())
                speller = Speller(core)  # a CaseOps marker does not reach past a special token
            else:
                parts.append(speller(token)[int(opens and core.loses_space[token]) :])
            opens = token == core.bos_id
        return b"".join(parts).decode(errors="replace")

    def save_vocabulary(self, save_directory: str, filename_prefix: str | None = None) -> tuple[str]:
        path = Path(save_directory, "-".join(filter(None, [filename_prefix, "tokenizer.model"])))
        path.write_bytes(self.core.proto)
        return (str(path),)
