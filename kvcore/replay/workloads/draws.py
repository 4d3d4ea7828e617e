"""The random draws that workloads are made of."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from kvcore.replay.request import Request, Tokens

SECONDS_PER_OUTPUT_TOKEN = 0.025
_VOCABULARY = 32_000


class Draws:
    """A seeded stream of lengths, texts, choices and times."""

    def __init__(self, seed: int) -> None:
        # Unlike Generator, RandomState promises the same stream in every NumPy release.
        self.random = np.random.RandomState(seed)

    def length(self, median: int, limit: int, sigma: float = 0.8) -> int:
        """Log-normal, from 1 to `limit`."""
        return min(1 + int(median * self.random.lognormal(sigma=sigma)), limit)

    def text(self, length: int) -> Tokens:
        return self.random.randint(_VOCABULARY, size=length, dtype=np.int32)

    def documents(self, count: int, median: int) -> list[Tokens]:
        return [self.text(self.length(median, 8 * median, sigma=0.6)) for _ in range(count)]

    def zipf(self, choices: int, count: int, exponent: float = 1.0) -> NDArray[np.int_]:
        """`count` numbers below `choices`, of which 0 is the most popular."""
        popularity = 1 / np.arange(1, choices + 1) ** exponent
        return self.random.choice(choices, size=count, p=popularity / popularity.sum())

    def arrivals(self, count: int, per_second: float) -> list[float]:
        """A Poisson process whose first arrival is at 0."""
        gaps = self.random.exponential(1 / per_second, size=count - 1)
        return [0.0, *map(float, gaps.cumsum())]

    def question(self, arrival: float, *context: Tokens, type: str) -> Request:
        """A request that asks something new about `context`, and that nobody follows up."""
        prompt = np.concatenate([*context, self.text(self.length(40, 500))])
        return Request(arrival, len(prompt), self.length(150, 2000), prompt, type=type)
