"""Models that answer prompts for another to learn from: a run of ours, or a Hugging Face causal model."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from eltkit.errors import first_line
from eltkit.finetune.batches import respond, response_text
from eltkit.finetune.options import Lesson
from eltkit.finetune.records import Problem
from eltkit.finetune.reward import spaced_as_coded
from eltkit.finetune.starts import names_a_run, open_to_answer
from eltkit.hub_tokenizer import HubTokenizer
from eltkit.runs import Run
from eltkit.sample import Sampling, ends_of, prompt_tokens
from eltkit.score.cache import identity
from eltkit.score.hub import load_pretrained, native_dtype
from eltkit.score.network import best_device
from eltkit.score.pretrained import longest_window
from train_elt import UserError, require

STOP_EVERY = 8  # tokens between two searches for --stop, each of which decodes the responses

Tick = Callable[[int], None]  # is told of each count of new tokens


class Reply(NamedTuple):
    text: str
    ended: bool  # and was not cut off


class Teacher(Protocol):
    weights: str  # their hash

    def answer(self, problems: Sequence[Problem], generator: torch.Generator, tick: Tick) -> list[Reply]: ...

    def spaced(self, answer: str) -> str:
        """A right answer, without any spacing that this teacher cannot write."""


def up_to_stop(reply: Reply, lesson: Lesson) -> Reply:
    stop = re.search(lesson.stop, reply.text) if lesson.stop else None
    return Reply(reply.text[: stop.start()], ended=True) if stop else reply


def sampling_of(lesson: Lesson) -> Sampling:
    return Sampling(lesson.temperature, top_p=lesson.top_p)


class RunTeacher:
    def __init__(self, run: Run, lesson: Lesson) -> None:
        require(lesson.loops <= 1 or run.cfg.l_max > 1, f"--loops {lesson.loops}: {run.folder} is flat, with one pass")
        self.weights = run.model_sha256
        self.model = run.model.to(best_device())
        self.tokenizer = run.tokenizer
        self.lesson = lesson

    def answer(self, problems: Sequence[Problem], generator: torch.Generator, tick: Tick) -> list[Reply]:
        lesson = self.lesson
        ends = ends_of(self.tokenizer)
        prompts = [prompt_tokens(self.tokenizer, problem.prompt) for problem in problems]
        options = dict(loops=lesson.loops, sampling=sampling_of(lesson), generator=generator, stop=ends)
        responses = respond(self.model, prompts, lesson.max_tokens, **options)
        tick(sum(map(len, responses)))
        replies = [
            Reply(response_text(self.tokenizer, problem.prompt, tokens), ended=tokens[-1] in ends)
            for problem, tokens in zip(problems, responses, strict=True)
        ]
        return [up_to_stop(reply, lesson) for reply in replies]

    def spaced(self, answer: str) -> str:
        return spaced_as_coded(self.tokenizer, answer)


def cache_name(model: Any) -> str:
    """Transformers renamed it in the course of version 5. Empty if the model keeps none."""
    accepted = inspect.signature(model.forward).parameters
    return next((name for name in ("past_key_values", "cache") if name in accepted), "")


class Rows:
    """Prompts that a Hugging Face model goes on from. Its own `generate` would keep computing rows that have ended."""

    def __init__(self, model: Any, prompts: Sequence[list[int]]) -> None:
        self.model = model
        self.accepted = inspect.signature(model.forward).parameters
        self.cache_name = cache_name(model)
        self.cache: Any = None
        distinct = {prompt: row for row, prompt in enumerate(dict.fromkeys(map(tuple, prompts)))}
        width = max(map(len, distinct))
        padded = torch.tensor([[-1] * (width - len(prompt)) + list(prompt) for prompt in distinct], device=model.device)
        self.mask = padded[:, :0]
        self.feed(padded)
        self.select([distinct[tuple(prompt)] for prompt in prompts])

    def feed(self, tokens: Tensor) -> None:
        """Tokens [B, T], with -1 for padding. `logits` [B, V] are then those of the next."""
        self.mask = torch.cat([self.mask, (tokens >= 0).long()], 1)
        positions = (self.mask.cumsum(1)[:, -tokens.size(1) :] - 1).clamp(min=0)
        optional = {self.cache_name: self.cache, "position_ids": positions, "logits_to_keep": 1}
        output = self.model(
            input_ids=tokens.clamp(min=0),
            attention_mask=self.mask,
            use_cache=True,
            **{name: value for name, value in optional.items() if name in self.accepted},
        )
        self.cache = output[self.cache_name]
        self.logits = output.logits[:, -1].float()

    def select(self, rows: list[int]) -> None:
        if rows != list(range(len(self.mask))):
            index = torch.tensor(rows, device=self.mask.device)
            self.cache.reorder_cache(index)
            self.mask = self.mask[index]
            self.logits = self.logits[index]


class HubTeacher:
    def __init__(self, name: str, lesson: Lesson) -> None:
        require(not lesson.loops, f"--loops is for a run of ours, and {name} is none")
        model, tokenizer = load_pretrained(name)
        keeps_keys = cache_name(model) and hasattr(model.config.get_text_config(), "num_attention_heads")
        require(keeps_keys, f"{name} cannot teach: a {model.config.model_type} model has no cache of keys and values")
        self.name = name
        self.lesson = lesson
        self.weights = identity(model, "")
        self.model = model.to(best_device()) if native_dtype(model) == model.dtype else model.float()
        self.tokenizer = HubTokenizer(name, tokenizer, model, lesson.chat_template)
        self.positions = longest_window(model.config) or torch.inf

    def reply(self, prompt: list[int], response: list[int]) -> Reply:
        ended = bool(response) and response[-1] in self.tokenizer.ends
        return up_to_stop(Reply(self.tokenizer.text_after(prompt, response), ended), self.lesson)

    def goes_on(self, prompt: list[int], response: list[int]) -> bool:
        if len(response) >= min(self.lesson.max_tokens, self.positions - len(prompt)):
            return False
        if response and response[-1] in self.tokenizer.ends:
            return False
        looks_for_stop = self.lesson.stop and len(response) % STOP_EVERY == STOP_EVERY - 1
        return not (looks_for_stop and self.reply(prompt, response).ended)

    @torch.inference_mode()
    def generate(self, prompts: list[list[int]], generator: torch.Generator, tick: Tick) -> list[list[int]]:
        """A prompt that fills the model's positions gets no tokens."""
        sampling = sampling_of(self.lesson)
        responses: list[list[int]] = [[] for _ in prompts]
        live = [number for number, prompt in enumerate(prompts) if self.goes_on(prompt, [])]
        if not live:
            return responses
        rows = Rows(self.model, [prompts[number] for number in live])
        while True:
            tokens = sampling.draw(rows.logits, generator)
            for number, token in zip(live, tokens.tolist(), strict=True):
                responses[number].append(token)
            tick(len(live))
            going = [row for row, number in enumerate(live) if self.goes_on(prompts[number], responses[number])]
            if not going:
                return responses
            live = [live[row] for row in going]
            rows.select(going)
            rows.feed(tokens[going, None])

    def answer(self, problems: Sequence[Problem], generator: torch.Generator, tick: Tick) -> list[Reply]:
        prompts = [self.tokenizer.prompt_tokens(problem.prompt) for problem in problems]
        try:
            responses = self.generate(prompts, generator, tick)
        except (IndexError, RuntimeError) as error:
            advice = "if it lacks memory, lower --batch and add --resume"
            raise UserError(f"{self.name} fails on {problems[0].place}: {first_line(error)}; {advice}") from error
        return list(map(self.reply, prompts, responses))

    def spaced(self, answer: str) -> str:
        return answer


def open_teacher(name: str, lesson: Lesson, run_script: bool) -> Teacher:
    if not names_a_run(name):
        return HubTeacher(name, lesson)
    return RunTeacher(open_to_answer(name, lesson.chat_template, run_script), lesson)
