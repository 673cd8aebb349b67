"""Self-speculative greedy decoding: the model drafts with one pass, and checks its draft with all of them at once."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch

from eltkit.kvcache import Cache, Rereader, decoding, open_cache
from train_elt import Model


def likeliest(cache: Cache | Rereader, tokens: list[int], count: int) -> list[int]:
    """Read what is new in `tokens`, and give the likeliest token after each of the last `count`."""
    new = torch.tensor([tokens[cache.length :]], device=cache.model.embed.weight.device)
    hidden = cache.feed(new)
    return cache.model.logits(hidden[0, -count:], new[0, -count:]).argmax(-1).tolist()


def speculate(model: Model, prompt: Sequence[int], loops: int, lookahead: int) -> Iterator[list[int]]:
    """Greedy tokens without end, a round at a time: the part of a draft that held, then the deep model's next token."""
    tokens = list(prompt)
    drafter = open_cache(model, 1)
    checker = open_cache(model, loops)
    while True:
        draft: list[int] = []
        with decoding(model):
            for _ in range(lookahead):
                draft += likeliest(drafter, tokens + draft, 1)
            checked = likeliest(checker, tokens + draft, lookahead + 1)
        held = next((at for at, token in enumerate(draft) if token != checked[at]), lookahead)
        for cache in drafter, checker:
            cache.rewind(min(cache.length, len(tokens) + held))
        tokens += checked[: held + 1]
        yield checked[: held + 1]
