"""Turns a file's timestamps into times since its first request."""

from __future__ import annotations

from decimal import Decimal

from kvcore.replay.traces.dates import date_readings
from kvcore.replay.traces.numerals import number_readings
from kvcore.replay.traces.row import Row

NANOSECONDS = 10**9
SECONDS = NANOSECONDS
MILLISECONDS = NANOSECONDS // 1000
# Unix time passes this in the year 5138, so a larger number is in a smaller unit.
MAX_SECONDS = 10**11
_UNIX_SECONDS = (10**9, 10**10)

_UNREADABLE = "which is not a number and not a date; write it like 12.5 or 2024-01-31 18:15:46.68"
_DOUBT = {
    "dates": "whether the day or the month comes first; write dates like 2024-01-31",
    "numbers": "whether the mark is for thousands or decimals; write numbers like 1200.5",
}


class Timeline:
    """Collects timestamps, since what one means may be settled only by a later row.

    01/02/2024 and 1.200 each have two readings. The whole column is read both ways, until a row
    such as 13/02/2024 or 999,5 rules one out. Times are exact: a float would merge close dates.
    """

    def __init__(self) -> None:
        self._kind = ""
        self._readings: dict[int, list[Decimal]] = {0: [], 1: []}
        self._largest: dict[int, tuple[Decimal, Row]] = {}
        self._first_ambiguous: Row | None = None

    def add(self, row: Row) -> None:
        value = row.value("timestamp")
        kind, times = "numbers", number_readings(value)
        if times == (None, None):
            kind, times = "dates", date_readings(value)
        if times == (None, None):
            raise row.error("timestamp", _UNREADABLE)
        self._kind = self._kind or kind
        if kind != self._kind:
            raise row.error("timestamp", f"but the rows above have {self._kind}; use one kind")
        # Where commas separate the values, a point is the decimal mark unless a row rules that out.
        if times[0] != times[1] and (kind == "dates" or row.decimal_comma):
            self._first_ambiguous = self._first_ambiguous or row
        for way, time in enumerate(times):
            if time is None:
                self._readings.pop(way, None)
            elif kind == "numbers" and time < 0:
                raise row.error("timestamp", "but it must be at least 0")
            elif way in self._readings:
                self._readings[way].append(time)
                if way not in self._largest or time > self._largest[way][0]:
                    self._largest[way] = time, row
        if not self._readings:
            raise row.error("timestamp", f"but a row above differs on {_DOUBT[kind]}")

    def nanoseconds(self, unit: int | None) -> list[int]:
        """The time of each row since the earliest. A number counts `unit` nanoseconds.

        A format that has dates has no unit, and takes numbers only if they are Unix time.
        """
        largest = self._largest[min(self._readings)]
        scale = SECONDS if self._kind == "dates" else _checked_unit(unit, *largest)
        readings = [_from_zero(times, scale) for times in self._readings.values()]
        if self._first_ambiguous and readings[0] != readings[-1]:
            raise self._first_ambiguous.error("timestamp", f"and no row shows {_DOUBT[self._kind]}")
        return readings[0]


def _from_zero(times: list[Decimal], scale: int) -> list[int]:
    first = round(min(times) * scale)
    return [round(time * scale) - first for time in times]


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
