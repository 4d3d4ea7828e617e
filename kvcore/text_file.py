"""The one place where the bytes of a user's file become text."""

from __future__ import annotations

import codecs
import io


def as_text(file: io.BufferedReader, errors: str) -> io.TextIOWrapper:
    """UTF-8, or UTF-16 if its byte-order mark says so. The mark goes, and line ends become LF."""
    is_wide = file.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    return io.TextIOWrapper(file, "utf-16" if is_wide else "utf-8-sig", errors)
