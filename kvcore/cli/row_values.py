"""Checks of the values in a row of prompts."""

from __future__ import annotations

import re
from typing import Any

from kvcore.replay.traces.errors import TraceError, quoted

_SURROGATE = re.compile("[\ud800-\udfff]")


def named_fields(row: dict[str, Any], line: int) -> dict[str, Any]:
    """With the names in lower case. Nested ones stay, since a tool's parameters are the user's."""
    found = {key.strip().lower(): value for key, value in row.items()}
    if len(found) < len(row):
        raise TraceError("an object has the same field twice", line)
    return found


def check_text(value: object, label: str, line: int) -> str:
    if not isinstance(value, str):
        raise TraceError(f"{label} must be a string, but is {quoted(value)}", line)
    if _SURROGATE.search(value):
        raise TraceError(f"{label} is not valid Unicode; save the file as UTF-8", line)
    return value


def check_objects(value: object, label: str, line: int) -> list[dict[str, Any]]:
    if not isinstance(value, list) or not all(isinstance(item, dict) for item in value):
        raise TraceError(f"{label} must be a list of objects, but is {quoted(value)}", line)
    return value
