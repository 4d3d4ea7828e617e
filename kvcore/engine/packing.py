"""Packs a pool whose layer groups have stranded memory in each other's slabs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

import kvcore
from kvcore.engine.movers import MoverProtocol
from kvcore.engine.roster import Counters, Roster

Repack = Callable[[Sequence[NDArray[np.int32]]], None]

_LEAST_GAIN = 0.03
"""Of the pool. Packing for less copies several times the bytes, and saves under 1% more."""


@dataclass(slots=True)
class Packing:
    """Blocks can move only while no batch is open, so a job asks, and sits out until then."""

    manager: kvcore.BlockManager
    mover: MoverProtocol | None
    roster: Roster
    counters: Counters
    repack: Repack | None
    wanted: bool = False
    _left: int = -1
    """What the last packing left stranded. Packing again at that figure could go on for ever."""

    def __post_init__(self) -> None:
        if self.repack is None and len({group.size for group in self.manager.groups}) > 1:
            raise kvcore.ArgumentError(
                "layer groups of unequal sizes move blocks, so the scheduler needs repack= to copy "
                "their KV; without real KV, give a function that does nothing"
            )

    def ask(self, missing: int) -> bool:
        """Returns whether packing would free that many, and is worth it. If so, it is wanted."""
        slab = self.manager.slab_size
        if slab == 1:
            return False
        stats = self.manager.stats()
        # A group's last slab stays partly empty however well it is packed.
        unavoidable = sum(-group.held % slab for group in stats.groups)
        worthwhile = max(missing, _LEAST_GAIN * stats.capacity)
        helps = stats.stranded - unavoidable >= worthwhile and stats.stranded != self._left
        self.wanted |= helps
        return helps

    def pack(self) -> None:
        """No batch may be open."""
        manager, mover = self.manager, self.mover
        # A blocking transfer reads blocks that it no longer holds.
        while mover is not None and (manager.blocking or manager.stats().tiers["device"].transfers):
            if not mover.wait():
                break
        self.wanted = False
        try:
            copies = manager.compact()
            if self.repack is not None:
                self.repack(copies)
        except BaseException:
            manager.reset()  # blocks may have moved without their KV
            raise
        self._left = manager.stats().stranded
        self.counters.compactions += 1
