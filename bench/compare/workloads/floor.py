"""The least that the work could cost from Python, with no manager."""

from __future__ import annotations

from collections import deque
from time import perf_counter_ns

import numpy as np

from .. import heap
from ..drivers import BLOCK_SIZE, Driver
from ..trace import Trace
from .admit import POOL_BLOCKS
from .allocator import SINGLE_ROUNDS
from .outcome import Figures, expect, latencies


def copy_requests(_driver: Driver, trace: Trace) -> Figures:
    """One pass over the tokens and one over the block ids."""
    prompts = trace.prompts
    longest = max(map(len, prompts))
    token_buffer, id_buffer = np.ones(longest, np.int32), np.ones(longest, np.int32)
    pool = np.arange(POOL_BLOCKS, dtype=np.int32)
    elapsed, first = [], 0
    heap.settle()
    for prompt in prompts:
        count = -(-len(prompt) // BLOCK_SIZE)
        if first + count > POOL_BLOCKS:
            first = 0
        # Making the views is NumPy's overhead and no part of a floor.
        tokens, table = token_buffer[: len(prompt)], id_buffer[:count]
        ids = pool[first : first + count]
        start = perf_counter_ns()
        tokens[...] = prompt
        table[...] = ids
        elapsed.append(perf_counter_ns() - start)
        first += count

    expect("values copied wrongly", int((tokens != prompt).sum() + (table != ids).sum()), 0)
    return latencies(elapsed)


def cycle_deque(_driver: Driver, _trace: Trace) -> Figures:
    ids = deque(range(POOL_BLOCKS))
    allocate, free = ids.pop, ids.append
    heap.settle()
    start = perf_counter_ns()
    for _ in range(SINGLE_ROUNDS):
        free(allocate())
    elapsed = perf_counter_ns() - start
    expect("distinct blocks left to take", len(set(ids)), POOL_BLOCKS)
    return {"single_ns": elapsed / SINGLE_ROUNDS}
