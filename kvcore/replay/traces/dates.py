"""Dates as programs and spreadsheets write them, to the nanosecond."""

from __future__ import annotations

import re
from datetime import date
from functools import lru_cache

from kvcore.replay.traces.numerals import BadValueError

NANOSECONDS = 10**9

_STAMP = re.compile(
    r"""(?P<date>.+?)
    (?:(?:T|_|,?\s+(?:at\s+)?)
       (?P<hour>\d\d?):(?P<minute>[0-5]\d)(?::(?P<second>[0-5]\d|60)(?:[.,](?P<fraction>\d+))?)?
       \s*(?:(?P<half>[AP])\.?M\.?)?
       \s*(?:Z|UTC|GMT)?
       (?:(?P<sign>[+-])(?P<hours>[01]?\d)(?::?(?P<minutes>[0-5]\d))?)?(?:\s*UTC)?
    )?""",
    re.VERBOSE | re.IGNORECASE,
)
_YEAR_FIRST = re.compile(r"(\d{4})[-/.](\d\d?)[-/.](\d\d?)")
_YEAR_LAST = re.compile(r"(\d\d?)([-/.])(\d\d?)\2(\d{4})")
_WORDS = re.compile(r"[a-z]+|\d+")
_ORDINAL = re.compile(r"(?<=\d)(st|nd|rd|th)\b")
_WEEKDAY = re.compile(r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*")
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
MAX_CHARACTERS = 80
_NOT_A_DATE = "which is not a date that can be read; write it like 2024-01-31 18:15:46.68"


def parse_date(text: str) -> tuple[int | None, int | None]:
    """Nanoseconds since year 1, reading 01/02/2024 with the day first and with the month first.

    A reading that is impossible is None; most spellings give the same for both. A time without
    an offset is taken as UTC, so that the result does not depend on where it is read.
    """
    match = _STAMP.fullmatch(text.strip()) if len(text) <= MAX_CHARACTERS else None
    if match is None:
        raise BadValueError(_NOT_A_DATE)
    day_first, month_first = _days(match["date"])
    if day_first is None and month_first is None:
        raise BadValueError(_NOT_A_DATE)
    time = _time_of_day(match)
    return _instant(day_first, time), _instant(month_first, time)


def _instant(day: int | None, time: int) -> int | None:
    return None if day is None else day * 86_400 * NANOSECONDS + time


def _time_of_day(match: re.Match[str]) -> int:
    hour = int(match["hour"] or 0)
    if hour > (12 if match["half"] else 23):
        raise BadValueError(_NOT_A_DATE)
    if match["half"]:
        hour = hour % 12 + (12 if match["half"] in "Pp" else 0)
    offset = int(match["hours"] or 0) * 60 + int(match["minutes"] or 0)
    minutes = hour * 60 + int(match["minute"] or 0) + (offset if match["sign"] == "-" else -offset)
    fraction = int((match["fraction"] or "")[:9].ljust(9, "0"))
    return (minutes * 60 + int(match["second"] or 0)) * NANOSECONDS + fraction


@lru_cache(maxsize=1024)
def _days(text: str) -> tuple[int | None, int | None]:
    if match := _YEAR_LAST.fullmatch(text):
        first, mark, second, year = match.groups()
        day_first = _ordinal(year, second, first)
        # No locale writes the month first with dots.
        return day_first, day_first if mark == "." else _ordinal(year, first, second)
    match = _YEAR_FIRST.fullmatch(text)
    day = _ordinal(*match.groups()) if match else _day_with_month_name(text)
    return day, day


def _day_with_month_name(text: str) -> int | None:
    words = _WORDS.findall(_WEEKDAY.sub("", _ORDINAL.sub("", text.lower())))
    months = [_MONTHS.index(word[:3]) + 1 for word in words if word[:3] in _MONTHS]
    numbers = sorted(filter(str.isdecimal, words), key=len)
    if len(words) != 3 or len(months) != 1 or len(numbers) != 2 or len(numbers[1]) != 4:
        return None
    return _ordinal(numbers[1], months[0], numbers[0])


def _ordinal(year: str, month: str | int, day: str) -> int | None:
    try:
        return date(int(year), int(month), int(day)).toordinal()
    except ValueError:
        return None
