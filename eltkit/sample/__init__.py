"""Drawing tokens and text from a run's model, in batches or as a stream."""

from __future__ import annotations

import codecs
import itertools
import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from eltkit.arguments import MOST_LOOPS
from eltkit.hub_tokenizer import HubContinuation, HubTokenizer
from eltkit.kvcache import MOST_REWOUND, Cache, Rereader, decoding, open_cache
from eltkit.runs import Run
from eltkit.sample.speculative import speculate
from train_elt import Model, Speller, Tokenizer, UserError, require

BATCH_ROWS = 64  # of text at a time, which bounds the cache however many prompts there are


@dataclass(frozen=True)
class Sampling:
    """How a token is drawn. The temperature applies first, then top-k, then top-p."""

    temperature: float = 1.0  # 0: always the likeliest token
    top_k: int = 0  # 0: no limit
    top_p: float = 1.0
    lookahead: int = 0  # greedy only: tokens drafted at L = 1 and then checked together, which changes only the speed

    def __post_init__(self) -> None:
        require(0 <= self.temperature < math.inf, f"a temperature of {self.temperature} is impossible: give 0 or more")
        require(self.top_k >= 0, f"a top-k of {self.top_k} is impossible: give a count, or 0 for no limit")
        require(0 < self.top_p <= 1, f"a top-p of {self.top_p} is impossible: give more than 0 and at most 1")
        require(0 <= self.lookahead <= MOST_REWOUND, f"a lookahead is 0 to {MOST_REWOUND}, not {self.lookahead}")
        require(
            not (self.lookahead and self.temperature), "a lookahead needs greedy decoding: set the temperature to 0"
        )

    def draw(self, logits: Tensor, generator: torch.Generator | None = None) -> Tensor:
        """A token [B] for each row of logits [B, V]."""
        if not self.temperature:
            return logits.argmax(-1)
        ranked = None
        if self.top_k or self.top_p < 1:
            logits, ranked = logits.topk(min(self.top_k or logits.size(1), logits.size(1)))
        totals = ((logits - logits.amax(-1, keepdim=True)).double() / self.temperature).exp().cumsum(-1)
        # The nucleus ends with the token that takes the total to top_p.
        last = torch.searchsorted(totals, totals[:, -1:] * self.top_p)
        device = generator.device if generator else logits.device
        uniform = torch.rand(len(logits), 1, generator=generator, dtype=torch.float64, device=device).to(logits.device)
        drawn = torch.searchsorted(totals, (1 - uniform) * totals.gather(1, last))
        return (drawn if ranked is None else ranked.gather(1, drawn))[:, 0]


UNCHANGED, GREEDY = Sampling(), Sampling(temperature=0)


def read_prompts(cache: Cache | Rereader, prompts: Sequence[Sequence[int]]) -> Tensor:
    """Feed prompts of any lengths, and give the logits [B, V] at the end of each. Equal prompts are read once."""
    device = cache.model.embed.weight.device
    width = max(map(len, prompts))
    distinct = {prompt: row for row, prompt in enumerate(dict.fromkeys(map(tuple, prompts)))}
    padded = torch.tensor([[-1] * (width - len(prompt)) + list(prompt) for prompt in distinct], device=device)
    hidden = cache.feed(padded.clamp(min=0), padded >= 0)
    rows = torch.tensor([distinct[tuple(prompt)] for prompt in prompts], device=device)
    cache.select(rows)
    return cache.model.logits(hidden[rows, -1], padded[rows, -1])


def stream_tokens(
    model: Model,
    prompts: Sequence[Sequence[int]],
    max_tokens: int,
    *,
    loops: int = 0,
    sampling: Sampling = UNCHANGED,
    generator: torch.Generator | None = None,
    stop: int | Collection[int] | None = None,
) -> Iterator[dict[int, int]]:
    """Each step's new tokens, by their row's index in `prompts`. A row ends once it has drawn a `stop`."""
    stops = set(stop) if isinstance(stop, Collection) else {stop}
    vocab_size = model.shape.vocab_size
    require(0 <= loops <= MOST_LOOPS, f"{loops} passes are impossible: give 1 to {MOST_LOOPS}, or 0 for L_MAX")
    require(loops <= 1 or model.shape.l_max > 1, "this model is flat (L_MAX=1), so it has only one pass")
    require(0 <= max_tokens < 2**63, f"{max_tokens} new tokens are impossible: give 0 to 2^63 - 1")
    require(all(map(len, prompts)), "a prompt needs at least one token, such as BOS")
    require(all(0 <= t < vocab_size for p in prompts for t in p), f"a prompt has a token outside 0 to {vocab_size - 1}")
    if sampling.lookahead:  # drafts hold for different lengths, so rows cannot share a pass
        for row, prompt in enumerate(prompts):
            rounds = speculate(model, prompt, loops, sampling.lookahead)
            for token in itertools.islice(itertools.chain.from_iterable(rounds), max_tokens):
                yield {row: token}
                if token in stops:
                    break
        return
    cache = open_cache(model, loops)
    live = list(range(len(prompts)))
    tokens = None  # the last token of each live row
    for _ in range(max_tokens):
        if not live:
            return
        with decoding(model):  # left before each yield, since the caller's code runs there
            if tokens is None:
                logits = read_prompts(cache, prompts)
            else:
                logits = model.logits(cache.feed(tokens[:, None])[:, 0], tokens)
            tokens = sampling.draw(logits, generator)
            step = dict(zip(live, tokens.tolist(), strict=True))
            if not stops.isdisjoint(step.values()):
                going = tokens.new_tensor([at for at, row in enumerate(live) if step[row] not in stops])
                cache.select(going)
                tokens = tokens[going]
                live = [row for row in live if step[row] not in stops]
        yield step


