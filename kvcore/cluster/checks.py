"""Checks of the arguments of routers and event streams."""

from __future__ import annotations

import math
from numbers import Integral, Real

from kvcore.errors import ArgumentError, ArgumentTypeError


def check_number(name: str, value: float, least: float, most: float = math.inf) -> float:
    given: object = value
    if isinstance(given, bool) or not isinstance(given, int | float | Real):
        raise ArgumentTypeError(f"{name} must be a number, not {type(value).__name__}")
    number = as_float(value)
    if not least <= number <= most or number == math.inf:
        allowed = f"finite and at least {least}" if most == math.inf else f"from {least} to {most}"
        raise ArgumentError(f"{name} is {shown(value)} but must be {allowed}")
    return number


def check_count(name: str, value: int, least: int) -> int:
    given: object = value
    if isinstance(given, bool) or not isinstance(given, int | Integral):
        raise ArgumentTypeError(f"{name} must be an integer, not {type(value).__name__}")
    if not least <= value < 2**31:
        raise ArgumentError(f"{name} is {shown(value)} but must be from {least} to {2**31 - 1}")
    return int(value)


def check_positive(**values: float) -> None:
    for name, value in values.items():
        if not isinstance(value, Real):
            raise ArgumentTypeError(f"{name} is {value!r} but must be a number")
        if not 0 < as_float(value) < math.inf:
            raise ArgumentError(f"{name} is {shown(value)} but must be above 0 and finite")


def check_worker(worker: object) -> None:
    try:
        hash(worker)
    except TypeError as error:
        raise ArgumentTypeError(f"a worker must be hashable, such as a name ({error})") from None


def as_float(value: float) -> float:
    """An integer that no float can hold is infinite."""
    try:
        return float(value)
    except OverflowError:
        return math.inf if value > 0 else -math.inf


def shown(value: float) -> float:
    """Python refuses to print a very long integer."""
    return value if math.isfinite(number := as_float(value)) else number
