"""The manager's time for a decode step and for a request, tables included."""

from __future__ import annotations

import statistics
import time
from collections.abc import Sequence

import numpy as np

import kvcore

BATCH, PROMPT, CHUNK = 256, 4096, 2048


def decode_seconds(groups: Sequence[kvcore.Group], block_size: int, rounds: int = 100) -> float:
    """The median over rounds of `block_size` steps, in each of which every row gains a block."""
    longest = PROMPT + (rounds + 2) * block_size
    manager = _manager(groups, block_size, BATCH * longest)
    step, sampled = manager.step(), np.zeros(BATCH, np.int32)
    seqs = [manager.admit(np.full(PROMPT + i % block_size, i, np.int32)) for i in range(BATCH)]
    for seq in seqs:
        step.add(seq, seq.pending)
        step.commit([0])
    times = []
    for _ in range(rounds):
        start = time.perf_counter()
        for _ in range(block_size):
            step.add(seqs, 1)
            for group in range(len(groups)):
                step.tables(group=group, patch=True)
            step.commit(sampled)
        times.append((time.perf_counter() - start) / block_size)
    return statistics.median(times)


def request_seconds(groups: Sequence[kvcore.Group], block_size: int, rounds: int = 1000) -> float:
    """The median to admit a new prompt, prefill it in chunks and release it, in a full pool."""
    manager = _manager(groups, block_size, 64 * PROMPT)
    step, times = manager.step(), []
    for number in range(rounds):
        prompt = np.full(PROMPT, number, np.int32)
        start = time.perf_counter()
        seq = manager.admit(prompt)
        while seq.pending:
            step.add(seq, min(seq.pending, CHUNK))
            for group in range(len(groups)):
                step.tables(group=group, patch=True)
            step.commit()
        manager.release(seq)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def _manager(groups: Sequence[kvcore.Group], block_size: int, tokens: int) -> kvcore.BlockManager:
    units = tokens // block_size * sum(group.size for group in groups)
    return kvcore.BlockManager(units, block_size, groups=groups)
