"""Finds the cheapest sizes of one or two tiers in few trials."""

from __future__ import annotations

import functools
import math
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Sequence

from kvcore.errors import ArgumentError

Sizes = tuple[int, ...]
"""For each tier, its size, or 0 if it is left out."""

MAX_TIERS = 2
_RUNGS_PER_DOUBLING = 8
_WORTH_A_TRIAL = 0.95


def ladder(least: int, most: int) -> list[int]:
    """Round sizes from `least` up, at most an eighth apart, and then `most`."""
    rungs, size = [], 1 << max(least - 1, 0).bit_length()
    while size < most:
        rungs.append(size)
        size += max(1, (1 << (size.bit_length() - 1)) // _RUNGS_PER_DOUBLING)
    return [*rungs, most]


def cheapest(
    ladders: Sequence[Sequence[int]], prices: Sequence[float], meets: Callable[[Sizes], bool]
) -> Sizes | None:
    """Sizes from the ladders for which `meets` has returned True, or None if it never did.

    It assumes that making a tier larger never hurts, though adding one may. Then no choice that
    meets the target is more than 5% cheaper. No sizes are tried twice.
    """
    if not 1 <= len(ladders) == len(prices) <= MAX_TIERS:
        raise ArgumentError(f"give 1 to {MAX_TIERS} ladders, and a price for each")
    if not all(0 < price < math.inf for price in prices):
        raise ArgumentError(f"the prices are {list(prices)} but must be finite and above 0")
    if meets(none := (0,) * len(ladders)):
        return none
    search = _Search(prices, meets)
    for tier in sorted(range(len(ladders)), key=prices.__getitem__):
        search.along([(*none[:tier], size, *none[tier + 1 :]) for size in ladders[tier]])
    if len(ladders) == MAX_TIERS:
        search.across(*ladders)
    return search.best


class _Search:
    def __init__(self, prices: Sequence[float], meets: Callable[[Sizes], bool]) -> None:
        self.best: Sizes | None = None
        self._prices, self._meets = prices, functools.cache(meets)
        self._failed: list[Sizes] = []

    def along(self, line: Sequence[Sizes]) -> None:
        """Bisects sizes that grow."""
        line = [sizes for sizes in line if self._is_cheaper(sizes)]
        if line and self._passes(line[-1]):
            self.best = line[bisect_left(line, True, hi=len(line) - 1, key=self._passes)]

    def across(self, uppers: Sequence[int], lowers: Sequence[int]) -> None:
        """Branch and bound over ranges of the upper tier's sizes."""
        ranges = deque([uppers])
        while ranges:
            left = [upper for upper in ranges.popleft() if self._is_cheaper((upper, lowers[0]))]
            if not left:
                continue
            # Nothing cheaper in the range has more of either tier than this.
            lower = max(lower for lower in lowers if self._is_cheaper((left[0], lower)))
            if self._passes((left[-1], lower)):
                middle = len(left) // 2
                self.along([(left[middle], lower) for lower in lowers])
                ranges += [left[:middle], left[middle + 1 :]]

    def _passes(self, sizes: Sizes) -> bool:
        for failed in self._failed:
            if all(0 < a <= b or a == b for a, b in zip(sizes, failed, strict=True)):
                return False
        if not (passes := self._meets(sizes)):
            self._failed.append(sizes)
        return passes

    def _is_cheaper(self, sizes: Sizes) -> bool:
        return self.best is None or self._cost(sizes) < _WORTH_A_TRIAL * self._cost(self.best)

    def _cost(self, sizes: Sizes) -> float:
        return sum(size * price for size, price in zip(sizes, self._prices, strict=True))
