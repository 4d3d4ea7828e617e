"""Placement between the domains of the device."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from kvcore import BlockManager, Match, Sequence
from kvcore.policy.placement import Placement


class LeastLoaded(Placement):
    """A request's home is the domain with the fewest held blocks, wherever its prefix is."""

    def home(self, manager: BlockManager, match: Match) -> int:
        return int(_loads(manager).argmin())


@dataclass
class PrefixAffinity(Placement):
    """A request's home is the domain that has most of its prefix, unless that one is overloaded.

    A domain's load is the share of its blocks that are held. It is overloaded when that is more
    than `slack` above the mean. Between equals, the least loaded wins.
    """

    slack: float = 0.15

    def home(self, manager: BlockManager, match: Match) -> int:
        load = _loads(manager)
        is_overloaded = load > load.mean() + self.slack
        return int(np.lexsort((load, -np.array(match.by_domain), is_overloaded))[0])


@dataclass
class HotReplicas(Placement):
    """When a request reads a run with `min_hits` hits from another domain, its home gets a copy.

    Later requests at that home use the copy. The manager's `max_replicas` and `replica_budget`
    bound the copies.
    """

    min_hits: int = 4

    def admitted(self, manager: BlockManager, seq: Sequence, home: int | None) -> None:
        if home is not None:
            runs = manager.runs(seq)
            is_remote = (runs.tier == 0) & (runs.domain != home)
            manager.replicate(runs[is_remote & (runs.hits >= self.min_hits)], home)


def _loads(manager: BlockManager) -> NDArray[np.float64]:
    available = np.array(manager.stats().tiers["device"].available_by_domain, np.float64)
    return 1 - available * manager.domains / manager.capacity
