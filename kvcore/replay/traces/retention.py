"""The columns in which a row of our own format gives its request's priorities."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import kvcore
from kvcore.replay.request import Tokens
from kvcore.replay.traces.errors import TraceError, quoted
from kvcore.replay.traces.numerals import BadValueError, parse_integer, parse_number
from kvcore.replay.traces.row import Row

_RANGE = "[start, end, priority] or [start, end, priority, seconds]"


class RetentionColumns:
    def __init__(self) -> None:
        # The limits are the manager's. Asking one now puts a line number on what it would refuse.
        self._judge = kvcore.BlockManager(1)

    def read(self, row: Row, tokens: Callable[[], Tokens]) -> kvcore.Retention | None:
        given: dict[str, Any] = {}
        if row.has("retention"):
            ranges = row.items("retention", f"ranges, each {_RANGE}")
            given["ranges"] = [_range(row, index, item) for index, item in enumerate(ranges)]
        if row.has("decode_priority"):
            given["decode_priority"] = row.count("decode_priority")
        if row.has("decode_duration"):
            try:
                seconds = parse_number(
                    row.value("decode_duration"), decimal_comma=row.decimal_comma
                )
            except BadValueError as fault:
                raise row.error("decode_duration", fault) from None
            given["decode_duration"] = float(seconds)
        if not given:
            return None
        retention = kvcore.Retention(**given)
        try:
            self._judge.lookup(tokens(), retention=retention)
        except (kvcore.ArgumentError, kvcore.ArgumentTypeError) as error:
            raise TraceError(str(error), row.line) from None
        return retention


def _range(row: Row, index: int, item: object) -> tuple[int, int | None, int, float | None]:
    if not isinstance(item, list) or len(item) not in (3, 4):
        raise TraceError(f"retention[{index}] is {quoted(item)}, but it must be {_RANGE}", row.line)
    start, end, priority, seconds = (*item, None)[:4]
    try:
        return (
            parse_integer(value := start),
            None if end is None else parse_integer(value := end),
            parse_integer(value := priority),
            None if seconds is None else float(parse_number(value := seconds)),
        )
    except BadValueError as fault:
        raise TraceError(f"retention[{index}] has {quoted(value)}, {fault}", row.line) from None
