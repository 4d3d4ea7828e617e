"""What both indexes are given: requests, the events that they caused, and the right answers."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import kvcore

from ..compare.drivers import Tokens

BLOCK_SIZE = 16
WORKERS = 8


@dataclass(frozen=True)
class Event:
    hashes: NDArray[np.uint64]
    parent: int
    tokens: Tokens | None
    """None for a removal."""


@dataclass(frozen=True)
class Arrival:
    prompt: Tokens
    overlaps: dict[int, int]
    """In blocks, for the workers that have any."""
    worker: int
    events: list[Event]


def record(prompts: list[Tokens], blocks: int, path: Path) -> None:
    """Deals the prompts round-robin to real managers of that many blocks."""
    managers = [kvcore.BlockManager(blocks, BLOCK_SIZE, events=2 * blocks) for _ in range(WORKERS)]
    overlaps, rows, hashes = [], [], []
    for number, prompt in enumerate(prompts):
        longer = np.append(prompt, np.int32(0))  # a manager never hits the last token
        overlaps.append([manager.lookup(longer).tokens // BLOCK_SIZE for manager in managers])
        manager = managers[number % WORKERS]
        seq, step = manager.admit(prompt), manager.step()
        step.add(seq, seq.pending)
        step.commit()
        manager.release(seq)
        for event in manager.events():
            is_stored = event.kind == "stored"
            rows.append((number, is_stored, event.start, len(event.hashes), event.parent))
            hashes.append(event.hashes)
    np.savez(
        path,
        overlaps=overlaps,
        rows=np.array(rows, np.uint64),
        hashes=np.concatenate(hashes or [np.empty(0, np.uint64)]),
    )


def read(prompts: list[Tokens], path: Path) -> Iterator[Arrival]:
    saved = np.load(path)
    hashes, events = saved["hashes"], [[] for _ in prompts]
    for number, is_stored, start, count, parent in saved["rows"].tolist():
        tokens = prompts[number][start * BLOCK_SIZE : (start + count) * BLOCK_SIZE]
        events[number].append(Event(hashes[:count], parent, tokens if is_stored else None))
        hashes = hashes[count:]
    for number, depths in enumerate(saved["overlaps"].tolist()):
        overlaps = {worker: depth for worker, depth in enumerate(depths) if depth}
        yield Arrival(prompts[number], overlaps, number % WORKERS, events[number])
