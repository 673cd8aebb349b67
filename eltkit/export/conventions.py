"""What every format tells its runtime about a text: its special tokens, its length, and the layout of a chat."""

from __future__ import annotations

from train_elt import Tokenizer

# The model reads any length. A harness cuts a text at this one, and each part then starts with no context.
LONGEST_TEXT = 32_768
# trl ends a text by appending `eos_token` to the string. BOS's own name, such as "<s>", stays text there, as it does in
# training. So as the EOS that token has a second name, which no text holds by chance.
BOUNDARY = "<|elt:boundary|>"
# A conversation as `elt finetune sft` lays it out. BOS is written as `eos_token`, its name within a text.
CHAT_TEMPLATE = """\
{{ eos_token }}
{%- for message in messages %}
    {%- if not loop.first %}{{ "\\n" }}{% endif %}
    {{- message.role | capitalize }}: {{ message.content | trim }}
{%- endfor %}
{%- if add_generation_prompt %}{{ "\\nAssistant:" }}{% else %}{{ eos_token }}{% endif %}"""


def special_tokens(tokenizer: Tokenizer) -> dict[str, int]:
    """Training text has no EOS: a document ends where BOS opens the next."""
    sp = tokenizer.processor
    pad = next(token for token in (sp.pad_id(), sp.eos_id(), sp.unk_id()) if token >= 0)
    tokens = {"bos": tokenizer.bos_id, "eos": tokenizer.bos_id, "pad": pad, "unk": sp.unk_id()}
    return {role: token for role, token in tokens.items() if token >= 0}


def token_ids(tokenizer: Tokenizer) -> dict[str, int]:
    """As a model's config names them."""
    return {f"{role}_token_id": token for role, token in special_tokens(tokenizer).items() if role != "unk"}
