"""Group relative policy optimization (Shao et al., DeepSeekMath, arXiv:2402.03300, section 4.1)."""

from __future__ import annotations

import copy
import dataclasses
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from eltkit.finetune.batches import Batch, Example, draw, respond
from eltkit.finetune.options import Rollouts
from eltkit.finetune.records import Problem
from eltkit.finetune.reward import Reward
from eltkit.finetune.tuner import Tuner
from eltkit.runs import Run
from eltkit.sample import Sampling, ends_of, prompt_tokens
from train_elt import Config, Model, Step, UserError

STD_FLOOR = 1e-4
SILENT_STEPS = 20  # steps without a difference in correctness inside any group, before a warning


def advantages(rewards: Tensor) -> Tensor:
    """Rewards [prompts, group], standardized within each group."""
    return (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, correction=0, keepdim=True) + STD_FLOOR)


def grpo_terms(new: Tensor, old: Tensor, reference: Tensor, advantage: Tensor, plan: Rollouts) -> dict[str, Tensor]:
    """Terms [B, T] from log-probabilities [B, T] under three policies, and each row's advantage [B, 1]."""
    ratio = (new - old).exp()
    plain = ratio * advantage
    bounded = ratio.clamp(1 - plan.clip, 1 + plan.clip) * advantage
    policy = -torch.minimum(plain, bounded)
    gap = reference - new
    kl = gap.expm1() - gap
    return {"loss": policy + plan.kl_weight * kl, "policy": policy, "kl": kl, "clipped": (bounded < plain).float()}


class Reinforced(Tuner):
    def __init__(self, base: Run, cfg: Config, problems: Sequence[Problem], reward: Reward, plan: Rollouts) -> None:
        data = [problem[1:] for problem in problems]
        super().__init__(base, cfg, "grpo", data, **dataclasses.asdict(plan), **reward.settings())
        self.problems = problems
        self.reward = reward
        self.rollouts = plan
        self.silent_steps = 0
        self.prompts = [prompt_tokens(base.tokenizer, problem.prompt) for problem in problems]
        self.model.eval()  # an edit's dropout would make the policy another than the one that was sampled
        self.reference = copy.deepcopy(self.model).requires_grad_(False)  # taken before any checkpoint is restored

    def notes(self) -> Iterator[str]:
        window = self.cfg.window
        yield f"problems:{len(self.problems)} loops:{self.rollouts.loops or self.cfg.l_max}"
        if long := sum(len(prompt) > window for prompt in self.prompts):
            yield f"warning: {long} prompts exceed the {window}-token window, so a response cannot see their starts"

    def sample(self, seed: int, step: int, group: int) -> tuple[list[int], list[Example]]:
        """A step's rollouts, group after group, and the problem of each."""
        numbers = [n for n in draw(seed, step, self.rollouts.batch, len(self.problems)) for _ in range(group)]
        prompts = [self.prompts[number] for number in numbers]
        generator = torch.Generator().manual_seed(int(np.random.default_rng([seed, step, 2]).integers(2**63)))
        responses = respond(
            self.model,
            prompts,
            self.reward.max_tokens,
            loops=self.rollouts.loops,
            sampling=Sampling(self.rollouts.temperature),
            generator=generator,
            stop=ends_of(self.tokenizer),
        )
        return numbers, list(map(Example, prompts, responses))

    def calibration_examples(self, number: int) -> list[Example]:
        return self.sample(self.cfg.seed + 1, number, 1)[1]

    def log_probs(self, model: Model, batch: Batch) -> Tensor:
        """Under the distribution that is sampled. They are 0 outside the responses, so no ratio overflows there."""
        return self.response_log_probs(model, batch, self.rollouts.loops, self.rollouts.temperature)

    def improve(self, examples: list[Example], advantage: Tensor, step: int, progress: float) -> dict[str, Tensor]:
        """Update on some rollouts, and return the last update's terms: means over a response, then over responses."""
        plan = self.rollouts
        batches = list(self.batches(examples))
        references = [self.log_probs(self.reference, batch) for batch in batches]
        olds = []
        for update in range(plan.updates):
            totals: dict[str, Any] = defaultdict(float)
            for number, batch in enumerate(batches):
                new = self.log_probs(self.model, batch)
                if not update:
                    olds.append(new.detach())
                terms = grpo_terms(new, olds[number], references[number], advantage[batch.numbers, None], plan)
                weights = batch.mask / batch.mask.sum(1, keepdim=True) / len(examples)
                (terms["loss"] * weights).sum().backward()
                for name, term in terms.items():
                    totals[name] += (term.detach() * weights).sum()
            totals["grad_norm"] = self.optimizer.step(step * plan.updates + update, progress)
        return totals

    def mark(self, numbers: Sequence[int], examples: Sequence[Example]) -> Tensor:
        """[3, prompts, group]: each rollout's reward, whether it is correct, and whether it has the format."""
        problems = [self.problems[number] for number in numbers]
        try:
            marks = self.reward.marks(self.base.tokenizer, problems, [example.response for example in examples])
        except UserError as error:  # a fault in the user's verifier must not cost the steps so far
            self.save()
            raise UserError(f"{error}; once that is mended, {self.how_to_resume()}") from None
        return torch.tensor(marks, dtype=torch.float64).T.unflatten(1, (-1, self.rollouts.group))

    def warn_if_nothing_teaches(self, correct: Tensor, formatted: Tensor) -> None:
        self.silent_steps = 0 if (correct != correct[:, :1]).any() else self.silent_steps + 1
        if self.silent_steps == SILENT_STEPS:
            self.log(
                f"warning: for {SILENT_STEPS} steps no response was more correct than another in its group, so "
                f"only the penalties teach ({correct.mean():.0%} correct, {formatted.mean():.0%} formatted): "
                "check --format, --max-tokens and the verifier, or fine-tune with `sft` first"
            )

    def learn(self, step: int, progress: float) -> Step:
        self.check_finite()  # nothing can be sampled from weights that are not
        numbers, examples = self.sample(self.cfg.seed, step, self.rollouts.group)
        rewards, correct, formatted = self.mark(numbers, examples)
        self.warn_if_nothing_teaches(correct, formatted)
        terms = self.improve(examples, advantages(rewards).flatten().float().to(self.world.device), step, progress)
        gradient_norm = terms.pop("grad_norm")
        figures = {
            "reward": rewards.mean().item(),
            "correct": correct.mean().item(),
            "formatted": formatted.mean().item(),
            "response_tokens": sum(len(example.response) for example in examples) / len(examples),
            "clipped": terms.pop("clipped").item(),
        }
        values = {"loops": self.rollouts.loops or self.cfg.l_max, "rollouts": figures}
        text = "reward:{reward:.3f} correct:{correct:.3f} formatted:{formatted:.3f} kl:{kl:.4f}"
        tokens = sum(example.length for example in examples)
        return Step(terms, gradient_norm, tokens, values, text.format(**figures, **terms))
