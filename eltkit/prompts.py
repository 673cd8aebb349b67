"""A prompt is a string, which may remember the conversation that it was made from."""

from __future__ import annotations

from typing import NamedTuple


class Turn(NamedTuple):
    role: str
    text: str
    is_learned: bool

    @property
    def line(self) -> str:
        return f"{self.role.capitalize()}: {self.text}\n"


class ChatPrompt(str):
    """A prompt that remembers its turns, for a model with a chat template of its own."""

    turns: list[Turn]


def messages_of(prompt: str) -> list[dict[str, str]]:
    if isinstance(prompt, ChatPrompt):
        return [{"role": turn.role, "content": turn.text} for turn in prompt.turns]
    return [{"role": "user", "content": prompt}]
