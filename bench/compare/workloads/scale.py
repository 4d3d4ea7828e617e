"""The same traffic on full pools of different sizes."""

from __future__ import annotations

from collections.abc import Iterator
from time import perf_counter_ns

import numpy as np

from .. import heap
from ..drivers import BLOCK_SIZE, Driver, Tokens
from ..trace import Trace, seeded_tokens
from .outcome import Figures, expect, latencies

PROMPT_BLOCKS = 64
REQUESTS = 40_000
PASSES = 3


def prompts(blocks: int) -> Iterator[tuple[Tokens, int]]:
    """Each with its hit. Once the pool is full, every other one shares half of a cached prompt.

    That one is drawn from the newer half of the pool, so it is as cold as the pool is large.
    """
    length, count = PROMPT_BLOCKS * BLOCK_SIZE, blocks // PROMPT_BLOCKS
    prompt, rng = seeded_tokens(0, length), np.random.default_rng(0)
    heads = list(range(count))
    for number in range(count + REQUESTS):
        shares = number >= count and number % 2
        if number >= count:
            heads.append(heads[-int(rng.integers(1, count // 2))] if shares else number)
        prompt[0], prompt[length // 2] = heads[number], number
        yield prompt, length // 2 if shares else 0


def timed(blocks: int, driver: Driver, _trace: Trace) -> Figures:
    """Each request counts with its best of several passes, which leaves only the manager's own
    stalls. The slowest is sought in the filling too."""
    passes = [_one_pass(blocks, driver) for _ in range(PASSES)]
    best = np.min(passes, axis=0)
    return {**latencies(best[-REQUESTS:].tolist()), "max_us": float(best.max()) / 1000}


def _one_pass(blocks: int, driver: Driver) -> list[int]:
    cache, elapsed = driver.Cache(blocks), []
    heap.settle()
    for prompt, expected in prompts(blocks):
        start = perf_counter_ns()
        hit = cache.serve(prompt)
        elapsed.append(perf_counter_ns() - start)
        expect("hit tokens", hit, expected)
    expect("cached blocks", cache.usage().cached, blocks)
    return elapsed
