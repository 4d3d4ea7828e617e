"""Starts jobs, and starts them again, in order of arrival."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import partial
from itertools import islice

import kvcore
from kvcore.engine.fit import blocks_held, longest_row
from kvcore.engine.job import Job, Splice
from kvcore.engine.movers import MoverProtocol, SharingMover
from kvcore.engine.packing import Packing
from kvcore.engine.preemption import Preemption
from kvcore.engine.prefills import Prefills
from kvcore.engine.roster import Roster, move
from kvcore.engine.sources import Sources
from kvcore.policy import Combined

_MOST_PROBES = 64


@dataclass(slots=True)
class Admission:
    manager: kvcore.BlockManager
    mover: MoverProtocol | None
    roster: Roster
    preemption: Preemption
    packing: Packing
    sources: Sources
    placement: Combined
    prefix_cache: bool
    grouped: bool
    sharing: SharingMover | None
    # These are found once for each batch, so that its cost is linear in the jobs that start.
    _prefills: Prefills | None = field(default=None, init=False)
    _unserved: list[Job] | None = field(default=None, init=False)

    def begin_batch(self) -> None:
        self._prefills = self._unserved = None

    def start_next(self, max_running: int, token_budget: int) -> Job | None:
        """Starts the oldest job that is not running, if all its known tokens fit."""
        manager, roster = self.manager, self.roster
        if self.sharing is not None:
            self._probe_ahead(self.sharing, max_running)
        if not roster.waiting:
            if not roster.queue or len(roster.running) + len(roster.paused) >= max_running:
                return None
            if (probe := roster.queue[0].probe) is not None and not probe.done:
                return None
            if probe is not None:
                probe.apply()  # or it could hit what another engine has dropped
            if (fetch := roster.queue[0].fetch) is not None and not fetch():
                return None
            self._admit(roster.queue[0])
            roster.waiting.append(roster.queue.popleft())
        job = roster.waiting[0]
        if job.reached < 0 and job.seq.computed and not manager.origin(job.seq).current:
            self.preemption.empty([job])  # its hit was dropped while it waited
        manager.resume(job.seq)
        if self.prefix_cache and job.reached < 0 and self._is_about_to_hit(job):
            return None
        if self.grouped and not self._has_room_for_groups(job, token_budget):
            return None
        length = len(job.seq) if job.pruner is None else min(len(job.seq), job.most_kept)
        if not self.preemption.grow_waiting(partial(manager.reserve, job.seq, length)):
            return None
        if self.mover is not None:
            if job.probe is not None:
                job.probe.apply()
            # The load goes into the blocks just reserved, and takes those of windows and states.
            # The job joins no step until it has ended.
            limit = self.placement.load_limit(manager, job.seq)
            loads = self.preemption.grow_waiting(partial(manager.load, job.seq, limit=limit))
            if not loads and self.grouped and (roster.running or self.packing.wanted):
                return None
            job.lossy |= job.seq.lossy
            if job.seq.loading:
                self.mover.advance()
        job.reached, job.probe = max(job.reached, 0), None
        move(job, roster.waiting, roster.running)
        if self._unserved is not None:
            self._unserved.append(job)
        return job

    def _probe_ahead(self, sharing: SharingMover, max_running: int) -> None:
        """Only for the jobs that may start soon, since an answer grows old."""
        places = max(0, max_running - len(self.roster.running))
        for job in islice(self.roster.queue, min(places + 1, _MOST_PROBES)):
            if job.probe is None and len(job.head):
                job.probe = sharing.probe(job.head, salt=job.salt, adapter=job.adapter)

    def _admit(self, job: Job) -> None:
        manager, home = self.manager, None
        if manager.domains > 1:
            lead = job.head if len(job.head) else job.documents[0]
            match = manager.lookup(lead, **job.document_options)
            job.home = home = self.placement.home(manager, match)
        if job.documents:
            self._compose(job)
        else:
            job.seq = manager.admit(
                job.prompt[: -job.unfed] if job.unfed else job.prompt,
                max_hit=None if job.pruner is None else job.pruner.max_hit,
                store=self.prefix_cache,
                home=home,
                **job.options,
            )
        self.placement.admitted(manager, job.seq, home)

    def _compose(self, job: Job) -> None:
        job.seq = self.manager.compose(
            [job.prefix, *job.documents, job.prompt],
            recompute=job.recompute,
            store=self.prefix_cache,
            home=job.home,
            **job.options,
        )
        pairs = zip(job.documents, job.seq.splices.tolist(), strict=True)
        job.splices = [
            Splice(segment, begin, end) for segment, (begin, end) in pairs if begin < end
        ]
        self.sources.follow(job)  # now, or its own blocks might evict them

    def _has_room_for_groups(self, job: Job, token_budget: int) -> bool:
        """`reserve` leaves out windows and states, which steps take as they go."""
        manager, seq, running = self.manager, job.seq, self.roster.running
        if not running:
            return True  # it fits the pool, and may take all of it
        # Every other running job has all its known tokens in a step, unless it is one of these.
        others = running if self._unserved is None else self._unserved
        self._unserved = [other for other in others if other.seq.loading or other.seq.pending]
        blocks = 0
        for each in (seq, *(other.seq for other in self._unserved)):
            count = longest_row(manager, each, min(each.pending, token_budget))
            peak = manager.footprint(len(each), max(count, 1))
            blocks += max(0, peak - blocks_held(manager, each))
        return self.preemption.vacate(blocks)

    def _is_about_to_hit(self, job: Job) -> bool:
        """Is its next block being computed for another prompt? Then it is better to wait a step."""
        self._prefills = self._prefills or Prefills(self.roster.open, self.manager.block_size)
        return self._prefills.has_next_block_of(job)
