"""Keeps the jobs that have a context policy within their budgets."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import kvcore
from kvcore.engine.job import Job
from kvcore.engine.movers import MoverProtocol
from kvcore.engine.preemption import Preemption
from kvcore.engine.pruning import Compaction, Pruner
from kvcore.engine.roster import Counters, Roster


@dataclass(slots=True)
class Budgets:
    manager: kvcore.BlockManager
    mover: MoverProtocol | None
    roster: Roster
    counters: Counters
    preemption: Preemption
    compact: Callable[[Compaction], None]

    def check(self) -> None:
        """Raises if a batch is open while a job may have to be pruned."""
        if self.roster.open and any(job.pruner is not None for job in self.roster.running):
            raise kvcore.StateError(
                "a job with a context policy is pruned between steps; commit before you plan again"
            )

    def enforce(self) -> None:
        """Prunes the jobs that have reached theirs. One that finds no room for that sits out."""
        for job in [job for job in self.roster.running if job.pruner is not None]:
            if job.pruner is not None and job.seq.computed >= job.most_kept:
                self._prune(job, job.pruner)

    def _prune(self, job: Job, pruner: Pruner) -> None:
        seq, over_evicted = job.seq, self.counters.over_evicted_blocks

        def prune(victims: Sequence[kvcore.Sequence] = ()) -> int:
            work = pruner.prune(self.manager, seq, victims)
            if isinstance(work, int):
                return work
            if self.mover is not None:
                self.mover.advance()  # what the copies overwrite may be on its way to a tier
            self.compact(work)
            return 0

        if not self.preemption.grow_running(job, prune, self.preemption.best_first()):
            return
        self.counters.over_evicted_blocks = over_evicted  # the prune itself frees blocks
        job.pruned_tokens = seq.pruned
        if job.unfed:
            piece = job.prompt[-job.unfed :][: pruner.policy.budget - len(seq)]
            seq.append(piece)
            job.unfed -= len(piece)
