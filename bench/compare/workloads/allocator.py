"""Allocate blocks and free them again, singly and in bulk."""

from __future__ import annotations

from time import perf_counter_ns

from .. import heap
from ..drivers import Driver
from ..trace import Trace
from .outcome import Figures, expect

POOL_BLOCKS = 200_000
SINGLE_ROUNDS = 500_000


def allocate_and_free(driver: Driver, _trace: Trace) -> Figures:
    return {
        "single_ns": _per_block(driver, count=1, rounds=SINGLE_ROUNDS),
        "bulk_ns": _per_block(driver, count=1024, rounds=2_000),
    }


def _per_block(driver: Driver, count: int, rounds: int) -> float:
    pool = driver.Pool(POOL_BLOCKS)
    heap.settle()
    start = perf_counter_ns()
    pool.cycle(count, rounds)
    elapsed = perf_counter_ns() - start
    expect("distinct blocks left to take", len(set(pool.take(POOL_BLOCKS))), POOL_BLOCKS)
    return elapsed / (count * rounds)
