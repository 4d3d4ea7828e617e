"""The counts that every kind of replay gives."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class CacheResult:
    """What a cache made of a trace.

    Attributes:
        blocks, block_size: The pool.
        requests: Every request, including those that were too big.
        too_big: Requests skipped because they alone need more blocks than the pool has.
        prompt_tokens: Prompt tokens of the requests that were served.
        hit_tokens: Those of them that were in the cache when their request started.
        hit_tokens_by_tier: The same by where they were found, from `"device"` down.
        hit_rate: `hit_tokens / prompt_tokens`, or 0 if nothing was served.
        evicted_blocks: Cached blocks that the pool gave up to make room.
        policy_errors: Times that a Python eviction policy raised or returned nonsense.
    """

    blocks: int
    block_size: int
    requests: int
    too_big: int
    prompt_tokens: int
    hit_tokens: int
    hit_tokens_by_tier: dict[str, int]
    hit_rate: float
    evicted_blocks: int
    policy_errors: int
