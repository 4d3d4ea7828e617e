"""The times of single calls, and the table of their percentiles."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from time import perf_counter_ns
from typing import Any

import numpy as np

QUANTILES = {"P50": 0.5, "P99": 0.99, "P99.9": 0.999, "max": 1}


def clock_cost() -> int:
    """The median of the nanoseconds between two readings with nothing between them."""
    now = perf_counter_ns
    return statistics.median_low(-(now() - now()) for _ in range(10_000))


class Clocked:
    """Stands in for an object, and keeps the nanoseconds of each call by the method's name."""

    def __init__(self, target: Any) -> None:
        self._target = target
        self.samples: dict[str, list[int]] = {}

    def __getattr__(self, name: str) -> Callable[..., Any]:
        method, now = getattr(self._target, name), perf_counter_ns
        keep = self.samples.setdefault(name, []).append

        def clocked(*arguments: Any, **options: Any) -> Any:
            start = now()
            result = method(*arguments, **options) if options else method(*arguments)
            end = now()
            keep(end - start)
            return result

        return clocked


def percentiles(samples: list[int], clock: int) -> dict[str, int]:
    """Each is the time of a call that happened, less that of the `clock`."""
    times = np.quantile(samples, list(QUANTILES.values()), method="inverted_cdf")
    return {name: max(int(time) - clock, 0) for name, time in zip(QUANTILES, times, strict=True)}


@dataclass(frozen=True)
class Result:
    case: str
    contender: str
    step: float  # the mean nanoseconds in the fastest round
    calls: dict[str, dict[str, int]]  # the percentiles of each method
    clock: int


def table(results: list[Result]) -> Iterator[str]:
    rows = [["case", "contender", "step", "call", *QUANTILES, "clock"]]
    for result in results:
        head = [result.case, result.contender, f"{result.step:,.0f}"]
        for call, times in result.calls.items():
            rows.append([*head, call, *(f"{time:,}" for time in (*times.values(), result.clock))])
            head = [""] * len(head)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    sides = "<<><" + ">" * (len(QUANTILES) + 1)
    for row in rows:
        cells = zip(row, sides, widths, strict=True)
        yield "  ".join(f"{cell:{side}{width}}" for cell, side, width in cells)
