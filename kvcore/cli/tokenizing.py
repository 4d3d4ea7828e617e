"""A prompt's text as token ids."""

from __future__ import annotations

from typing import Any

from kvcore.cli.prompts import Prompt
from kvcore.errors import ArgumentError

Parts = tuple[list[int], list[list[int]], list[int]]
"""The prefix, the documents and the prompt. Without documents, all is in the prompt."""


def tokenize(prompt: Prompt, tokenizer: Any) -> Parts:
    """Each part is tokenized on its own, so a document has the same ids wherever it stands."""
    if not prompt.documents and not prompt.prefix:
        return [], [], _checked(_whole(prompt, tokenizer), "the prompt")

    def plain(text: object) -> list[int]:
        return list(tokenizer(text, add_special_tokens=False).input_ids)

    prefix, start = plain(prompt.prefix), [tokenizer.bos_token_id]
    if list(tokenizer("").input_ids[:1]) == start != prefix[:1]:
        prefix = start + prefix
    documents = [
        _checked(plain(text), f"document {i}") for i, text in enumerate(prompt.documents, 1)
    ]
    question = _checked(plain(prompt.content), "the prompt")
    return (prefix, documents, question) if documents else ([], [], prefix + question)


def left_out(prompt: Prompt, tokenizer: Any) -> set[str]:
    """The fields of a chat, once tokenized, that the model's template never mentions."""
    if isinstance(prompt.content, str):
        return set()
    has = {"tools": prompt.tools, "tool_calls": any("tool_calls" in m for m in prompt.content)}
    template = tokenizer.get_chat_template(tools=prompt.tools or None)
    return {name for name, given in has.items() if given and name not in template}


def _whole(prompt: Prompt, tokenizer: Any) -> list[int]:
    if isinstance(prompt.content, str):
        return list(tokenizer(prompt.content).input_ids)
    if not tokenizer.chat_template:
        raise ArgumentError('the model has no chat template; use "prompt", or a chat model')
    try:
        return list(
            tokenizer.apply_chat_template(
                prompt.content,
                tools=prompt.tools or None,
                add_generation_prompt=True,
                return_dict=False,
            )
        )
    except Exception as error:  # a template is a program, and may raise anything
        raise ArgumentError(f"the chat template refuses these messages: {error}") from error


def _checked(tokens: list[int], label: str) -> list[int]:
    if not tokens:
        raise ArgumentError(f"{label} has no tokens; does the model come with its tokenizer?")
    return tokens
