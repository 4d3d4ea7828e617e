"""Reads the prompts of `kvcore generate`: one a line, or JSON objects."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from kvcore.cli.chat import chat_messages, take_tools
from kvcore.cli.row_values import check_text, named_fields
from kvcore.errors import ArgumentError
from kvcore.replay.traces.errors import TraceError, quoted
from kvcore.replay.traces.json_values import REMARKS, json_values
from kvcore.replay.traces.text import open_lines

_JSON_NAME = re.compile(r"\.(jsonl?|ndjson)(\.gz)?$", re.IGNORECASE)
_TEXT_NAME = re.compile(r"\.txt(\.gz)?$", re.IGNORECASE)
_JSON_START = re.compile(r'[\s\[]*\{\s*"')
_ROW_FIELD = re.compile(r'"(prompt|messages)"\s*:', re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class Prompt:
    file: str
    line: int
    content: str | list[dict[str, Any]]
    """Text, or chat messages."""
    unused: dict[str, Any] = field(default_factory=dict)
    """The other fields of its JSON object."""
    prefix: str = ""
    documents: tuple[str, ...] = ()
    """They stand between the prefix and the content, which is then text."""
    tools: list[dict[str, Any]] = field(default_factory=list)
    """Those that the chat may call."""
    custom_id: object = None
    """What a batch file calls the row."""


@contextmanager
def blame(file: str, line: int) -> Iterator[None]:
    """Gives an `ArgumentError` the file and the line of the prompt that caused it."""
    try:
        yield
    except ArgumentError as error:
        raise TraceError(str(error), line, file) from error


def read_prompts(path: str) -> list[Prompt]:
    """Reads a file, or standard input if `path` is "-". An error names the file and the line."""
    with open_lines(path) as (numbered, name):
        lines, prompts = list(numbered), []
        if _is_json(name, lines):
            rows, read = json_values(iter(lines)), _from_json
        else:
            rows, read = ((n, text) for n, text in lines if text.strip()), _from_text
        for line, row in rows:
            with blame(name, line):
                prompts.append(read(row, name, line))
        if not prompts:
            raise TraceError("there are no prompts")
        return prompts


def _is_json(name: str, lines: list[tuple[int, str]]) -> bool:
    """A prompt may look like JSON, so a file that is not named as JSON must start with an object.

    It must also have a row's field, or hold nothing but objects. A .txt file must do both.
    """
    if _JSON_NAME.search(name):
        return True
    text = "".join(line for _, line in lines if not line.lstrip().startswith(REMARKS))
    if not _JSON_START.match(text):
        return False
    try:
        only_objects = all(isinstance(row, dict) for _, row in json_values(iter(lines)))
    except TraceError:
        only_objects = False
    signs = only_objects, bool(_ROW_FIELD.search(text))
    return all(signs) if _TEXT_NAME.search(name) else any(signs)


def _from_text(row: Any, name: str, line: int) -> Prompt:
    return Prompt(name, line, check_text(row.removesuffix("\n"), "the line"))


def _from_json(row: Any, name: str, line: int) -> Prompt:
    if not isinstance(row, dict):
        raise ArgumentError(f'a row is {quoted(row)}, not an object like {{"prompt": "Hello"}}')
    fields = named_fields(row)
    custom_id = fields.pop("custom_id", None)
    if isinstance(fields.get("body"), dict) and not fields.keys() & {"prompt", "messages"}:
        body = named_fields(fields.pop("body"))  # a request of a batch file
        fields = {key: fields[key] for key in fields if key not in ("method", "url")} | body
    return replace(_request(fields, name, line), custom_id=custom_id)


def _request(row: dict[str, Any], name: str, line: int) -> Prompt:
    text, messages = row.pop("prompt", None), row.pop("messages", None)
    if (text is None) == (messages is None):
        has = "neither" if text is None else "both"
        raise ArgumentError(f'a row needs either "prompt" or "messages", but this has {has}')
    if text == "":
        raise ArgumentError('"prompt" is empty')
    prefix, documents = row.pop("prefix", None), _documents(row.pop("documents", None))
    prefix = "" if prefix is None else check_text(prefix, '"prefix"')
    if text is not None:
        return Prompt(name, line, check_text(text, '"prompt"'), row, prefix, documents)
    if prefix or documents:
        raise ArgumentError(
            '"documents" and "prefix" have no place among "messages"; write the chat\'s text '
            'before the documents in "prefix", and the rest in "prompt"',
        )
    tools = take_tools(row)
    return Prompt(name, line, chat_messages(messages), row, tools=tools)


def _documents(value: object) -> tuple[str, ...]:
    if value is None:
        return ()
    if not isinstance(value, list):
        raise ArgumentError(f'"documents" must be a list of strings, but is {quoted(value)}')
    if "" in value:
        raise ArgumentError(f"document {value.index('') + 1} is empty; leave it out")
    return tuple(check_text(text, f"document {i}") for i, text in enumerate(value, 1))
