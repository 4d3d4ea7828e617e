"""Which worker holds which prefix in which tier."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from itertools import count
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from kvcore import _core
from kvcore.cluster.checks import check_worker
from kvcore.cluster.process_lock import ProcessLock
from kvcore.results import CacheEvent

if TYPE_CHECKING:
    from kvcore._core import _Integers, _Label, _Media

_NOBODY = 2**64 - 1


@dataclass(frozen=True, slots=True)
class IndexStats:
    """What a `RouterIndex` keeps."""

    workers: int
    """Those that hold something."""
    blocks: int
    """Summed over the workers. A block counts once for a worker, in however many tiers."""
    distinct_blocks: int
    """The blocks that anybody holds and those before them, each once."""
    runs: int


class RouterIndex:
    """The prefixes of a fleet, as its workers' events tell them. Thread-safe.

    It keeps a 64-bit digest of each block and no tokens, so it guides requests and decides no hit.

    Args:
        block_size: Tokens in a block, on every worker.
        tiers: Names, fastest first. Any other tier ranks after them, in order of appearance.
    """

    def __init__(
        self, block_size: int = 16, *, tiers: Sequence[str] = ("device", "host", "pool", "disk")
    ) -> None:
        self._index = _core.RouterIndex(block_size, tiers)
        self._numbers: dict[Hashable, int] = {}  # replaced at each change, which `_columns` sees
        self._columns: tuple[object, object, NDArray[np.uint64]] = (
            None,
            None,
            np.empty(0, np.uint64),
        )
        self._names: dict[int, Hashable] = {}
        self._unused = count()
        self._lock = ProcessLock()  # for changes; a lookup needs none

    @property
    def block_size(self) -> int:
        return self._index.block_size

    def apply(self, worker: Hashable, events: Iterable[CacheEvent]) -> int:
        """Applies a worker's events in order, or none if one is malformed.

        Storing what is there, or removing what is not, changes nothing. Returns how many events
        were an "overflow" or stored below an unknown parent: after any, apply a snapshot.
        """
        if not isinstance(events, list) and isinstance(events, Iterable):
            events = list(events)  # a generator may wait, and must not do so under the lock
        with self._lock():
            number = self._numbers.get(check_worker(worker))
            if number is None:
                # It is named first, so that Ctrl-C cannot leave blocks that belong to nobody.
                number = next(self._unused)
                self._numbers = self._numbers | {worker: number}
            self._names[number] = worker
            return self._index.apply(number, events)

    def remove_worker(self, worker: Hashable) -> None:
        """Forgets a worker, if it is known, and frees what only it held."""
        with self._lock():
            number = self._numbers.get(check_worker(worker))
            if number is not None:
                self._index.remove_worker(number)
                self._names.pop(number, None)
                self._numbers = {name: n for name, n in self._numbers.items() if n != number}

    def overlaps(
        self,
        tokens: _Integers,
        *,
        salt: _Label | None = None,
        adapter: _Label | None = None,
        media: _Media = (),
    ) -> dict[Hashable, dict[str, int]]:
        """`{worker: {tier: blocks}}`: the prompt's leading blocks that each has without a gap.

        A block counts once, in its fastest tier. Workers and tiers with none are left out.
        """
        return self._index.overlaps(self._names, tokens, salt, adapter, media)

    def _table(
        self,
        workers: tuple[Hashable, ...],
        tokens: _Integers,
        salt: _Label | None,
        adapter: _Label | None,
        media: _Media,
    ) -> tuple[tuple[str, ...], NDArray[np.float64]]:
        """The overlaps for a `Router`: tiers, and blocks by tier and worker."""
        numbers, (asked, known, columns) = self._numbers, self._columns
        if asked is not workers or known is not numbers:
            columns = np.array([numbers.get(name, _NOBODY) for name in workers], np.uint64)
            self._columns = workers, numbers, columns
        return self._index.overlap_table(columns, tokens, salt, adapter, media)

    def stats(self) -> IndexStats:
        return IndexStats(*self._index.stats())

    def check(self) -> None:
        """A full audit. Raises `InvariantError` on the first fault."""
        self._index.check()

    def __repr__(self) -> str:
        now = self.stats()
        return (
            f"<RouterIndex: {now.blocks} blocks of {self.block_size} tokens on "
            f"{now.workers} workers>"
        )
