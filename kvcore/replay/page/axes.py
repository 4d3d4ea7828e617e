"""Maps values to positions, with round ticks."""

from __future__ import annotations

import math
from collections.abc import Sequence

from kvcore.replay.measure.figures import Unit, written

_MOST_TICKS = 6


class Axis:
    """From `start` to `end` in the picture. A linear one begins at 0."""

    def __init__(
        self, values: Sequence[float], unit: Unit, log: bool, start: float, end: float
    ) -> None:
        self._unit, self._log, self._start, self._end = unit, log, start, end
        low, high = min(values), max(values)
        if not log:
            step = _round_step((high if high > 0 else 1) / 5)
            step = max(step, 1) if unit == "count" else step
            self.ticks = [step * i for i in range(max(1, math.ceil(high / step - 1e-9)) + 1)]
            self._low, self._high = 0.0, self.ticks[-1]
            return
        if high < 2 * low:
            low, high = low / 1.6, high * 1.6
        self._low, self._high = math.log(low / 1.15), math.log(high * 1.15)
        if unit == "times" and len(set(values)) <= _MOST_TICKS:
            self.ticks = sorted(set(values))
            return
        powers = range(math.floor(math.log10(low)) - 1, math.ceil(math.log10(high)) + 1)
        for digits in ((1, 2, 3, 5, 7), (1, 2, 5), (1, 3), (1,)):
            ticks = [digit * 10.0**power for power in powers for digit in digits]
            ticks = [tick for tick in ticks if self._low <= math.log(tick) <= self._high]
            if len(ticks) <= _MOST_TICKS:
                break
        self.ticks = ticks[:: math.ceil(len(ticks) / _MOST_TICKS) or 1]

    def __call__(self, value: float) -> float:
        share = ((math.log(value) if self._log else value) - self._low) / (self._high - self._low)
        return self._start + share * (self._end - self._start)

    def label(self, tick: float) -> str:
        if self._unit == "share":
            return f"{tick * 100:.3g}%"
        if self._unit == "count":
            for scale, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
                if tick >= scale:
                    return f"{tick / scale:g}{suffix}"
        return written(tick, self._unit)


def _round_step(least: float) -> float:
    power = 10.0 ** math.floor(math.log10(least))
    return next(digit * power for digit in (1, 2, 2.5, 5, 10) if digit * power >= least * 0.999999)
