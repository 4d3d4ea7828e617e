"""A manager's counters over the course of a run."""

from __future__ import annotations

import kvcore
from kvcore.results import Stats

_MOST = 400


class Samples:
    """Evenly spaced in ticks. Every second one is dropped whenever there are too many."""

    def __init__(self, manager: kvcore.BlockManager) -> None:
        self._manager, self._stride, self._ticks, self._now = manager, 1, 0, 0.0
        self._taken = [(0.0, manager.stats())]

    def tick(self, now: float) -> None:
        self._ticks += 1
        self._now = now
        if self._ticks % self._stride == 0:
            self._taken.append((now, self._manager.stats()))
            if len(self._taken) > _MOST:
                self._taken, self._stride = self._taken[::2], self._stride * 2

    def all(self) -> tuple[list[float], list[Stats]]:
        """The times and the counters, from before the run to its end."""
        taken = [*self._taken, (self._now, self._manager.stats())]
        return [time for time, _ in taken], [stats for _, stats in taken]
