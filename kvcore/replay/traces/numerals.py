"""Numbers, whose decimal mark may be a point or a comma."""

from __future__ import annotations

import re
from decimal import Decimal, InvalidOperation

_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}([,\s]\d{3})+(\.\d+)?")
_SWAP_MARKS = str.maketrans(".,", ",.")
MAX_CHARACTERS = 100


class BadValueError(ValueError):
    """Says what is wrong with a value, in words that follow its column and the value itself."""


def number_readings(value: object) -> tuple[Decimal | None, Decimal | None]:
    """The number if decimals follow a point, and if they follow a comma. None is impossible."""
    if type(value) is int:
        return (number := Decimal(value)), number
    if isinstance(value, float):
        return (exact := _decimal(str(value))), exact
    if isinstance(value, str) and len(text := value.strip()) <= MAX_CHARACTERS:
        return _decimal(text), _decimal(text.translate(_SWAP_MARKS))
    return None, None


def parse_number(value: object, *, decimal_comma: bool = False, whole: bool = False) -> Decimal:
    """The exact, finite number that a JSON value or a CSV cell holds.

    `decimal_comma` says that the file may come from a locale that writes 1.234,5, and `whole`
    that the column holds counts.
    """
    readings = [number for number in number_readings(value) if number is not None]
    if not readings:
        raise BadValueError("which is not a number")
    if readings[0] != readings[-1] and (decimal_comma or (whole and "." in str(value))):
        raise BadValueError(
            "whose mark could be for thousands or decimals; write thousands without a mark, and "
            + ("counts without decimals" if whole else "fewer or more than three decimals")
        )
    return readings[0]


def parse_integer(value: object, *, decimal_comma: bool = False) -> int:
    """A whole number, however it is written: 1200, 1200.0, 1.2e3 or "1,200"."""
    if type(value) is int:
        return value
    if isinstance(value, str) and value.isdecimal() and len(value) <= MAX_CHARACTERS:
        return int(value)
    number = parse_number(value, decimal_comma=decimal_comma, whole=True)
    if number != number.to_integral_value():
        raise BadValueError("which is not a whole number")
    # Beyond this, ids that differ may have been rounded to the same float.
    if number.copy_abs() >= 2**53 and not str(value).strip().lstrip("+-").isdecimal():
        raise BadValueError("which is too large to be exact in that form; write all its digits")
    return int(number)


def _decimal(text: str) -> Decimal | None:
    try:
        number = Decimal(re.sub(r"[,\s]", "", text) if _GROUPED.fullmatch(text) else text)
    except InvalidOperation:
        return None
    is_sound = number.is_finite() and abs(number.adjusted()) < 1000
    return number if is_sound and "_" not in text else None
