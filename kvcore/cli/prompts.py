"""Reads the prompts of `kvcore generate`: one a line, or JSON objects."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from kvcore.replay.traces.errors import TraceError, quoted
from kvcore.replay.traces.text import Lines, open_lines

_JSON_NAME = re.compile(r"\.(jsonl?|ndjson)(\.gz)?$", re.IGNORECASE)
_JSON_START = re.compile(r"""[\s\[]*\{\s*["']""")
_JSON_ROW = re.compile(r'^[ \t]*\{.*"(prompt|messages)"\s*:', re.IGNORECASE | re.MULTILINE)
_REMARK = re.compile(r"^[ \t]*(#|//|```).*", re.MULTILINE)
_GAP = re.compile(r"[\s,]*")
_SURROGATE = re.compile("[\ud800-\udfff]")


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

    def refusal(self, cause: object) -> TraceError:
        return TraceError(str(cause), self.line, self.file)


def read_prompts(path: str) -> list[Prompt]:
    """Reads a file, or standard input if `path` is "-". An error names the file and the line."""
    try:
        with open_lines(path) as (lines, name):
            return _read(lines, name)
    except TraceError as error:
        # The line reader's advice on a file that is not text is meant for traces.
        if kind := re.match(r"this is [^,;]+", error.cause):
            error.cause = f"{kind[0]}; save the prompts as plain text or JSONL"
        raise


def _read(numbered: Lines, name: str) -> list[Prompt]:
    # Old Windows tools end a file with Ctrl-Z.
    text = "".join(line for _, line in numbered).removesuffix("\x1a")
    if _JSON_NAME.search(name) or _JSON_START.match(text) or _JSON_ROW.search(text):
        prompts = [_from_json(row, name, line) for line, row in _values(_REMARK.sub("", text))]
    else:
        lines = enumerate(text.split("\n"), 1)
        prompts = [
            Prompt(name, n, check_text(line, "the line", n)) for n, line in lines if line.strip()
        ]
    if not prompts:
        raise TraceError("there are no prompts")
    return prompts


def _values(text: str) -> Iterator[tuple[int, object]]:
    """JSON values with their lines. They may span lines, or be the items of an array."""
    line, counted, position, in_array = 1, 0, 0, False

    def fields(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found = {key.strip().lower(): value for key, value in pairs}
        if len(found) < len(pairs):
            raise TraceError("an object has the same field twice", line)
        return found

    decoder = json.JSONDecoder(object_pairs_hook=fields)
    while (gap := _GAP.match(text, position)) and (position := gap.end()) < len(text):
        line += text.count("\n", counted, position)
        counted = position
        if text[position] == ("]" if in_array else "["):
            position, in_array = position + 1, not in_array
            continue
        try:
            value, position = decoder.raw_decode(text, position)
        except TraceError:
            raise
        except json.JSONDecodeError as error:
            fault = error.msg.removesuffix(" at")
            place = f"line {error.lineno}, " * (error.lineno != line) + f"column {error.colno}"
            cause = f"invalid JSON: {fault[0].lower()}{fault[1:]} at {place}"
            raise TraceError(cause, line) from None
        except (RecursionError, ValueError):
            raise TraceError("the JSON is nested too deeply or has a huge number", line) from None
        yield line, value
    if in_array:
        raise TraceError('the array has no closing "]"; is the file cut short?', line)


def _from_json(row: object, name: str, line: int) -> Prompt:
    if not isinstance(row, dict):
        raise TraceError(f'a row is {quoted(row)}, not an object like {{"prompt": "Hello"}}', line)
    text, messages = row.pop("prompt", None), row.pop("messages", None)
    if (text is None) == (messages is None):
        has = "neither" if text is None else "both"
        raise TraceError(f'a row needs either "prompt" or "messages", but this has {has}', line)
    if text == "":
        raise TraceError('"prompt" is empty', line)
    prefix, documents = row.pop("prefix", None), _documents(row.pop("documents", None), line)
    prefix = "" if prefix is None else check_text(prefix, '"prefix"', line)
    if text is not None:
        return Prompt(name, line, check_text(text, '"prompt"', line), row, prefix, documents)
    if prefix or documents:
        raise TraceError(
            '"documents" and "prefix" have no place among "messages"; write the chat\'s text '
            'before the documents in "prefix", and the rest in "prompt"',
            line,
        )
    if not isinstance(messages, list) or not messages:
        raise TraceError('"messages" must be a list of at least one message', line)
    chat = [_message(message, f"message {i}", line) for i, message in enumerate(messages, 1)]
    return Prompt(name, line, chat, row)


def _documents(value: object, line: int) -> tuple[str, ...]:
    if value is None:
        return ()
    if not isinstance(value, list):
        raise TraceError(f'"documents" must be a list of strings, but is {quoted(value)}', line)
    if "" in value:
        raise TraceError(f"document {value.index('') + 1} is empty; leave it out", line)
    return tuple(check_text(text, f"document {i}", line) for i, text in enumerate(value, 1))


def _message(message: object, label: str, line: int) -> dict[str, Any]:
    if not isinstance(message, dict) or not {"role", "content"} <= message.keys():
        raise TraceError(f'{label} must be an object with "role" and "content"', line)
    content = message["content"]
    if isinstance(content, list):  # the OpenAI form, in parts
        if not all(isinstance(part, dict) and "text" in part for part in content):
            raise TraceError(f"{label} has a part that is not text", line)
        content = "".join(check_text(part["text"], f"a part of {label}", line) for part in content)
    return {
        **message,
        # Most templates would pass " User" on to a model that has only seen "user".
        "role": check_text(message["role"], f"the role of {label}", line).strip().lower(),
        "content": check_text(content, f"the content of {label}", line),
    }


def check_text(value: object, label: str, line: int) -> str:
    if not isinstance(value, str):
        raise TraceError(f"{label} must be a string, but is {quoted(value)}", line)
    if _SURROGATE.search(value):
        raise TraceError(f"{label} is not valid Unicode; save the file as UTF-8", line)
    return value
