"""Carries a manager's drops to its persistent tiers, and other engines' drops to the manager."""

from __future__ import annotations

import threading
import time
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

import kvcore
from kvcore.forks import ProcessGuard
from kvcore.storage.drops import Drop
from kvcore.storage.shared import SharedStore
from kvcore.storage.tier import Store


class DropRelay:
    """A drop that is repeated keeps its time. So it passes from one shared tier to another, and
    back to the engine that made it, without counting as a new one.

    Attributes:
        closed: Set when the tiers are.
    """

    def __init__(self, stores: Sequence[Store]) -> None:
        self._stores, self._process = stores, ProcessGuard("Storage")
        self.closed = False
        self._shared = [store for store in stores if isinstance(store, SharedStore)]
        self._repeating: dict[int, Drop] = {}  # by thread
        private = [store for store in stores if store not in self._shared]
        for store in self._shared:
            store.may_have = partial(_may_have, time.time_ns(), private)

    def listener(self) -> Callable[[NDArray[np.int32], dict[int, bytes], int], None]:
        """For `BlockManager.on_drop`. It does not keep the tiers open."""
        return partial(_tell, weakref.ref(self))

    def repeat(self, manager: kvcore.BlockManager) -> None:
        for store in () if self.closed else self._shared:
            store.drops.repeat(partial(self._repeat, manager))

    def _repeat(self, manager: kvcore.BlockManager, drop: Drop) -> None:
        self._repeating[threading.get_ident()] = drop
        try:
            manager.drop(drop.tokens, marks=drop.marks)
        finally:
            self._repeating.pop(threading.get_ident(), None)

    def forget(self, tokens: NDArray[np.int32], marks: dict[int, bytes], start: int) -> None:
        self._process.check()
        heard = self._repeating.pop(threading.get_ident(), None)
        if heard is not None and heard.marks == marks and np.array_equal(heard.tokens, tokens):
            drop = heard
        else:
            drop = Drop(tokens, marks, start, time.time_ns())
        with ExitStack() as calls:  # each is told, whichever raises
            for store in reversed(self._stores):
                calls.callback(store.forget, drop)


def _tell(reference: weakref.ref[DropRelay], *dropped: Any) -> None:
    if (relay := reference()) is None or relay.closed:
        raise kvcore.StateError(
            "the storage is closed, so its tiers keep what the manager has just forgotten; "
            "open them again with a new manager, and repeat the call there"
        )
    relay.forget(*dropped)


def _may_have(opened: int, stores: Sequence[Store], drop: Drop) -> bool:
    return drop.time >= opened or any(store.has_older(drop) for store in stores)
