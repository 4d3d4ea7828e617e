"""The work that allocators are compared on.

A case prepares an allocator of `blocks` blocks and returns the function to time, which frees and
allocates `steps` times. No case asks for more than is free.
"""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from threading import Barrier
from typing import Any

import numpy as np

from bench.micro.case import Case, Run

BLOCKS, BATCH, SIZES, DOMAINS, THREADS = 100_000, 16, (1, 4), 8, 4


def _random(bound: int, count: int, seed: int = 0) -> list[int]:
    return np.random.default_rng(seed).integers(bound, size=count).tolist()


def _scatter(allocator: Any, blocks: int, kept: int) -> list[int]:
    """Fills the pool, and frees all but `kept` random blocks, which it returns."""
    taken = [allocator.allocate_one() for _ in range(blocks)]
    held = [taken[place] for place in np.random.default_rng(0).permutation(blocks).tolist()]
    for block in held[kept:]:
        allocator.free(block)
    return held[:kept]


def _replace(allocator: Any, held: list[int], places: list[int]) -> None:
    allocate_one, free = allocator.allocate_one, allocator.free
    for place in places:
        free(held[place])
        held[place] = allocate_one()


def empty(allocator: Any, blocks: int, steps: int) -> Run:
    def run() -> None:
        allocate_one, free = allocator.allocate_one, allocator.free
        for _ in range(steps):
            free(allocate_one())

    return run


def half(allocator: Any, blocks: int, steps: int) -> Run:
    for _ in range(blocks // 2):
        allocator.allocate_one()
    return empty(allocator, blocks, steps)


def scattered(allocator: Any, blocks: int, steps: int) -> Run:
    held = _scatter(allocator, blocks, blocks * 99 // 100)
    return partial(_replace, allocator, held, _random(len(held), steps))


def batches(allocator: Any, blocks: int, steps: int) -> Run:
    _scatter(allocator, blocks, blocks // 2)
    held = [allocator.allocate(BATCH) for _ in range(blocks * 49 // 100 // BATCH)]
    places = _random(len(held), steps)

    def run() -> None:
        allocate, free = allocator.allocate, allocator.free
        for place in places:
            free(held[place])
            held[place] = allocate(BATCH)

    return run


def sizes(allocator: Any, blocks: int, steps: int) -> Run:
    # With no more blocks than slabs, one slab is empty after each free, whatever the placement.
    classes = _random(len(SIZES), blocks // max(SIZES))
    held = [allocator.allocate_one(size_class=size_class) for size_class in classes]
    changes = list(zip(_random(len(held), steps), _random(len(SIZES), steps, 1), strict=True))

    def run() -> None:
        allocate_one, free = allocator.allocate_one, allocator.free
        for place, size_class in changes:
            free(held[place], size_class=classes[place])
            held[place], classes[place] = allocate_one(size_class=size_class), size_class

    return run


def domains(allocator: Any, blocks: int, steps: int) -> Run:
    held = [allocator.allocate_one(domain=place % DOMAINS) for place in range(blocks * 9 // 10)]
    places = _random(len(held), steps)

    def run() -> None:
        allocate_one, free = allocator.allocate_one, allocator.free
        for place in places:
            free(held[place])
            held[place] = allocate_one(domain=place % DOMAINS)

    return run


def threads(allocator: Any, blocks: int, steps: int) -> Run:
    held = _scatter(allocator, blocks, blocks * 99 // 100)
    shares = [held[thread::THREADS] for thread in range(THREADS)]
    places = _random(len(held) // THREADS, steps // THREADS)
    start = Barrier(THREADS)

    def work(share: list[int]) -> None:
        start.wait()
        _replace(allocator, share, places)

    def run() -> None:
        with ThreadPoolExecutor(THREADS) as pool:
            list(pool.map(work, shares))

    return run


CASES = [
    Case(empty),
    Case(half),
    Case(scattered),
    Case(batches, needs="batches"),
    Case(sizes, needs="sizes", options={"sizes": SIZES}),
    Case(domains, needs="domains", options={"domains": DOMAINS}),
    Case(threads, needs="threads"),
]
