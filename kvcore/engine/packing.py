"""Packs a pool whose layer groups have stranded memory in each other's slabs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

import kvcore
from kvcore.engine.movers import TransferRunner
from kvcore.engine.roster import Counters, Roster

Repack = Callable[[Sequence[NDArray[np.int32]]], None]


@dataclass(slots=True)
class Packing:
    """Blocks can move only while no batch is open, so a job asks, and sits out until then."""

    manager: kvcore.BlockManager
    mover: TransferRunner | None
    roster: Roster
    counters: Counters
    repack: Repack | None
    wanted: bool = False
    _left: int = -1
    """What the last packing left stranded. Packing again at that figure could go on for ever."""

    def ask(self, missing: int) -> bool:
        """Returns whether packing would free that many blocks. If so, it is now wanted."""
        slab = self.manager.slab_size
        if slab == 1:
            return False
        stats = self.manager.stats()
        # A group's last slab stays partly empty however well it is packed.
        unavoidable = sum(-group.held % slab for group in stats.groups)
        helps = stats.stranded - unavoidable >= missing and stats.stranded != self._left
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
        copies = manager.compact()
        self._left = manager.stats().stranded
        self.counters.compactions += 1
        if self.repack is not None:
            self.repack(copies)
