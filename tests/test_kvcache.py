"""Cached decoding against the script's full forward pass."""

import pytest
import support
import torch
from support import EVERY_PIECE

from eltkit.kvcache import MOST_FED, MOST_REWOUND, Cache

RECORD_PIECES = {"lane_start": 2, "input_smear": True, "gate_window": 6, "canonical_pairs": True}
SHAPES = {
    "tiny": {"attn_window": 12},
    "every piece": EVERY_PIECE | {"attn_window": 12},
    "every piece, documents joined": EVERY_PIECE | {"attn_window": 5, "doc_attention": False},
    "lanes, smear and pairs": EVERY_PIECE | RECORD_PIECES | {"attn_window": 12},
    "flat": {"l_max": 1, "attn_window": 1},
}


def random_model(**fields):
    """Under canonical pairs, half of all pairs are forbidden, so a wrong last token cannot go unseen."""
    model = support.random_model(**fields)
    if model.shape.canonical_pairs:
        size = model.shape.vocab_size
        model.forbidden = torch.rand(size, size, generator=torch.Generator().manual_seed(0)) < 0.5
    return model


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def text(model, rows, length):
    """Random tokens, so few that n-grams recur, and among them some that open documents."""
    generator = torch.Generator().manual_seed(length)
    tokens = torch.randint(3, (rows, length), generator=generator) * 100
    return tokens.masked_fill(torch.rand(rows, length, generator=generator) < 0.03, model.shape.bos_id)


def assert_same(model, hidden, expected):
    tokens = torch.zeros(hidden.shape[:-1], dtype=torch.int64)
    torch.testing.assert_close(model.logits(hidden, tokens), model.logits(expected, tokens), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("loops", [1, 2, 3, 4])
@pytest.mark.parametrize("shape", SHAPES)
def test_cached_logits_equal_the_full_pass(shape, loops):
    model = random_model(**SHAPES[shape])
    tokens, cache = text(model, 2, 160), Cache(model, loops)
    parts = tokens.split([1, 1, 7, 1, 20, *[1] * 10, 60, 1, 1, 50, *[1] * 8], 1)
    assert_same(model, torch.cat([cache.feed(part) for part in parts], 1), model(tokens, loops))


def test_a_window_of_the_callers_choice():
    model = random_model(**EVERY_PIECE)
    tokens, cache = text(model, 1, 30), Cache(model, window=3)
    hidden = torch.cat([cache.feed(part) for part in tokens.split(4, 1)], 1)
    assert_same(model, hidden, model(tokens, context=model.context(tokens, 3)))


@pytest.mark.parametrize("shape", SHAPES)
def test_padding_changes_no_row(shape):
    model, pads = random_model(**SHAPES[shape]), [0, 3, MOST_FED, MOST_FED + 9]
    tokens, cache = text(model, len(pads), MOST_FED + 16), Cache(model)
    real = torch.arange(MOST_FED + 10) >= torch.tensor(pads)[:, None]
    hidden = torch.cat([cache.feed(tokens[:, :-6], real), *map(cache.feed, tokens[:, -6:].split(1, 1))], 1)
    for row, pad in enumerate(pads):
        assert_same(model, hidden[row, pad:], model(tokens[row : row + 1, pad:])[0])


def test_rewinding_forgets_tokens_and_the_documents_they_opened():
    model = random_model(**SHAPES["every piece"])
    tokens, cache, parts = text(model, 2, 200), Cache(model), []
    for part in tokens.split(25, 1):
        length = cache.length
        for detour in text(model, 2, MOST_REWOUND).split(32, 1):
            cache.feed(detour)
        cache.rewind(length)
        parts.append(cache.feed(part))
    assert_same(model, torch.cat(parts, 1), model(tokens))
    with pytest.raises(ValueError, match="can be undone"):
        cache.rewind(200 - MOST_REWOUND)


def test_rows_can_be_dropped_and_copied():
    model = random_model(**SHAPES["every piece"])
    tokens, cache, rows = text(model, 3, 40), Cache(model), torch.tensor([2, 0, 0, 2])
    cache.feed(tokens[:, :30])
    cache.select(rows)
    assert_same(model, cache.feed(tokens[rows, 30:]), model(tokens[rows])[:, 30:])


def test_memory_follows_the_window_and_not_the_text():
    model = random_model(attn_window=12)
    cache, sizes = Cache(model, 1), []
    for _ in range(2):
        for part in text(model, 1, 600).split(20, 1):
            cache.feed(part)
        sizes.append(sum(tape.data.numel() for tape in cache.tapes.values()))
    assert sizes[0] == sizes[1]


def test_a_new_piece_needs_nothing_but_the_hooks():
    def with_convolution(x, branch, context):
        before = context.previous(x)
        return torch.stack([x.erf(), before, 1 - context.previous(before)]).mean(0)

    model = random_model()
    model.blocks[1].read = with_convolution
    tokens, cache = text(model, 1, 12), Cache(model)
    assert_same(model, torch.cat([cache.feed(part) for part in tokens.split(1, 1)], 1), model(tokens))
