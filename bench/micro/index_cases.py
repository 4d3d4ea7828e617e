"""The work that prefix indexes are compared on.

A case fills an index with `cached` prompts and returns the function to time, which takes `steps`
prompts. A block has the same id in every prompt that shares it.
"""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bench.micro.case import Case, Run

BLOCK_SIZE, BLOCKS, SHARED, FAMILIES, VOCABULARY = 16, 32, 8, 10, 128_000
Prompt = tuple[NDArray[np.int32], NDArray[np.int32]]  # tokens and block ids


@cache
def _prompts(count: int) -> list[Prompt]:
    """Each begins with the `SHARED` blocks of its family."""
    shape = count, BLOCKS * BLOCK_SIZE
    tokens = np.random.default_rng(0).integers(VOCABULARY, size=shape, dtype=np.int32)
    ids = np.arange(count * BLOCKS, dtype=np.int32).reshape(count, BLOCKS)
    family = np.arange(count) % FAMILIES
    tokens[:, : SHARED * BLOCK_SIZE] = tokens[family, : SHARED * BLOCK_SIZE]
    ids[:, :SHARED] = ids[family, :SHARED]
    tokens.flags.writeable = ids.flags.writeable = False  # all contenders share them
    return list(zip(tokens, ids, strict=True))


def _fill(index: Any, cached: int, steps: int) -> list[Prompt]:
    """Inserts `cached` prompts, and returns `steps` new ones."""
    prompts = _prompts(cached + steps)
    for tokens, ids in prompts[:cached]:
        index.insert(tokens, ids)
    return prompts[cached:]


def _known(cached: int, steps: int) -> list[NDArray[np.int32]]:
    prompts = _prompts(cached + steps)
    return [prompts[place][0] for place in np.random.default_rng(1).integers(cached, size=steps)]


def _match(index: Any, prompts: list[NDArray[np.int32]]) -> Run:
    def run() -> None:
        match = index.match
        for tokens in prompts:
            match(tokens)

    return run


def hit(index: Any, cached: int, steps: int) -> Run:
    _fill(index, cached, steps)
    return _match(index, _known(cached, steps))


def diverge(index: Any, cached: int, steps: int) -> Run:
    _fill(index, cached, steps)
    prompts = np.array(_known(cached, steps))
    prompts[np.arange(steps), np.random.default_rng(2).integers(prompts.shape[1], size=steps)] += 1
    return _match(index, list(prompts))


def grow(index: Any, cached: int, steps: int) -> Run:
    prompts = _fill(index, cached, steps)

    def run() -> None:
        insert = index.insert
        for tokens, ids in prompts:
            insert(tokens, ids)

    return run


def turnover(index: Any, cached: int, steps: int) -> Run:
    prompts = _fill(index, cached, steps)

    def run() -> None:
        insert, evict = index.insert, index.evict
        for tokens, ids in prompts:
            insert(tokens, ids)
            evict(BLOCKS - SHARED)

    return run


CASES = [Case(hit), Case(diverge), Case(grow), Case(turnover, needs="eviction")]
