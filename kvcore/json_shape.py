"""Measures JSON before it is decoded. A bracket is one character, but a hundred bytes in memory."""

from __future__ import annotations

import json
import re
from typing import Any

from kvcore.errors import ArgumentError
from kvcore.limits import MAX_JSON_CONTAINERS, MAX_JSON_DEPTH

_STRUCTURE = re.compile(r'["\[\]{}]')
_LENIENT = json.JSONDecoder(strict=False)


def has_many_brackets(text: str) -> bool:
    """If not, every value in it passes `check_shape`."""
    return text.count("[") + text.count("{") > MAX_JSON_DEPTH


def check_shape(text: str, position: int = 0) -> None:
    """Raises `ArgumentError` if the value that starts there is past a limit. Faults of syntax are
    left to the decoder."""
    depth = containers = 0
    while found := _STRUCTURE.search(text, position):
        position = found.end()
        if found[0] == '"':
            try:
                position = _LENIENT.raw_decode(text, found.start())[1]
            except ValueError:
                return
        elif found[0] in "[{":
            depth, containers = depth + 1, containers + 1
        else:
            depth -= 1
        if depth <= 0:
            return
        if depth > MAX_JSON_DEPTH:
            raise ArgumentError(f"the JSON is nested more than {MAX_JSON_DEPTH} deep")
        if containers > MAX_JSON_CONTAINERS:
            raise ArgumentError(f"the JSON has more than {MAX_JSON_CONTAINERS:,} lists and objects")


def load_json(text: str) -> Any:
    """As `json.loads`, within the limits. All that it raises is a `ValueError`."""
    if has_many_brackets(text):
        check_shape(text)
    return json.loads(text)
