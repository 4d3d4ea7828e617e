"""Names each block of a trace by its prefix, for analyses that look at the whole trace at once."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from kvcore.errors import ArgumentError
from kvcore.limits import MAX_ANALYSED_BLOCKS
from kvcore.replay.request import Request


def prefix_hashes(
    requests: Iterable[Request], bounds: NDArray[np.int64], block_size: int
) -> NDArray[np.uint64]:
    """For each whole block, a hash of the scope and of all tokens up to its end.

    Request `i` gives the hashes from `bounds[i]` to `bounds[i + 1]`.
    """
    if bounds[-1] > MAX_ANALYSED_BLOCKS:
        raise ArgumentError(
            f"the requests have {bounds[-1]:,} blocks, but Belady's rule and a report take at most "
            f"{MAX_ANALYSED_BLOCKS:,}; replay fewer requests (--limit), or in larger blocks"
        )
    hashes = np.empty(bounds[-1], np.uint64)
    longest = int(np.diff(bounds).max(initial=0))
    if not longest:
        return hashes
    keys = _mixed(np.arange(1, block_size + longest + 1, dtype=np.uint64))
    by_offset, by_position = keys[:block_size] | np.uint64(1), keys[block_size:]
    scopes: dict[object, int] = {}
    for request, (start, end) in zip(requests, pairwise(bounds), strict=True):
        if count := end - start:
            blocks = request.tokens()[: count * block_size].reshape(count, block_size)
            contents = blocks.astype(np.uint64) @ by_offset + by_position[:count]
            scope = scopes.setdefault((request.salt, request.adapter), len(scopes))
            hashes[start:end] = np.cumsum(_mixed(contents)) + np.uint64(scope)
    return hashes


def _mixed(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's finalizer."""
    values = (values ^ values >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ values >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return values ^ values >> np.uint64(31)
