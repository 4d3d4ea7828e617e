"""Finds room for a job: by waiting for transfers, by packing the pool, or at others' cost."""

from __future__ import annotations

from collections.abc import Callable

import kvcore
from kvcore.engine.fit import blocks_held
from kvcore.engine.job import Job
from kvcore.engine.movers import MoverProtocol
from kvcore.engine.packing import Packing
from kvcore.engine.roster import Counters, Roster, move
from kvcore.engine.sources import Sources
from kvcore.engine.victims import VICTIM_POLICIES, VictimPolicy

Grow = Callable[..., int]
"""A call of the manager that takes `victims` and returns the blocks that it misses."""


class Preemption:
    def __init__(
        self,
        manager: kvcore.BlockManager,
        mover: MoverProtocol | None,
        roster: Roster,
        counters: Counters,
        packing: Packing,
        sources: Sources,
        mode: str,
        policy: str | VictimPolicy,
    ) -> None:
        if mode not in ("partial", "whole"):
            raise kvcore.ArgumentError(f"preemption is {mode!r}; use 'partial' or 'whole'")
        if not callable(policy) and policy not in [*VICTIM_POLICIES]:
            raise kvcore.ArgumentError(
                f"victim_policy is {policy!r}; use a function or one of {[*VICTIM_POLICIES]}"
            )
        self._manager, self._mover, self._roster, self._counters = manager, mover, roster, counters
        self._packing, self._sources, self._whole = packing, sources, mode == "whole"
        self._rank = policy if callable(policy) else VICTIM_POLICIES[policy]

    def best_first(self) -> list[Job]:
        """The running jobs. Each may trim those after it, so the oldest is nobody's victim."""
        running = self._roster.running
        return running[:1] + sorted(running[1:], key=self._rank, reverse=True)

    def grow_running(self, job: Job, grow: Grow, order: list[Job]) -> bool:
        """Tries `grow` at the cost of spare sources, idle jobs, and those after it in `order`."""
        missing = grow()
        while missing and self._wait_for_blocks():
            missing = grow()
        if not missing or self._packing.ask(missing):
            return not missing
        place = order.index(job)
        spare = self._sources.spare(order[: place + 1])
        return self._trim(grow, spare, self._roster.idle(), order[:place:-1])

    def grow_waiting(self, grow: Grow) -> bool:
        """Tries `grow` for the oldest waiting job, at the cost of the other idle ones."""
        missing = grow()
        if not missing or self._packing.ask(missing):
            return not missing
        spare = self._sources.spare(self._roster.running)
        return self._trim(grow, spare, self._roster.idle()[:-1], [])

    def vacate(self, blocks: int) -> bool:
        """Has that many blocks available for the oldest waiting job, at the same cost."""
        manager, victims = self._manager, self._roster.idle()[:-1]
        missing = blocks - manager.available
        if 0 < missing <= sum(blocks_held(manager, job.seq) for job in victims):
            self._reclaim(missing, victims)
        return blocks <= manager.available

    def clear_for_oldest(self) -> None:
        """The last resort, when nothing can run: takes all other jobs' blocks, and packs.

        Trimming alone cannot help a job whose own blocks are scattered over too many slabs.
        """
        roster = self._roster
        others = roster.idle() + roster.running[::-1]
        self.empty(others[:-1])
        self._packing.pack()

    def empty(self, victims: list[Job]) -> None:
        """Takes all their blocks."""
        self._reclaim(self._manager.capacity, victims)

    def _reclaim(self, blocks: int, victims: list[Job]) -> None:
        before = [job.seq.computed for job in victims]
        self._manager.reclaim(blocks, [job.seq for job in victims])
        self.note_losses(victims, before)

    def _wait_for_blocks(self) -> bool:
        """A transfer holds device blocks only for a moment, so waiting beats trimming."""
        mover, manager = self._mover, self._manager
        return mover is not None and manager.stats().tiers["device"].transfers > 0 and mover.wait()

    def _trim(
        self, grow: Grow, spare: list[kvcore.Sequence], idle: list[Job], running: list[Job]
    ) -> bool:
        manager, victims = self._manager, idle + running
        seqs = spare + [job.seq for job in victims]
        before = [job.seq.computed for job in victims]
        taken = len(spare) + len(idle) if self._whole else len(seqs)
        while not (fits := grow(victims=seqs[:taken]) == 0) and taken < len(seqs):
            taken += 1  # whole preemption: one more running job loses all that it has
            manager.reclaim(manager.capacity, seqs[:taken])
        if fits:
            self._counters.over_evicted_blocks += manager.available - self._stranded()
        self.note_losses(victims, before)
        return fits

    def _stranded(self) -> int:
        return self._manager.stats().stranded if self._manager.slab_size > 1 else 0

    def note_losses(self, jobs: list[Job], before: list[int]) -> None:
        """Stops those that have less computed than they had."""
        roster = self._roster
        for job, computed in zip(jobs, before, strict=True):
            if job.seq.computed < computed and job.reached >= 0:
                job.reached = max(job.reached, job.dropped + computed)
                job.rebuilt |= job.dropped > 0
                self._counters.preemptions += job not in roster.waiting
                if job in roster.running:
                    move(job, roster.running, roster.waiting)
