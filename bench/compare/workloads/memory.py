"""Resident memory per cached block, the empty manager included."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from .. import heap
from ..drivers import BLOCK_SIZE, Driver, Tokens
from ..trace import Trace, seeded_tokens
from .outcome import Figures, WrongOutcome, expect

POOL_BLOCKS = 1_000_000
PROMPT_BLOCKS = 500
BATCH = 256
SHORT_PROMPT = 256  # tokens


def filled(driver: Driver, _trace: Trace, blocks: int = POOL_BLOCKS) -> Figures:
    """Distinct prompts that fill the pool exactly, with nothing shared or evicted."""
    seeds, length = range(blocks // PROMPT_BLOCKS), PROMPT_BLOCKS * BLOCK_SIZE
    figures = _growth(driver, (seeded_tokens(seed, length) for seed in seeds), blocks=blocks)
    expect("cached blocks", int(figures["cached_blocks"]), blocks)
    return figures


def churned(driver: Driver, trace: Trace) -> Figures:
    """The trace, whose splits and evictions leave behind whatever waste a manager has."""
    _ = trace.requests  # parsed now, so that they are not counted as growth
    return _growth(driver, trace.stream())


def batched(driver: Driver, _trace: Trace) -> Figures:
    """Short prompts in batches, whose allocations interleave, until the pool has turned over."""
    rounds = 2 * POOL_BLOCKS * BLOCK_SIZE // (BATCH * SHORT_PROMPT)
    batches = (seeded_tokens(i, BATCH * SHORT_PROMPT).reshape(BATCH, -1) for i in range(rounds))
    return _growth(driver, batches, lambda cache, batch: cache.serve_together(batch))


def _growth(
    driver: Driver,
    work: Iterable[Tokens],
    serve: Callable[[Any, Tokens], object] = lambda cache, prompt: cache.serve(
        cache.prepare(prompt)
    ),
    blocks: int = POOL_BLOCKS,
) -> Figures:
    # Code becomes resident when it first runs, and is not a cost per block.
    rehearsal = driver.Cache(PROMPT_BLOCKS)
    rehearsal.serve(rehearsal.prepare(seeded_tokens(0, PROMPT_BLOCKS * BLOCK_SIZE)))

    before = heap.resident_bytes()
    cache = driver.Cache(blocks)
    heap.settle()
    for tokens in work:
        serve(cache, tokens)
    grown = heap.resident_bytes() - before

    usage = cache.usage()
    expect("blocks free or cached at the end", sum(usage), blocks)
    if not usage.cached:
        raise WrongOutcome("no block was cached")
    return {"bytes_per_block": grown / usage.cached, "cached_blocks": usage.cached}
