"""A question to the shared tiers about one prompt."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass

import kvcore
from kvcore.storage.shared import SharedStore
from kvcore.storage.shared_search import Found
from kvcore.storage.storage import Storage

_BATCH_NAMES = 1024  # what Valkey is sent in one round trip


@dataclass(slots=True, eq=False)
class Search:
    """One tier's part of a probe. `found` is the worker's until `ended` is set."""

    store: SharedStore
    found: Found
    asked: float
    ended: bool = False
    _expired: bool = False

    @property
    def deadline(self) -> float:
        """One timeout for the calls ahead of it, if they are answered, and one for its own."""
        timeout = self.store.spec.timeout
        return min(max(self.asked, self.store.answered), self.asked + timeout) + timeout

    def is_pending(self) -> bool:
        """Once false, it stays so."""
        if time.monotonic() >= self.deadline:
            self._expired = True
        return not (self.ended or self._expired)


class SearchQueue:
    """One tier's searches that no worker has started. Thread-safe."""

    def __init__(self) -> None:
        self._waiting: deque[Search] = deque()
        self._lock = threading.Lock()

    def put(self, search: Search) -> None:
        self._waiting.append(search)

    def take(self) -> tuple[list[Search], list[Search]]:
        """The oldest that fit in one call, and those on the way whose time is up."""
        batch: list[Search] = []
        late, names = [], 0
        with self._lock:
            while self._waiting:
                search = self._waiting[0]
                if search.is_pending():
                    names += search.store.count_names(search.found)
                    if batch and names > _BATCH_NAMES:
                        break
                    batch.append(search)
                else:
                    late.append(search)
                self._waiting.popleft()
        return batch, late


class Probe:
    """Made by `Mover.probe`. It holds no block, so one that is not needed can be dropped."""

    def __init__(
        self, storage: Storage, manager: kvcore.BlockManager, searches: list[Search]
    ) -> None:
        self._storage, self._manager, self._searches = storage, manager, searches
        self._resets = manager.stats().resets

    @property
    def done(self) -> bool:
        """Has every tier answered, or had its time?"""
        return not any(search.is_pending() for search in self._searches)

    @property
    def tokens(self) -> Mapping[str, int]:
        """The leading tokens that each tier has, of those that have answered."""
        size = self._manager.block_size
        return {s.store.tier.name: s.found.blocks * size for s in self._searches if s.ended}

    def apply(self) -> None:
        """Tells the manager the answers so far. Call it just before `lookup` or `load`, since the
        manager may forget them again. It also repeats the drops that other engines have made."""
        ended = [search for search in self._searches if search.ended]
        self._storage.repeat_drops(self._manager)
        if self._manager.stats().resets == self._resets:  # or they are of the old weights
            for search in ended:
                search.store.reveal(search.found, self._manager)