def generate(
    model: Model,
    prompts: Sequence[Sequence[int]],
    max_tokens: int,
    *,
    loops: int = 0,
    sampling: Sampling = UNCHANGED,
    generator: torch.Generator | None = None,
    stop: int | Collection[int] | None = None,
) -> list[list[int]]:
    """Each prompt's new tokens. They end with `stop` if it was drawn."""
    rows: list[list[int]] = [[] for _ in prompts]
    steps = stream_tokens(model, prompts, max_tokens, loops=loops, sampling=sampling, generator=generator, stop=stop)
    for step in steps:
        for row, token in step.items():
            rows[row].append(token)
    return rows


def ends_of(tokenizer: Tokenizer | HubTokenizer) -> set[int]:
    """The tokens that end a text."""
    return tokenizer.ends if isinstance(tokenizer, HubTokenizer) else {tokenizer.bos_id}


def prompt_tokens(tokenizer: Tokenizer | HubTokenizer, prompt: str) -> list[int]:
    """A prompt as the start of a document, or of a chat."""
    try:
        prompt.encode()
    except UnicodeEncodeError:
        raise UserError(f"the prompt {prompt!a} is not UTF-8") from None
    if isinstance(tokenizer, HubTokenizer):
        return tokenizer.prompt_tokens(prompt)
    opening = [tokenizer.bos_id] if tokenizer.bos_id >= 0 else []
    return opening + tokenizer.encode([prompt])[0]


class Continuation:
    """The text that follows a prompt, a token at a time."""

    def __init__(self, tokenizer: Tokenizer, prompt: str, tokens: Sequence[int]) -> None:
        self.tokenizer = tokenizer
        self.decoder = codecs.getincrementaldecoder("utf-8")("replace")  # a character may span tokens
        self.speller = Speller(tokenizer)  # it reads the prompt too, whose last word may go on in capitals
        spelt = b"".join(map(self.speller, tokens))
        # The text is yet to start, or ends with a space that the tokenizer stripped and the model will repeat.
        self.needs_no_space = not spelt or (prompt[-1:].isspace() and not spelt[-1:].isspace())

    def add(self, token: int) -> str:
        piece = self.speller(token)
        added_space = int(self.needs_no_space and self.tokenizer.loses_space[token])
        self.needs_no_space &= not piece
        return self.decoder.decode(piece[added_space:])

    def end(self) -> str:
        return self.decoder.decode(b"", final=True)


def continuation_of(
    tokenizer: Tokenizer | HubTokenizer, prompt: str, tokens: Sequence[int]
) -> Continuation | HubContinuation:
    if isinstance(tokenizer, HubTokenizer):
        return HubContinuation(tokenizer, tokens)
    return Continuation(tokenizer, prompt, tokens)


def stream_batch(
    run: Run, prompts: Sequence[str], max_tokens: int, loops: int, sampling: Sampling, generator: torch.Generator
) -> Iterator[tuple[int, str]]:
    tokenizer = run.tokenizer
    rows = [prompt_tokens(tokenizer, prompt) for prompt in prompts]
    continuations = [continuation_of(tokenizer, *pair) for pair in zip(prompts, rows, strict=True)]
    for step in stream_tokens(
        run.model, rows, max_tokens, loops=loops, sampling=sampling, generator=generator, stop=ends_of(tokenizer)
    ):
        for row, token in step.items():
            if text := continuations[row].add(token):
                yield row, text
    for row, continuation in enumerate(continuations):
        if text := continuation.end():
            yield row, text


def seeded(seed: int | None) -> torch.Generator:
    require(seed is None or 0 <= seed < 2**63, f"a seed of {seed} is impossible: give 0 to 2^63 - 1")
    generator = torch.Generator()
    return generator.manual_seed(generator.seed() if seed is None else seed)


def batches(prompts: Sequence[str]) -> Iterator[tuple[int, Sequence[str]]]:
    """Each batch, after the index of its first prompt."""
    require(not isinstance(prompts, str), "prompts are a list of strings: put a single one in brackets")
    for start in range(0, len(prompts), BATCH_ROWS):
        yield start, prompts[start : start + BATCH_ROWS]


def stream_text(
    run: Run,
    prompts: Sequence[str],
    max_tokens: int = 256,
    *,
    loops: int = 0,
    sampling: Sampling = UNCHANGED,
    seed: int | None = None,
) -> Iterator[tuple[int, str]]:
    """Pairs of a prompt's index and more of its continuation, which ends where the model ends the document."""
    generator = seeded(seed)
    for start, batch in batches(prompts):
        for row, text in stream_batch(run, batch, max_tokens, loops, sampling, generator):
            yield start + row, text


def completions(
    run: Run, prompts: Sequence[str], max_tokens: int, loops: int, sampling: Sampling, seed: int | None
) -> Iterator[str]:
    """Each prompt's continuation, as soon as its batch is complete."""
    generator = seeded(seed)
    for _, batch in batches(prompts):
        texts = [""] * len(batch)
        for row, text in stream_batch(run, batch, max_tokens, loops, sampling, generator):
            texts[row] += text
        yield from texts


def complete(
    run: Run,
    prompts: Sequence[str],
    max_tokens: int = 256,
    *,
    loops: int = 0,
    sampling: Sampling = UNCHANGED,
    seed: int | None = None,
) -> list[str]:
    """Each prompt's continuation."""
    return list(completions(run, prompts, max_tokens, loops, sampling, seed))
