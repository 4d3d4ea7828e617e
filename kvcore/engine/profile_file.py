"""Reads the small text files that describe a model or a device."""

from __future__ import annotations

import json
import reprlib
from collections.abc import Iterable
from difflib import get_close_matches

from kvcore.errors import ArgumentError

_MAX_BYTES = 4 << 20


class ProfileError(ArgumentError):
    """A model or a device is unknown, or its description is wrong."""

    def __init__(self, message: str) -> None:
        # A file's name or text must not break the line or drive a terminal.
        super().__init__("".join(c if c.isprintable() else ascii(c)[1:-1] for c in message))


def read_profile(path: str) -> str:
    """The text of a file in any Unicode encoding, without its byte-order mark and with LF ends."""
    try:
        with open(path, "rb") as file:
            data = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise ProfileError(f"cannot be read: {(error.strerror or str(error)).lower()}") from None
    if len(data) > _MAX_BYTES:
        raise ProfileError("is over 4 MiB; give the file that describes it, not weights or a trace")
    # Bytes of a legacy code page are harmless in a comment or a name.
    text = data.decode(json.detect_encoding(data), errors="replace")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def shown(value: object) -> str:
    """A value from a file, cut short if it is long."""
    return str(value).lower() if isinstance(value, bool) else reprlib.repr(value)


def hint(word: str, choices: Iterable[str]) -> str:
    """Names the choice that `word` may be a slip for."""
    close = get_close_matches(word.lower(), list(choices), n=1)
    return f" (did you mean {close[0]}?)" if close else ""
