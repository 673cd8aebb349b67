"""A Hugging Face tokenizer, with the way in which its model reads a prompt and ends a response."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from eltkit.errors import first_line, user_error
from eltkit.prompts import messages_of

JOINING_SPACE = re.compile(r"\A (?=\S)")  # it parts a response from a plain prompt, and a chat's turn needs none
THOUGHT_START = "<think>\n"
THOUGHT_END = "</think>"


class Frame(NamedTuple):
    """What a chat template writes around a response."""

    lead: str = ""  # after the prompt, such as Qwen3's empty thought or Llama 2's space
    tail: str = ""


def frame_of(tokenizer: Any) -> Frame:
    """It is empty if the template shows none for a plain question."""
    mark = "RESPONSE_MARK"
    question = messages_of("?")
    try:
        opening = tokenizer.apply_chat_template(question, add_generation_prompt=True, tokenize=False)
        whole = tokenizer.apply_chat_template([*question, {"role": "assistant", "content": mark}], tokenize=False)
    except Exception:  # it may still accept the user's conversations
        return Frame()
    before, found, tail = whole.partition(mark)
    return Frame(before[len(opening) :] if found and before.startswith(opening) else "", tail)


class HubTokenizer:
    """`encode` and `decode` are as the script's Tokenizer has them."""

    def __init__(self, name: str, inner: Any, model: Any, chat_template: bool) -> None:
        self.name = name
        self.inner = inner
        self.rows = model.config.get_text_config().vocab_size  # of the model's table
        self.chats = bool(inner.chat_template) and chat_template
        listed = model.generation_config.eos_token_id
        self.ends = {inner.eos_token_id, *(listed if isinstance(listed, list) else [listed])} - {None}
        self.frame = frame_of(inner) if self.chats else Frame()
        # The template's end of a turn counts only if it stops `generate`, which it may not for a base that never chats.
        [tail] = self.encode([self.frame.tail])
        self.end = next((token for token in tail if token in self.ends), inner.eos_token_id)

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        return self.inner(list(texts), add_special_tokens=False)["input_ids"]

    def decode(self, tokens: Sequence[int]) -> bytes:
        return self.inner.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False).encode()

    def laid_out(self, prompt: str) -> str:
        """All the text before a response."""
        if not self.chats:
            return prompt
        try:
            return self.inner.apply_chat_template(messages_of(prompt), add_generation_prompt=True, tokenize=False)
        except Exception as error:  # a template raises whatever it likes
            problem = f"the chat template of {self.name} refuses the prompt {prompt[:80]!a} ({first_line(error)})"
            raise user_error(f"{problem}; --no-chat-template goes without") from None

    def text_tokens(self, text: str) -> list[int]:
        """A template writes its own special tokens. An empty text is the start of a document, as after an EOS."""
        return self.inner.encode(text, add_special_tokens=not self.chats) or [self.inner.eos_token_id]

    def prompt_tokens(self, prompt: str) -> list[int]:
        return self.text_tokens(self.laid_out(prompt))

    def as_turn(self, opening: str, response: str) -> str:
        """What follows a chat's `opening`. A response with a thought of its own needs no empty one."""
        response = JOINING_SPACE.sub("", response)
        if THOUGHT_END not in response:
            return self.frame.lead + response
        return response.removeprefix(THOUGHT_START) if opening.endswith(THOUGHT_START) else response

    def pair_tokens(self, prompt: str, response: str) -> tuple[list[int], list[int]]:
        """The response is encoded after its prompt unless a token would span the two."""
        opening = self.laid_out(prompt)
        if self.chats:
            response = self.as_turn(opening, response)
        first = self.text_tokens(opening)
        whole = self.text_tokens(opening + response)
        rest = whole[len(first) :] if whole[: len(first)] == first else self.encode([response])[0]
        highest = max(*first, *rest, self.end)
        if highest >= self.rows:
            token = self.inner.convert_ids_to_tokens(highest)
            raise user_error(f"the model of {self.name} has no embedding for its tokenizer's {token!a}: resize it")
        return first, [*rest, self.end]

    def text_after(self, prompt: Sequence[int], response: Sequence[int]) -> str:
        """A plain prompt is decoded with its response, whose first space the tokenizer might otherwise drop."""
        before = [] if self.chats else list(prompt)
        whole = before + [token for token in response if token not in self.ends]
        text = self.decode(whole).decode()[len(self.decode(before).decode()) :]
        return text.removeprefix(self.frame.lead.lstrip(" "))  # the tokenizer may have dropped that space already


class HubContinuation:
    """The text that follows a prompt, a token at a time."""

    def __init__(self, tokenizer: HubTokenizer, prompt: Sequence[int]) -> None:
        self.tokenizer = tokenizer
        self.prompt = prompt
        self.tokens: list[int] = []
        self.shown = 0  # characters

    def add(self, token: int) -> str:
        self.tokens.append(token)
        text = self.tokenizer.text_after(self.prompt, self.tokens).rstrip("\ufffd")  # a character may span tokens
        new = "" if self.tokenizer.frame.lead.startswith(text) else text[self.shown :]  # it may become the lead
        self.shown += len(new)
        return new

    def end(self) -> str:
        return self.tokenizer.text_after(self.prompt, self.tokens)[self.shown :]
