"""Numbers as programs and spreadsheets write them."""

from __future__ import annotations

import re
import unicodedata
from decimal import Decimal

_PLAIN = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d{1,3})?")
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}(?P<mark>[,.' ])\d{3}((?P=mark)\d{3})*(?P<rest>[.,]\d+)?")
_ONE_MARK = re.compile(r"[1-9]\d{0,2}(?P<mark>[.,])\d{3}")
_MAX_CHARACTERS = 100


class BadValueError(ValueError):
    """Says what is wrong with a value, in words that follow its column and the value itself."""


def parse_number(value: object, *, decimal_comma: bool = False, whole: bool = False) -> Decimal:
    """The exact, finite number that a JSON value or a CSV cell holds.

    `decimal_comma` says that the file may come from a locale that writes 1.234,5, and `whole`
    that the column holds counts.
    """
    if type(value) is int:
        return Decimal(value)
    if not isinstance(value, float | str):
        raise BadValueError("which is not a number")
    if len(text := str(value).strip()) > _MAX_CHARACTERS:
        raise BadValueError("which is not a number")
    text = unicodedata.normalize("NFKC", text).strip().replace("\u2212", "-")
    if isinstance(value, str):
        _refuse_ambiguous(text, decimal_comma, whole)
        if not _PLAIN.fullmatch(text):
            text = _without_grouping(text)
    if not _PLAIN.fullmatch(text):
        raise BadValueError("which is not a number")
    return Decimal(text)


def parse_integer(value: object, *, decimal_comma: bool = False) -> int:
    """A whole number, however it is written: 1200, 1200.0, 1.2e3 or "1,200"."""
    if type(value) is int:
        return value
    if isinstance(value, str) and value.isdecimal() and len(value) <= _MAX_CHARACTERS:
        return int(value)
    number = parse_number(value, decimal_comma=decimal_comma, whole=True)
    if number != number.to_integral_value():
        raise BadValueError("which is not a whole number")
    # Beyond this, ids that differ may have been rounded to the same float.
    if number.copy_abs() >= 2**53 and not str(value).strip().lstrip("+-").isdecimal():
        raise BadValueError("which is too large to be exact in that form; write all its digits")
    return int(number)


def _refuse_ambiguous(text: str, decimal_comma: bool, whole: bool) -> None:
    match = _ONE_MARK.fullmatch(text)
    if match and (decimal_comma if match["mark"] == "," else whole):
        raise BadValueError(
            f'where "{match["mark"]}" could mark thousands or decimals; write thousands without '
            "a mark, and " + ("counts without decimals" if whole else "decimals with a point")
        )


def _without_grouping(text: str) -> str:
    match = _GROUPED.fullmatch(text)
    if match and not (match["rest"] or "").startswith(match["mark"]):
        text = text.replace(match["mark"], "")
    return text.replace(",", ".")
