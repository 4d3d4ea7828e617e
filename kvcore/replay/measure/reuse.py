"""Reuse distances of a trace's blocks, which give LRU's hit rate at every capacity at once."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike, NDArray

from kvcore.replay.block_hashes import prefix_hashes
from kvcore.replay.request import Request, kv_length


class Reuse:
    """Takes the requests one at a time. With `answers`, their blocks are cached too.

    Attributes:
        distances: For each prompt block that an endless cache would hit, the least pool in which
            LRU still has it: the distinct blocks used since, and itself. Sorted.
        intervals: For each of those, the seconds since its last use.
        lifetimes: For each block that is used more than once, from its first use to its last.
        distinct: Different blocks in the trace.
    """

    def __init__(self, requests: Sequence[Request], block_size: int, answers: bool = False) -> None:
        self.block_size = block_size
        prompts = np.array([r.prompt_length for r in requests], np.int64)
        self.prompt_tokens = int(prompts.sum())
        counts = np.array([kv_length(r, answers) for r in requests], np.int64) // block_size
        bounds = np.concatenate([[0], np.cumsum(counts)])
        hashes = prefix_hashes(_answered(requests) if answers else requests, bounds, block_size)

        # Stable, so that the uses of one block stay in order of time.
        order = np.argsort(hashes, kind="stable")
        again = np.diff(hashes[order]) == 0
        del hashes
        owners = np.arange(len(requests), dtype=np.int32).repeat(counts)
        users = owners[order]
        last_users = np.full(len(order), -1, np.int32)
        last_users[order[1:][again]] = users[:-1][again]
        del order

        arrivals = np.array([r.arrival for r in requests], np.float64)
        edges = np.flatnonzero(np.diff(again, prepend=False, append=False))
        self.lifetimes = arrivals[users[edges[1::2]]] - arrivals[users[edges[::2]]]
        self.distinct = len(users) - int(again.sum())

        distances = _distances(last_users, bounds)
        # A hit leaves the last token of the prompt out.
        hittable = np.arange(len(owners)) < (bounds[:-1] + (prompts - 1) // block_size)[owners]
        hits = hittable & (last_users >= 0)
        self.distances = np.sort(distances[hits])
        self.intervals = arrivals[owners[hits]] - arrivals[last_users[hits]]

    @property
    def ceiling(self) -> float:
        """The hit rate of a cache that never evicts."""
        return len(self.distances) * self.block_size / max(self.prompt_tokens, 1)

    def hit_rate(self, blocks: ArrayLike) -> NDArray[np.float64]:
        """LRU's, in pools of these sizes."""
        hits = np.searchsorted(self.distances, np.asarray(blocks), "right")
        return np.asarray(hits * self.block_size / max(self.prompt_tokens, 1))

    def blocks_for(self, share: float) -> int | None:
        """The least pool that gets that share of the possible hits, if there are any."""
        if not len(self.distances):
            return None
        return int(self.distances[max(0, int(np.ceil(share * len(self.distances))) - 1)])


def _answered(requests: Sequence[Request]) -> Iterator[Request]:
    for number, request in enumerate(requests):
        answer = request.output_tokens
        if answer is None:  # no prompt has a negative id
            answer = np.full(request.output_length, -1 - number, np.int32)
        ids = np.concatenate([request.tokens(), answer])
        yield replace(request, ids=ids, span=1, prompt_length=len(ids))


def _distances(last_users: NDArray[np.int32], bounds: NDArray[np.int64]) -> NDArray[np.int64]:
    """Works a run at a time, where a run is a request's blocks that one request used last.

    LRU's stack is the requests, newest first, each with the blocks that no later one has used,
    head first. A prefix is shared from its start, so a run is the head of what its user has left.
    """
    distances = np.zeros(len(last_users), np.int64)
    changes = np.flatnonzero(np.diff(last_users)) + 1
    cuts = np.union1d(changes, bounds)
    firsts = np.searchsorted(cuts, bounds).tolist()
    starts, users = cuts.tolist(), last_users[cuts[:-1]].tolist()
    left, total = _Sums(len(bounds)), 0
    for number, count in enumerate(np.diff(bounds).tolist()):
        runs = [
            (users[i], starts[i], starts[i + 1])
            for i in range(firsts[number], firsts[number + 1])
            if users[i] >= 0
        ]
        for user, start, end in runs:
            newer = total - left.through(user)
            distances[start:end] = np.arange(newer + 1, newer + 1 + end - start)
        for user, start, end in runs:
            left.add(user, start - end)
            total -= end - start
        left.add(number, count)
        total += count
    return distances


class _Sums:
    """A Fenwick tree."""

    def __init__(self, size: int) -> None:
        self._tree = [0] * (size + 1)

    def add(self, index: int, amount: int) -> None:
        index += 1
        while index < len(self._tree):
            self._tree[index] += amount
            index += index & -index

    def through(self, index: int) -> int:
        total, index = 0, index + 1
        while index:
            total += self._tree[index]
            index &= index - 1
        return total
