"""Checks of the values in a row of prompts."""

from __future__ import annotations

import re
from typing import Any

from kvcore.errors import ArgumentError
from kvcore.replay.traces.errors import quoted

_SURROGATE = re.compile("[\ud800-\udfff]")


def named_fields(row: dict[str, Any]) -> dict[str, Any]:
    """With the names in lower case. Nested ones stay, since a tool's parameters are the user's."""
    found = {key.strip().lower(): value for key, value in row.items()}
    if len(found) < len(row):
        raise ArgumentError("an object has the same field twice")
    return found


def check_text(value: object, label: str) -> str:
    if not isinstance(value, str):
        raise ArgumentError(f"{label} must be a string, but is {quoted(value)}")
    if _SURROGATE.search(value):
        raise ArgumentError(f"{label} is not valid Unicode; save the file as UTF-8")
    return value


def check_objects(value: object, label: str) -> list[dict[str, Any]]:
    if not isinstance(value, list) or not all(isinstance(item, dict) for item in value):
        raise ArgumentError(f"{label} must be a list of objects, but is {quoted(value)}")
    return value
