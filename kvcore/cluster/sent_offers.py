"""Deletes a relay's copies of an offer when the manager that they came from drops its KV."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

import kvcore
from kvcore.cluster.drops import Drop, OfferedPrefix
from kvcore.cluster.handoff import Clock
from kvcore.cluster.handoff_messages import Offer
from kvcore.forks import ProcessGuard

_RETRY_SECONDS = 0.25


@dataclass(slots=True, eq=False)
class _Sent:
    prefix: OfferedPrefix
    keys: list[bytes]
    clock: Clock
    deadline: float
    dropped: bool = False

    @property
    def expired(self) -> bool:
        return self.clock() >= self.deadline


class SentOffers:
    """The offers of one manager whose copies a backend may still have.

    `delete(keys)` returns whether it succeeded. What it could not delete, a thread tries again
    until the lease ends.
    """

    def __init__(self, manager: kvcore.BlockManager, delete: Callable[[list[bytes]], bool]) -> None:
        self._manager, self._delete = manager, delete
        self._guard, self._lock = ProcessGuard("Relay"), threading.RLock()
        self._sent: dict[_Sent, None] = {}  # the oldest first
        self._retry: threading.Timer | None = None
        manager.on_drop(self._on_drop)

    @contextmanager
    def sending(self, offer: Offer, keys: list[bytes], clock: Clock) -> Iterator[None]:
        """Surrounds the writes, since one that is under way can land after a drop's deletion."""
        sent = _Sent(OfferedPrefix(self._manager, offer), keys, clock, clock() + offer.lease)
        with self._lock:
            while self._sent and (oldest := next(iter(self._sent))).expired:
                del self._sent[oldest]
            self._sent[sent] = None
        try:
            yield
        finally:
            with self._lock:
                self._sent[sent], sent.deadline = None, clock() + offer.lease
                if sent.dropped:
                    self._withdraw()

    def close(self) -> None:
        """Forgets all, so that nothing uses the backend afterwards."""
        with self._lock:
            self._sent.clear()

    def _on_drop(self, tokens: NDArray[np.int32], marks: dict[int, bytes], start: int) -> None:
        if self._guard.forked:  # the child's manager is a copy, and the offers are the parent's
            return
        drop = Drop.reported(tokens, marks, start, self._manager.block_size)
        with self._lock:
            for sent in self._sent:
                sent.dropped |= drop.covers(sent.prefix)
            self._withdraw()

    def _withdraw(self) -> None:
        with self._lock:
            for sent in [sent for sent in self._sent if sent.dropped]:
                if not sent.keys or self._delete(sent.keys) or sent.expired:
                    del self._sent[sent]
                elif self._retry is None:
                    retry = threading.Timer(_RETRY_SECONDS, self._try_again)
                    retry.daemon = True
                    retry.start()
                    self._retry = retry

    def _try_again(self) -> None:
        with self._lock:
            self._retry = None
            self._withdraw()
