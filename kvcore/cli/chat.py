"""Turns messages and tools as OpenAI's API takes them into what a chat template takes."""

from __future__ import annotations

import json
from typing import Any

from kvcore.cli.row_values import check_objects, check_text, named_fields
from kvcore.replay.traces.errors import TraceError, quoted

# Many templates pass over a message whose role they do not know.
_ROLES = {"function": "tool", "developer": "system"}


def chat_messages(messages: object, line: int) -> list[dict[str, Any]]:
    if not isinstance(messages, list) or not messages:
        raise TraceError('"messages" must be a list of at least one message', line)
    return [_message(message, f"message {i}", line) for i, message in enumerate(messages, 1)]


def take_tools(row: dict[str, Any], line: int) -> list[dict[str, Any]]:
    """Removes "tools" from the row, and "functions", which is the API's older form of them."""
    tools, functions = (
        check_objects(row.pop(name, None) or [], f'"{name}"', line)
        for name in ("tools", "functions")
    )
    return tools + [{"type": "function", "function": function} for function in functions]


def _message(given: object, label: str, line: int) -> dict[str, Any]:
    fields = named_fields(given, line) if isinstance(given, dict) else {}
    # Clients write null for what is absent, and templates only ask whether a field is there.
    message = {name: value for name, value in fields.items() if value is not None}
    if "role" not in message:
        raise TraceError(f'{label} must be an object with "role" and "content"', line)
    # Most templates would pass " User" on to a model that has only seen "user".
    role = check_text(message["role"], f"the role of {label}", line).strip().lower()
    message["role"] = role = _ROLES.get(role, role)

    calls = check_objects(message.pop("tool_calls", []), f'"tool_calls" of {label}', line)
    if "function_call" in message:
        calls = [*calls, {"type": "function", "function": message.pop("function_call")}]
    if calls:
        message["tool_calls"] = [_call(call, f"a tool call of {label}", line) for call in calls]

    may_be_empty = calls or ("content" in fields and role in ("assistant", "tool"))
    content = message.get("content", message.get("refusal", "" if may_be_empty else None))
    if content is None:
        raise TraceError(f'{label} has no "content"', line)
    if isinstance(content, list):
        content = "".join(_part(part, label, line) for part in content)
    return message | {"content": check_text(content, f"the content of {label}", line)}


def _part(part: object, label: str, line: int) -> str:
    fields = named_fields(part, line) if isinstance(part, dict) else {}
    if (text := fields.get("text", fields.get("refusal"))) is None:
        raise TraceError(f"{label} has a part that is not text", line)
    return check_text(text, f"a part of {label}", line)


def _call(call: dict[str, Any], label: str, line: int) -> dict[str, Any]:
    """The API has the arguments as JSON text, which a template would encode a second time."""
    function = call.get("function", call)
    name = function.get("name") if isinstance(function, dict) else None
    if not name or not isinstance(name, str):
        raise TraceError(f'{label} must have a "function" with a "name"', line)
    arguments = given = function.get("arguments") or {}
    if isinstance(given, str):
        try:
            arguments = json.loads(given)
        except (ValueError, RecursionError):
            arguments = None
    if not isinstance(arguments, dict):
        raise TraceError(
            f"the arguments of {label} must be a JSON object, but are {quoted(given)}", line
        )
    function = function | {"arguments": arguments}
    return call | {"function": function} if "function" in call else function
