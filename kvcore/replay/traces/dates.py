"""Dates, as dateutil reads them, but for what it would have to guess."""

from __future__ import annotations

import re
from datetime import datetime, timedelta, timezone
from decimal import Decimal

from dateutil import parser

from kvcore.replay.traces.numerals import MAX_CHARACTERS

_YEAR_LAST = re.compile(r"\b(\d\d?)([-/. ])(\d\d?)\2\d{4}")
_EPOCH = datetime(1970, 1, 1, tzinfo=timezone.utc)


def date_readings(value: object) -> tuple[Decimal | None, Decimal | None]:
    """Unix time in seconds if the day comes before the month, and if it comes after.

    None is impossible, and most spellings give the same for both. A time without an offset is in
    UTC, so that the result does not depend on where it is read.
    """
    if not isinstance(value, str) or len(text := value.strip()) > MAX_CHARACTERS:
        return None, None
    try:
        when = _parse(text)
    except (ValueError, ArithmeticError):
        return None, None
    if not (match := _YEAR_LAST.search(text)):
        return (seconds := _seconds(when, when.day, when.month)), seconds
    first, second = int(match[1]), int(match[3])
    day_first = _seconds(when, first, second)
    # No locale writes the month first with dots.
    return day_first, day_first if match[2] == "." else _seconds(when, second, first)


def _parse(text: str) -> datetime:
    try:
        return datetime.fromisoformat(text)  # It is far quicker, and most traces have this form.
    except ValueError:
        # dateutil would take GMT+1 for an hour west, as POSIX does.
        text = re.sub("(GMT|UTC)(?=[+-])", " ", text)
    when = parser.parse(text, default=datetime.min, tzinfos=_offset)
    other = parser.parse(text, default=datetime(2, 3, 20), tzinfos=_offset)
    if when != other or when.year < 1000 or str(when.year) not in text:
        raise ValueError("the day, the month or the year is missing, or the year has two digits")
    return when


def _offset(zone: str | None, seconds: int | None) -> int | None:
    if zone and seconds is None:
        raise ValueError("a zone's name does not settle its offset")
    return seconds


def _seconds(when: datetime, day: int, month: int) -> Decimal | None:
    try:
        time = when.replace(day=day, month=month, tzinfo=when.tzinfo or timezone.utc) - _EPOCH
    except ValueError:
        return None
    return Decimal(time // timedelta(microseconds=1)).scaleb(-6)
