"""Reads the prompts of `kvcore generate`: one a line, or JSON objects."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from kvcore.cli.chat import chat_messages, take_tools
from kvcore.cli.row_values import TWICE, check_text, named_fields
from kvcore.replay.traces.errors import TraceError, quoted
from kvcore.replay.traces.text import Lines, open_lines

_JSON_NAME = re.compile(r"\.(jsonl?|ndjson)(\.gz)?$", re.IGNORECASE)
_JSON_START = re.compile(r"""[\s\[]*\{\s*["']""")
_JSON_ROW = re.compile(r'^[ \t]*\{.*"(prompt|messages)"\s*:', re.IGNORECASE | re.MULTILINE)
_REMARK = re.compile(r"^[ \t]*(#|//|```).*", re.MULTILINE)
_GAP = re.compile(r"[\s,]*")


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
        if len(found := dict(pairs)) < len(pairs):
            raise TraceError(TWICE, line)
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
    fields = named_fields(row, line)
    custom_id = fields.pop("custom_id", None)
    if isinstance(fields.get("body"), dict) and not fields.keys() & {"prompt", "messages"}:
        body = named_fields(fields.pop("body"), line)  # a request of a batch file
        fields = {key: fields[key] for key in fields if key not in ("method", "url")} | body
    return replace(_request(fields, name, line), custom_id=custom_id)


def _request(row: dict[str, Any], name: str, line: int) -> Prompt:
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
    tools = take_tools(row, line)
    return Prompt(name, line, chat_messages(messages, line), row, tools=tools)


def _documents(value: object, line: int) -> tuple[str, ...]:
    if value is None:
        return ()
    if not isinstance(value, list):
        raise TraceError(f'"documents" must be a list of strings, but is {quoted(value)}', line)
    if "" in value:
        raise TraceError(f"document {value.index('') + 1} is empty; leave it out", line)
    return tuple(check_text(text, f"document {i}", line) for i, text in enumerate(value, 1))
