"""Decode a batch of distinct prompts, one token per sequence and step."""

from __future__ import annotations

from time import perf_counter_ns

from .. import heap
from ..drivers import BLOCK_SIZE, WINDOW, Driver, Second
from ..trace import Trace, seeded_tokens
from .outcome import Figures, WrongOutcome, expect, latencies

POOL_BLOCKS = 200_000
SEQUENCES = 256
PROMPT_TOKENS = 2_000
STEPS = 512


def decode_batch(driver: Driver, _trace: Trace, second: Second | None = None) -> Figures:
    prompts = [seeded_tokens(seed, PROMPT_TOKENS) for seed in range(SEQUENCES)]
    batch = driver.Batch(POOL_BLOCKS, prompts, second)
    sampled = seeded_tokens(SEQUENCES, STEPS * SEQUENCES).reshape(STEPS, SEQUENCES)
    steps, decode = [batch.prepare(row) for row in sampled], batch.decode
    elapsed = []
    heap.settle()
    for tokens in steps:
        start = perf_counter_ns()
        decode(tokens)
        elapsed.append(perf_counter_ns() - start)

    held = POOL_BLOCKS - sum(batch.usage())
    full = SEQUENCES * -(-(PROMPT_TOKENS + STEPS) // BLOCK_SIZE)
    if second is None:
        expect("blocks held", held, full)
    else:
        # Managers differ in how soon they let go, but none may keep the second group whole.
        needed = SEQUENCES * (WINDOW // BLOCK_SIZE if second == "window" else 1)
        if not needed <= held - full < full:
            raise WrongOutcome(f"the {second} group holds {held - full:,} blocks, for {needed:,}")
    return {**latencies(elapsed), "held_blocks": held}
