"""Stands in for a mover: each transfer takes modelled time and moves no bytes."""

from __future__ import annotations

import heapq
import itertools

import kvcore
from kvcore.engine.simulated.clock import Clock
from kvcore.engine.simulated.roofline import Roofline


class SimulatedMover:
    """Like a real mover, it starts and finishes transfers only when the scheduler calls it.

    Attributes:
        clock: Give it to the runner.
        waited_s: The time that it has kept the scheduler waiting.
        blocked_s: The part of that which went to blocking transfers.
    """

    def __init__(
        self, manager: kvcore.BlockManager, roofline: Roofline, clock: Clock | None = None
    ) -> None:
        self.manager, self.links, self.clock = manager, roofline.links(manager), clock or Clock()
        self.waited_s = self.blocked_s = 0.0
        self._numbers = itertools.count()
        self._in_flight: list[tuple[float, int, kvcore.Transfer]] = []  # a heap, by their ends

    def advance(self) -> None:
        """Finishes the transfers that have ended and starts new ones. Waits for blocking ones."""
        self._catch_up()
        start = self.clock.now
        while self.manager.blocking and self.wait():
            pass
        self.blocked_s += self.clock.now - start

    def wait(self) -> bool:
        """Moves the clock on until one more transfer has ended. Returns False if there is none."""
        self._start_new()
        if not self._in_flight:
            return False
        self.waited_s += self.clock.wait_until(self._in_flight[0][0])
        self._catch_up()
        return True

    def _catch_up(self) -> None:
        self._start_new()
        while self._in_flight and self._in_flight[0][0] <= self.clock.now:
            heapq.heappop(self._in_flight)[2].finish()
            self._start_new()

    def _start_new(self) -> None:
        for transfer in self.manager.transfers():
            end = self.links.carry(transfer, self.clock.now)
            heapq.heappush(self._in_flight, (end, next(self._numbers), transfer))
