"""The loop that the encoder and the decoder share, on one thread.

They differ only in where the next token comes from, so both compute the same probabilities to the bit, and neither can
see a token before it is coded.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from tqdm import tqdm

from eltkit.codec.stepper import open_stepper
from eltkit.runs import Run
from train_elt import require


@contextmanager
def one_thread() -> Iterator[None]:
    """Sums that are split among threads round differently for each number of threads."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


@one_thread()
@torch.no_grad()
def replay(run: Run, count: int, next_token: Callable[[np.ndarray], int], progress: bool = False) -> np.ndarray:
    """Score one document of `count` tokens as `headline_nats` does. `next_token` gets each distribution [V] in turn."""
    cfg = run.cfg
    script = run.script
    tokens = np.full(count + 1, max(run.tokenizer.bos_id, 0))
    if not count:
        return tokens[1:]
    windows = script.Windows.plan(cfg, count)
    chunk = windows.chunk(cfg)
    model = run.model
    learner = None
    if cfg.ttt_of_all_weights and len(windows) > chunk:
        model = copy.deepcopy(model)  # the learner changes it
        learner = script.Learner(model, cfg, script.World())
    network = open_stepper(model, cfg.loops, windows.attention, min(windows.span, count))
    mixer = script.Mixer(cfg, run.tokenizer.pieces, run.tokenizer.bos_id, int(tokens[0]))
    with tqdm(total=count, unit=" tokens", delay=2, leave=False, disable=None if progress else True) as bar:
        for span in range(len(windows)):
            first = windows.first(span)
            if learner and span and span % chunk == 0:
                learner.learn(tokens[windows.first(span - chunk) : first + 1])
            network.restart(tokens[span * windows.stride : first])
            for target in range(first, windows.first(span + 1)):
                log_probs = network.feed(int(tokens[target]))
                require(log_probs.numpy()[0] <= 0, "the network's output is not finite: lower TTT_LR, if TTT is on")
                token = next_token(mixer.predict(log_probs))
                mixer.update(token)
                tokens[target + 1] = token
                bar.update()
    return tokens[1:]
