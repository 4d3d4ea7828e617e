"""Turns messages and tools as OpenAI's API takes them into what a chat template takes."""

from __future__ import annotations

import json
from typing import Any

from kvcore.cli.row_values import check_objects, check_text, named_fields
from kvcore.errors import ArgumentError
from kvcore.replay.traces.errors import quoted

# Many templates pass over a message whose role they do not know.
_ROLES = {"function": "tool", "developer": "system"}


def chat_messages(messages: object) -> list[dict[str, Any]]:
    if not isinstance(messages, list) or not messages:
        raise ArgumentError('"messages" must be a list of at least one message')
    return [_message(message, f"message {i}") for i, message in enumerate(messages, 1)]


def take_tools(row: dict[str, Any]) -> list[dict[str, Any]]:
    """Removes "tools" from the row, and "functions", which is the API's older form of them."""
    tools, functions = (
        check_objects(row.pop(name, None) or [], f'"{name}"') for name in ("tools", "functions")
    )
    return tools + [{"type": "function", "function": function} for function in functions]


def _message(given: object, label: str) -> dict[str, Any]:
    fields = named_fields(given) if isinstance(given, dict) else {}
    # Clients write null for what is absent, and templates only ask whether a field is there.
    message = {name: value for name, value in fields.items() if value is not None}
    if "role" not in message:
        raise ArgumentError(f'{label} must be an object with "role" and "content"')
    # Most templates would pass " User" on to a model that has only seen "user".
    role = check_text(message["role"], f"the role of {label}").strip().lower()
    message["role"] = role = _ROLES.get(role, role)

    calls = check_objects(message.pop("tool_calls", []), f'"tool_calls" of {label}')
    if "function_call" in message:
        calls = [*calls, {"type": "function", "function": message.pop("function_call")}]
    if calls:
        message["tool_calls"] = [_call(call, f"a tool call of {label}") for call in calls]

    may_be_empty = calls or ("content" in fields and role in ("assistant", "tool"))
    content = message.get("content", message.get("refusal", "" if may_be_empty else None))
    if content is None:
        raise ArgumentError(f'{label} has no "content"')
    if isinstance(content, list):
        content = "".join(_part(part, label) for part in content)
    return message | {"content": check_text(content, f"the content of {label}")}


def _part(part: object, label: str) -> str:
    fields = named_fields(part) if isinstance(part, dict) else {}
    if (text := fields.get("text", fields.get("refusal"))) is None:
        raise ArgumentError(f"{label} has a part that is not text")
    return check_text(text, f"a part of {label}")


def _call(call: dict[str, Any], label: str) -> dict[str, Any]:
    """The API has the arguments as JSON text, which a template would encode a second time."""
    function = call.get("function", call)
    name = function.get("name") if isinstance(function, dict) else None
    if not name or not isinstance(name, str):
        raise ArgumentError(f'{label} must have a "function" with a "name"')
    arguments = given = function.get("arguments") or {}
    if isinstance(given, str):
        try:
            arguments = json.loads(given)
        except (ValueError, RecursionError):
            arguments = None
    if not isinstance(arguments, dict):
        raise ArgumentError(
            f"the arguments of {label} must be a JSON object, but are {quoted(given)}"
        )
    function = function | {"arguments": arguments}
    return call | {"function": function} if "function" in call else function
