"""Finds room for a job: by waiting for transfers, or at the cost of other jobs."""

from __future__ import annotations

from collections.abc import Callable

import kvcore
from kvcore.engine.feature import Feature
from kvcore.engine.job import Job
from kvcore.engine.pool import Pool
from kvcore.engine.roster import Roster, move
from kvcore.engine.victims import VICTIM_POLICIES, VictimPolicy

Grow = Callable[..., int]
"""A call of the manager that takes `victims` and returns the blocks that it misses."""


class Preemption:
    def __init__(
        self,
        pool: Pool,
        roster: Roster,
        features: list[Feature],
        mode: str,
        policy: str | VictimPolicy,
    ) -> None:
        if mode not in ("partial", "whole"):
            raise kvcore.ArgumentError(f"preemption is {mode!r}; use 'partial' or 'whole'")
        if not callable(policy) and policy not in [*VICTIM_POLICIES]:
            raise kvcore.ArgumentError(
                f"victim_policy is {policy!r}; use a function or one of {[*VICTIM_POLICIES]}"
            )
        self._pool, self._roster, self._features = pool, roster, features
        self._whole = mode == "whole"
        self._rank = policy if callable(policy) else VICTIM_POLICIES[policy]

    def best_first(self) -> list[Job]:
        """The running jobs. Each may trim those after it, so the oldest is nobody's victim."""
        running = self._roster.running
        return running[:1] + sorted(running[1:], key=self._rank, reverse=True)

    def grow_running(self, job: Job, grow: Grow, order: list[Job]) -> bool:
        """Tries `grow` at the cost of idle jobs, and then of those after it in `order`."""
        missing = grow()
        # A transfer holds device blocks only for a moment, so waiting beats trimming.
        while missing and self._pool.is_moving() and self._pool.wait():
            missing = grow()
        if not missing or self.can_avoid(missing):
            return not missing
        place = order.index(job)
        return self._trim(grow, order[: place + 1], self._roster.idle(), order[:place:-1])

    def grow_waiting(self, grow: Grow) -> bool:
        """Tries `grow` for the oldest waiting job, at the cost of the other idle ones."""
        missing = grow()
        if not missing or self.can_avoid(missing):
            return not missing
        return self._trim(grow, self._roster.running, self._roster.idle()[:-1], [])

    def can_avoid(self, missing: int) -> bool:
        """Will that many blocks be freed without a victim, if the job sits this step out?"""
        return any(feature.will_free(missing) for feature in self._features)

    def empty(self, victims: list[Job]) -> None:
        """Takes all their blocks."""
        self.reclaim(self._pool.manager.capacity, victims)

    def reclaim(self, blocks: int, victims: list[Job]) -> None:
        before = [job.seq.computed for job in victims]
        self._pool.manager.reclaim(blocks, [job.seq for job in victims])
        self.note_losses(victims, before)

    def _trim(self, grow: Grow, keeping: list[Job], idle: list[Job], running: list[Job]) -> bool:
        manager, victims = self._pool.manager, idle + running
        spare = [seq for feature in self._features for seq in feature.spare(keeping)]
        seqs = spare + [job.seq for job in victims]
        before = [job.seq.computed for job in victims]
        taken = len(spare) + len(idle) if self._whole else len(seqs)
        while not (fits := grow(victims=seqs[:taken]) == 0) and taken < len(seqs):
            taken += 1  # whole preemption: one more running job loses all that it has
            manager.reclaim(manager.capacity, seqs[:taken])
        if fits:
            self._roster.counters.over_evicted_blocks += self._pool.unused()
        self.note_losses(victims, before)
        return fits

    def note_losses(self, jobs: list[Job], before: list[int]) -> None:
        """Stops those that have less computed than they had."""
        roster = self._roster
        for job, computed in zip(jobs, before, strict=True):
            if job.seq.computed < computed and job.reached >= 0:
                job.note_loss(computed)
                roster.counters.preemptions += job not in roster.waiting
                if job in roster.running:
                    move(job, roster.running, roster.waiting)
