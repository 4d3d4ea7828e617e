"""Admit, commit and release each request of the trace, one at a time."""

from __future__ import annotations

from collections.abc import Callable
from time import perf_counter_ns
from typing import Any

from .. import heap
from ..drivers import BLOCK_SIZE, Cache, Driver, Second, Tokens
from ..trace import Trace
from .outcome import Figures, WrongOutcome, expect, latencies

POOL_BLOCKS = 200_000  # for each group


def from_arrays(driver: Driver, trace: Trace, block_size: int = BLOCK_SIZE) -> Figures:
    blocks = POOL_BLOCKS * BLOCK_SIZE // block_size
    cache = driver.Cache(blocks, block_size)
    return _replay(cache, trace, cache.prepare, blocks, block_size)


def hybrid(second: Second, driver: Driver, trace: Trace) -> Figures:
    cache = driver.HybridCache(2 * POOL_BLOCKS, second)
    return _replay(cache, trace, cache.prepare, 2 * POOL_BLOCKS)


def from_lists(driver: Driver, trace: Trace) -> Figures:
    return _replay(driver.Cache(POOL_BLOCKS), trace, lambda prompt: prompt.tolist())


def with_everything_on(driver: Driver, trace: Trace) -> Figures:
    cache = driver.TieredCache(POOL_BLOCKS)
    return _replay(cache, trace, cache.prepare)


def _replay(
    cache: Cache,
    trace: Trace,
    prepare: Callable[[Tokens], Any],
    blocks: int = POOL_BLOCKS,
    block_size: int = BLOCK_SIZE,
) -> Figures:
    prompts, serve = trace.prompts, cache.serve
    elapsed, hits = [], []
    heap.settle()
    for prompt in prompts:
        request = prepare(prompt)
        start = perf_counter_ns()
        hit = serve(request)
        elapsed.append(perf_counter_ns() - start)
        hits.append(hit)
    unhashed_us = (sum(elapsed) - cache.hashing_ns) / len(elapsed) / 1000

    for number, (hit, limit) in enumerate(zip(hits, trace.hit_limits(), strict=True), 1):
        if hit > limit:
            raise WrongOutcome(f"request {number} hit {hit} tokens, but only {limit} could hit")
    whole_blocks = (len(prompts[-1]) - 1) // block_size
    expect("hit of a repeated prompt", serve(prepare(prompts[-1])), whole_blocks * block_size)
    expect("blocks free or cached at the end", sum(cache.usage()), blocks)
    return {**latencies(elapsed), "unhashed_us": unhashed_us, "hit_tokens": sum(hits)}
