"""GPT-2 as the network under the mixer: it is about as strong as a top record, and anyone can download it."""

import hashlib
import io
import unicodedata
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from tqdm import tqdm
from transformers import AutoTokenizer, GPT2Model
from transformers.convert_slow_tokenizer import bytes_to_unicode
from transformers.pytorch_utils import Conv1D

from train_elt import write_file

MODEL = "openai-community/gpt2"
WINDOW, STRIDE = 1024, 512
HEAD_ROWS = 256


def is_impossible(piece: bytes) -> bool:
    """Whether the challenge's text cannot hold this piece. A mixer should get no credit for learning that."""
    text = piece.decode(errors="ignore")
    return any(gap in text for gap in ("\n", "\r", "\t", "  ")) or unicodedata.normalize("NFKC", text) != text


class Gpt2:
    """GPT-2's predictions for a list of documents, each scored alone and opened by the end-of-text token."""

    def __init__(self, documents: list[str], cache: Path) -> None:
        tokenizer = AutoTokenizer.from_pretrained(MODEL)
        self.model = GPT2Model.from_pretrained(MODEL, activation_function="gelu_pytorch_tanh").requires_grad_(False)
        self.dtype = torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32
        for module in self.model.modules():
            if isinstance(module, Conv1D):
                module.to(self.dtype)
                module.weight.data = module.weight.T.contiguous().T  # the layout that oneDNN multiplies fastest
        self.bos_id: int = tokenizer.eos_token_id
        byte_of = {letter: byte for byte, letter in bytes_to_unicode().items()}
        names = tokenizer.convert_ids_to_tokens(list(range(len(tokenizer))))
        self.pieces = [bytes(byte_of[letter] for letter in name) for name in names]
        self.pieces[self.bos_id] = b""
        encoded = tokenizer(documents, split_special_tokens=True, verbose=False)["input_ids"]
        self.targets = np.concatenate([[*ids, self.bos_id] for ids in encoded])
        impossible = np.array([is_impossible(piece) for piece in self.pieces])
        impossible[self.targets] = False  # text from another tokenizer may hold them
        self.logit_bias = torch.from_numpy(impossible) * -1e4

        cache.mkdir(parents=True, exist_ok=True)
        self.states = torch.cat([self.cached_states(ids, cache) for ids in tqdm(encoded, "GPT-2", unit="doc")])

    def cached_states(self, ids: list[int], cache: Path) -> torch.Tensor:
        """One file for each document, so that an interrupted run loses nothing."""
        key = hashlib.sha256(repr((ids, self.dtype)).encode()).hexdigest()
        path = cache / f"gpt2-{key[:32]}.npy"
        if not path.exists():
            np.save(buffer := io.BytesIO(), torch.cat(list(self.final_states(ids))).numpy())
            write_file(path, buffer.getvalue())
        return torch.from_numpy(np.load(path))

    def final_states(self, ids: list[int]) -> Iterator[torch.Tensor]:
        """The states that predict a document's tokens and its end, window by window."""
        inputs = torch.tensor([self.bos_id, *ids])
        done = 0
        for start in range(0, max(1, len(inputs) - WINDOW + STRIDE), STRIDE):
            window = inputs[start : start + WINDOW]
            with torch.autocast("cpu", torch.bfloat16, enabled=self.dtype == torch.bfloat16):
                states = self.model(window[None], use_cache=False).last_hidden_state[0]
            yield states[done - start :].half()
            done = start + len(window)

    def log_probs(self) -> Iterator[torch.Tensor]:
        """[rows, V] for consecutive targets."""
        # GPT-2's logits lie near -100, where bfloat16 is too coarse. Centred, they lose 4e-5 nats to rounding.
        head = self.model.wte.weight - self.model.wte.weight.mean(0)
        centre = self.states.float().mean(0)
        bias, head = head @ centre + self.logit_bias, head.to(self.dtype)
        for states in self.states.split(HEAD_ROWS):
            yield ((states - centre).to(self.dtype) @ head.T + bias).log_softmax(-1)
