"""The measurements of one run, as they stand in the JSON. The page is drawn from these alone."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

VERSION = 1
Basis = Literal["measured", "modelled"]
Unit = Literal["count", "share", "times", "seconds", "bytes"]
_POINTS = 96


@dataclass(frozen=True)
class Figure:
    """`value` is None if the run had nothing to take it from."""

    label: str
    value: float | None
    unit: Unit
    basis: Basis


@dataclass(frozen=True)
class Series:
    """In a chart of bars, `x` counts the categories."""

    name: str
    x: list[float]
    y: list[float]
    basis: Basis


@dataclass(frozen=True)
class Chart:
    """Lines, or bars if it has `categories`. Several runs share one that is an `overlay`."""

    title: str
    x_label: str
    x_unit: Unit
    y_unit: Unit
    series: list[Series]
    log_x: bool = False
    log_y: bool = False
    overlay: bool = False
    categories: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Section:
    """`missing` says what this run cannot give, and which option would."""

    figures: dict[str, Figure] = field(default_factory=dict)
    charts: dict[str, Chart] = field(default_factory=dict)
    missing: str | None = None


@dataclass(frozen=True)
class Finding:
    """What limits a run, the figures that show it, and what to change."""

    code: str
    limit: str
    evidence: str
    change: str


@dataclass(frozen=True)
class Measurements:
    """`setup` is what tells this run from others. The finding that matters most is first."""

    version: int
    setup: dict[str, str]
    findings: list[Finding]
    sections: dict[str, Section]


def measured(label: str, value: float | None, unit: Unit = "count") -> Figure:
    return Figure(label, _plain(value), unit, "measured")


def modelled(label: str, value: float | None, unit: Unit = "count") -> Figure:
    return Figure(label, _plain(value), unit, "modelled")


def series(name: str, x: ArrayLike, y: ArrayLike, basis: Basis) -> Series:
    x, y = ([float(f"{value:.7g}") for value in np.asarray(each)] for each in (x, y))
    return Series(name, x, y, basis)


def distribution(name: str, values: ArrayLike, basis: Basis) -> list[Series]:
    """The share of `values` up to each size, or nothing if there are none to draw."""
    ordered = np.sort(np.asarray(values))
    drawn = ordered[ordered > 0]
    if not len(drawn):
        return []
    x = np.unique(np.geomspace(drawn[0], drawn[-1], _POINTS))
    return [series(name, x, np.searchsorted(ordered, x, "right") / len(ordered), basis)]


def percentile(values: NDArray[Any] | list[float], rank: float) -> float | None:
    return float(np.percentile(values, rank)) if len(values) else None


def ratio(part: float, whole: float) -> float | None:
    return part / whole if whole else None


def written(value: float | None, unit: Unit) -> str:
    """A figure for people."""
    if value is None:
        return "none"
    if unit == "share":
        return f"{value:.1%}"
    if unit == "times":
        return f"{_digits(value)}\N{MULTIPLICATION SIGN}"
    if unit == "count":
        return _digits(value)
    if unit == "bytes":
        scales = [(2.0**40, "TiB"), (2.0**30, "GiB"), (2.0**20, "MiB"), (2.0**10, "KiB"), (1, "B")]
    else:
        scales = [(1, "s"), (1e-3, "ms"), (1e-6, "\N{MICRO SIGN}s")]
    if not value:
        return "0"
    scale, name = next((each for each in scales if abs(value) >= each[0]), scales[-1])
    return f"{_digits(value / scale)}\N{NO-BREAK SPACE}{name}"


def _digits(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _plain(value: float | None) -> float | None:
    if value is None:
        return None
    return int(value) if isinstance(value, int | np.integer) else float(value)
