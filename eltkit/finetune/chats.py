"""Conversations, in the `messages` and ShareGPT forms, as prompts and responses.

Each of the assistant's turns is an example of its own, with the turns before it as its prompt. A response ends with
BOS, which nothing may cross, so one row could not both teach a turn to end and show it to the next.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from eltkit.errors import require
from eltkit.prompts import ChatPrompt, Turn
from eltkit.recordfiles import value_text

ASSISTANT = "assistant"
ROLES = {"human": "user"} | dict.fromkeys(["gpt", "chatgpt", "bing", "bard", "bot", "model"], ASSISTANT)
CUE = "Assistant:"


def content_text(content: object, subject: str) -> str:
    """A message's content, which may be a list of parts."""
    if not isinstance(content, list):
        return value_text(content, subject)
    is_text = all(isinstance(part, dict) and part.get("type") == "text" for part in content)
    require(is_text, f"{subject} has a part that is not text, and the model reads only text")
    return "".join(value_text(part.get("text"), subject) for part in content)


def read_turn(message: Any, subject: str) -> Turn:
    keys = set(message) if isinstance(message, dict) else set()
    role_key, text_key = ("role", "content") if "role" in keys else ("from", "value")
    require({role_key, text_key} <= keys, f"{subject} needs 'role' and 'content', or 'from' and 'value'")
    require(not message.get("tool_calls"), f"{subject} has 'tool_calls': write them as text in its content")
    name = value_text(message[role_key], f"{subject}'s role").strip().lower()
    require(name, f"{subject} has an empty role")
    role = ROLES.get(name, name)
    text = content_text(message[text_key], subject).strip()
    return Turn(role, text, is_learned=role == ASSISTANT and message.get("weight") != 0)


def read_turns(messages: list[Any], subject: str) -> list[Turn]:
    return [read_turn(message, f"{subject}, message {number}") for number, message in enumerate(messages, 1)]


def chat_prompt(turns: list[Turn]) -> ChatPrompt:
    prompt = ChatPrompt("".join(turn.line for turn in turns) + CUE)
    prompt.turns = turns
    return prompt


def chat_pairs(turns: list[Turn]) -> Iterator[tuple[str, str]]:
    for number, turn in enumerate(turns):
        if turn.is_learned and turn.text:
            yield chat_prompt(turns[:number]), f" {turn.text}"
