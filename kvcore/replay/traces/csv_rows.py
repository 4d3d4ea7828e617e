"""Rows from a table with a header."""

from __future__ import annotations

import csv
from collections.abc import Iterator

from kvcore.limits import MAX_LINE
from kvcore.replay.traces.columns import find_columns
from kvcore.replay.traces.errors import TraceError
from kvcore.replay.traces.row import Row
from kvcore.replay.traces.text import Lines

SEPARATORS = ",;\t|"
# A bare "#" is no remark: spreadsheets write #N/A and ##### in place of a value.
_REMARKS = ("# ", "//", "```")


def split_header(line: str, separator: str) -> list[str]:
    cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    return [cell.strip() for cell in cells]


def csv_rows(names: list[str], separator: str, header_line: int, lines: Lines) -> Iterator[Row]:
    """The rows in `lines`, which follow a header of `names`."""
    columns = find_columns(names, header_line)
    needed, width = max(columns.values()) + 1, len(names)
    for number, cells in _records(separator, header_line, lines):
        if not any(cells) or cells == names:
            continue
        if len(cells) < needed or any(cells[width:]):
            cause = f"the row has {len(cells)} fields but the header has {width}"
            if len(cells) > width:
                cause += "; put quotes around values that contain the separator"
            raise TraceError(cause, number)
        values: dict[str, object] = {name: cells[i] or None for name, i in columns.items()}
        yield Row(number, values, decimal_comma=separator != ",")


def _records(separator: str, header_line: int, lines: Lines) -> Iterator[tuple[int, list[str]]]:
    number, size = header_line + 1, 0

    def feed() -> Iterator[str]:
        nonlocal size
        for _, line in lines:
            if (size := size + len(line)) > MAX_LINE:
                cause = f"the row has more than {MAX_LINE:,} characters; check its quotes"
                raise TraceError(cause, number)
            yield "" if line.startswith(_REMARKS) else line.rstrip(" \n") + "\n"

    # The default is too little for a cell with a prompt's tokens. It is the whole process's, and
    # another thread may be reading, so it is never lowered again.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
    # Strict, or a quote that is never closed would swallow the rest of the file unnoticed.
    reader = csv.reader(feed(), delimiter=separator, skipinitialspace=True, strict=True)
    try:
        for cells in reader:
            yield number, [cell.strip() for cell in cells]
            number, size = header_line + reader.line_num + 1, 0
    except csv.Error as error:
        raise TraceError(f"invalid CSV ({error}); check this row's quotes", number) from None
