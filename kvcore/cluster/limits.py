"""Checks of a router's numeric arguments."""

from __future__ import annotations

import math
from numbers import Integral, Real

from kvcore.errors import ArgumentError, ArgumentTypeError


def check_number(name: str, value: float, least: float, most: float = math.inf) -> float:
    given: object = value
    if isinstance(given, bool) or not isinstance(given, int | float | Real):
        raise ArgumentTypeError(f"{name} must be a number, not {type(value).__name__}")
    if not least <= value <= most or value == math.inf:
        allowed = f"finite and at least {least}" if most == math.inf else f"from {least} to {most}"
        raise ArgumentError(f"{name} is {value} but must be {allowed}")
    return float(value)


def check_count(name: str, value: int, least: int) -> int:
    given: object = value
    if isinstance(given, bool) or not isinstance(given, int | Integral):
        raise ArgumentTypeError(f"{name} must be an integer, not {type(value).__name__}")
    if not least <= value < 2**31:
        raise ArgumentError(f"{name} is {value} but must be from {least} to {2**31 - 1}")
    return int(value)
