"""Turns stores and removals of copies into those of a set."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence


class Copies:
    """How many copies of each block each place has. Unless `counted`, one removal takes all."""

    def __init__(self, *, counted: bool = True) -> None:
        self._counts: defaultdict[str, Counter[int]] = defaultdict(Counter)
        self._counted = counted

    def __contains__(self, block: object) -> bool:
        return any(block in counts for counts in self._counts.values())

    def add(self, place: str, hashes: Iterable[int]) -> None:
        self._counts[place].update(hashes)

    def remove(self, place: str, hashes: Iterable[int]) -> list[int]:
        """Takes one copy of each away, and returns those that have none left."""
        counts, gone = self._counts[place], []
        for block in hashes:
            if self._counted and counts[block] > 1:
                counts[block] -= 1
            else:
                counts.pop(block, None)
                gone.append(block)
        return gone

    def find(self, hashes: Sequence[int]) -> Iterator[tuple[str, list[int]]]:
        """Each place that has some of these blocks, with those that it has."""
        for place, counts in self._counts.items():
            if found := [block for block in hashes if block in counts]:
                yield place, found

    def clear(self) -> None:
        self._counts.clear()
