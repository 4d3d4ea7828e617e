"""Turns stores and removals of copies into those of a set."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable


class Copies:
    """How many copies of each block each place has."""

    def __init__(self) -> None:
        self._counts: defaultdict[str, Counter[int]] = defaultdict(Counter)

    def add(self, place: str, hashes: Iterable[int]) -> None:
        self._counts[place].update(hashes)

    def remove(self, place: str, hashes: Iterable[int]) -> list[int]:
        """Takes one copy of each away, and returns those that have none left."""
        counts, gone = self._counts[place], []
        for block in hashes:
            if counts[block] > 1:
                counts[block] -= 1
            else:
                counts.pop(block, None)
                gone.append(block)
        return gone

    def clear(self) -> None:
        self._counts.clear()
