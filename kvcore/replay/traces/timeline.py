"""Turns a file's timestamps into times since its first request."""

from __future__ import annotations

import re
from decimal import Decimal

from kvcore.replay.traces.dates import MAX_CHARACTERS, NANOSECONDS, parse_date
from kvcore.replay.traces.numerals import BadValueError, parse_number
from kvcore.replay.traces.row import Row

SECONDS = NANOSECONDS
MILLISECONDS = NANOSECONDS // 1000

_LOOKS_LIKE_DATE = re.compile(
    r":|\d[-/]\w+[-/]\d|^\d\d?\.\d\d?\.\d{4}|^\d{4}\.\d|[a-zA-Z]{3}.*\d{4}"
)
_NUMBER = re.compile(r"\d+(\.\d*)?([eE][+-]?\d+)?")
# Unix time passes this in the year 5138, so a larger number is in a smaller unit.
MAX_SECONDS = 10**11
_UNIX_SECONDS = (10**9, 10**10)


class Timeline:
    """Collects timestamps, since what one means may be settled only by a later row.

    Times are integer nanoseconds: a float would merge or reorder close dates.
    """

    def __init__(self) -> None:
        self._numbers: list[Decimal] = []
        self._largest: tuple[Decimal, Row] | None = None
        # Each is None once a date has ruled that reading out.
        self._day_first: list[int] | None = []
        self._month_first: list[int] | None = []
        self._first_ambiguous: Row | None = None
        self._has_dates: bool | None = None

    def add(self, row: Row) -> None:
        value = row.value("timestamp")
        text = value.strip() if isinstance(value, str) else ""
        is_date = bool(_LOOKS_LIKE_DATE.search(text, 0, MAX_CHARACTERS)) and not _NUMBER.fullmatch(
            text
        )
        try:
            if is_date:
                self._add_date(row, text)
            else:
                self._add_number(row, value)
        except BadValueError as fault:
            raise row.error("timestamp", fault) from None
        if self._has_dates is None:
            self._has_dates = is_date
        elif self._has_dates != is_date:
            earlier = "dates" if self._has_dates else "numbers"
            raise row.error("timestamp", f"but the rows above have {earlier}; use one kind")

    def nanoseconds(self, unit: int | None) -> list[int]:
        """The time of each row since the earliest. A number counts `unit` nanoseconds.

        A format that has dates has no unit, and takes numbers only if they are Unix time.
        """
        if self._largest:
            scale = _checked_unit(unit, *self._largest)
            return _from_zero([round(number * scale) for number in self._numbers])
        readings = [_from_zero(times) for times in (self._day_first, self._month_first) if times]
        if self._first_ambiguous and readings[0] != readings[-1]:
            raise self._first_ambiguous.error(
                "timestamp",
                "and no row shows whether the day or the month comes first; write dates like "
                "2024-01-31",
            )
        return readings[0]

    def _add_number(self, row: Row, value: object) -> None:
        number = parse_number(value, decimal_comma=row.decimal_comma)
        if number < 0:
            raise BadValueError("but it must be at least 0")
        if self._largest is None or number > self._largest[0]:
            self._largest = number, row
        self._numbers.append(number)

    def _add_date(self, row: Row, text: str) -> None:
        day_first, month_first = parse_date(text)
        if day_first != month_first and self._first_ambiguous is None:
            self._first_ambiguous = row
        self._day_first = _extended(self._day_first, day_first)
        self._month_first = _extended(self._month_first, month_first)
        if self._day_first is None and self._month_first is None:
            raise BadValueError(
                "but a row above has its day and month the other way round; write dates like "
                "2024-01-31"
            )


def _extended(times: list[int] | None, time: int | None) -> list[int] | None:
    if times is None or time is None:
        return None
    times.append(time)
    return times


def _from_zero(times: list[int]) -> list[int]:
    first = min(times)
    return [time - first for time in times]


def _checked_unit(unit: int | None, largest: Decimal, row: Row) -> int:
    if unit is None:
        for unit in (SECONDS, MILLISECONDS):
            if _UNIX_SECONDS[0] <= largest * unit / NANOSECONDS < _UNIX_SECONDS[1]:
                return unit
        raise row.error(
            "timestamp",
            "which could count seconds or a spreadsheet's days; write it like "
            "2024-01-31 18:15:46.68",
        )
    if largest * unit >= MAX_SECONDS * NANOSECONDS:
        name = "seconds" if unit == SECONDS else "milliseconds"
        raise row.error("timestamp", f"which is too large to be in {name}; convert it to {name}")
    return unit
