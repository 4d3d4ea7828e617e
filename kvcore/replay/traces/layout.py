"""Finds where a file's data starts, and whether it is JSON or a table."""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import islice

from kvcore.limits import MAX_HEADING
from kvcore.replay.traces.columns import describe_formats, nearest_format
from kvcore.replay.traces.csv_rows import Header, as_header, csv_rows
from kvcore.replay.traces.errors import TraceError, quoted
from kvcore.replay.traces.json_rows import json_rows
from kvcore.replay.traces.row import Row
from kvcore.replay.traces.text import Lines

_MAX_TITLE_LINES = 100
# The last two catch a first row that lost its start, which must not pass for a title.
_JSON = re.compile(r'\{|\[\s*([\[\]{]|$)|(?![#/])(?=.*\},?$).*"\s*:|[\d\s,]*\]\},?$')
_DECLARED_SEPARATOR = re.compile(r'"?sep=(.)', re.IGNORECASE)
_REMARK = re.compile(r'#|//|```|"?sep=|[,;|\s"]*$', re.IGNORECASE)


def find_rows(lines: Lines, notes: list[str]) -> Iterator[Row]:
    """Skips titles and remarks, saying so in `notes`, and returns the rows below them."""
    titles: list[tuple[int, str]] = []
    nearest: Header | None = None
    declared = ""
    for number, line in islice((item for item in lines if item[1].strip()), _MAX_TITLE_LINES):
        text = line.strip()
        if _JSON.match(text):
            rows = json_rows(number, line, lines)
            break
        if len(line) > MAX_HEADING:
            cause = f"the line is not JSON, and a header has at most {MAX_HEADING:,} characters"
            raise TraceError(cause, number)
        header = as_header(number, line, declared)
        if not nearest_format(header.columns)[1]:
            rows = csv_rows(header, lines)
            break
        if len(header.columns) > (len(nearest.columns) if nearest else 1):
            nearest = header
        if match := _DECLARED_SEPARATOR.match(text):
            declared = match[1]
        if not _REMARK.match(text):
            titles.append((number, text))
    else:
        raise _no_data(titles, nearest)
    notes.extend(f"skipped line {number} as a title: {quoted(text)}" for number, text in titles)
    return rows


def _no_data(titles: list[tuple[int, str]], nearest: Header | None) -> TraceError:
    if nearest:
        name, missing = nearest_format(nearest.columns)
        cause = f"the header lacks {' and '.join(missing)}, which {name} traces have"
        return TraceError(cause, nearest.line)
    if not titles:
        return TraceError("the file is empty")
    number, text = titles[0]
    cause = f"{quoted(text)} is neither a JSON request nor a known header; {describe_formats()}"
    return TraceError(cause, number)
