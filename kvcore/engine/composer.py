"""Serves jobs with documents: finds or makes their segments, and sizes the rows that copy them.

A job needs room for itself and for one source at a time, its next. That one is trimmed only for a
better job. It gets its later ones early if there is room to spare, and anybody may trim those.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
from numpy.typing import NDArray

import kvcore
from kvcore.engine.fit import has_groups
from kvcore.engine.job import Batch, Job, Source, Splice, share_out
from kvcore.engine.movers import MoverProtocol, SharingMover
from kvcore.engine.preemption import Preemption
from kvcore.engine.roster import Counters, Roster
from kvcore.engine.sources import Sources
from kvcore.policy import Combined

Extract = Callable[[kvcore.Segment, int, NDArray[np.int64]], None]
"""Writes a compressed segment's KV, from the given slot of it on, to these slots of the pool. Those
beyond its end repeat its last."""


@dataclass(slots=True)
class Composer:
    manager: kvcore.BlockManager
    mover: MoverProtocol | None
    roster: Roster
    counters: Counters
    sources: Sources
    preemption: Preemption
    placement: Combined
    sharing: SharingMover | None
    extract: Extract | None
    used: bool = False
    """Has any job had documents? Until then the scheduler calls nothing but `check`."""
    loads: int = 0
    """Those that it has started."""
    _due: set[Source] = field(default_factory=set)
    """The sources that the last `prepare` has given room."""

    def check(self, job: Job) -> None:
        """Raises unless this scheduler can serve the job's documents."""
        manager = self.manager
        if has_groups(manager) or manager.stripes.domains > 1:
            raise kvcore.ArgumentError(
                "documents need a manager with one full group of size 1 and no stripes; join them "
                "into the prompt"
            )
        for segment in job.documents:
            manager.lookup(segment, max_hit=0)
            if segment.extractor is not None and self.extract is None:
                raise kvcore.ArgumentError(
                    "a document is compressed, so the scheduler needs extract= to make its KV"
                )
        if len(job.prefix):
            manager.lookup(job.prefix, max_hit=0)
        self.used = True

    def prepare(self, batch: Batch, jobs: list[Job], budget: int) -> list[Job]:
        """Gives their sources room, and loads or extracts them. Returns the jobs that may have
        rows: if one lacks room for its next source, it and those below it sit the step out.

        Extraction has a token budget of its own, which its last document may exceed.
        """
        self._due.clear()
        ahead = {job: left for job in jobs if job.splices and (left := self.sources.follow(job))}
        if not ahead:
            return jobs
        order, running = self.preemption.best_first(), self.roster.running
        for place, job in enumerate(order):
            if job in ahead and job in running:
                if not self._make_ready(job, ahead[job], order):
                    jobs = [each for each in jobs if each in order[:place]]
                    break
                for splice in ahead[job]:
                    if splice.segment.extractor is not None and batch.extracted < budget:
                        self._extract(batch, splice)
        return [job for job in jobs if job in running]

    def size_row(self, job: Job, count: int, budget: int) -> tuple[int, int]:
        """How many of its next `count` slots it can take, and how many of those it computes."""
        start, copied = job.seq.computed + job.seq.scheduled, 0
        # `Step.add` counts each source in full, even if it is pinned or shares blocks with another.
        room = self.manager.usable * self.manager.block_size - start - count
        sources: set[Source] = set()
        for splice in job.splices:
            if splice.end > start:
                before = max(0, splice.begin - start)
                if splice.source is not None and splice.source not in sources:
                    sources.add(splice.source)
                    room -= len(splice.source.job.seq)
                if room < 0 or before - copied > budget or not _is_complete(splice.source):
                    count = before
                    break
                copied += splice.end - start - before
        count = min(count, copied + budget)
        return count, count - copied

    def narrow_row(self, job: Job, count: int) -> tuple[int, list[kvcore.Sequence]]:
        """When blocks are short: the row up to its second source, which may then be trimmed."""
        start, sources = job.seq.computed + job.seq.scheduled, list[kvcore.Sequence]()
        for splice in job.splices:
            if splice.end > start:
                if sources or splice.source is None or not _is_complete(splice.source):
                    return min(count, max(0, splice.begin - start)), sources
                sources.append(splice.source.job.seq)
        return count, sources

    def ready(self) -> list[kvcore.Sequence]:
        """The `sources` of `Step.add`."""
        return [each.job.seq for each in self.sources.held.values() if _is_complete(each)]

    def note_row(self, batch: Batch, job: Job, count: int) -> None:
        """After a row is added: counts what it copies and hits, and lets those sources go."""
        end = job.seq.computed + job.seq.scheduled
        batch.copied += _copied(job, end - count, end)
        if end - count < job.reached:
            self.counters.recomputed_tokens -= _copied(job, end - count, min(end, job.reached))
        for splice in job.splices:
            if splice.source is not None and splice.end <= end:
                job.lossy |= splice.source.job.seq.lossy
                if not splice.counted:
                    self._count_hit(job, splice, splice.source)
        self.sources.follow(job)

    def add_source_rows(self, batch: Batch, jobs: Sequence[Job], budget: int) -> None:
        """Computes their ordinary segments, with what is left of the token budget."""
        for job in jobs:
            for splice in job.splices if job in self.roster.running else ():
                if splice.segment.extractor is not None or (own := self._take_due(splice)) is None:
                    continue
                count = min(own.seq.pending, budget - batch.computed)
                if count > 0 and own not in batch.jobs and not batch.step.add(own.seq, count):
                    batch.jobs.append(own)
                    batch.counts.append(count)
                    batch.samples.append(False)
                    batch.slots += count
                    splice.missed += count

    def _make_ready(self, job: Job, ahead: list[Splice], order: list[Job]) -> bool:
        for splice in ahead:
            assert splice.source is not None
            own = splice.source.job
            if own.probe and own.probe.done and not own.seq.pending:
                own.probe.apply()  # only to hear whether another engine has dropped it
                own.reached, own.probe = 0, None
            self.sources.renew(splice.source)
            own = splice.source.job
            if self.sharing and own.reached < 0 and own.probe is None:
                own.probe = self.sharing.probe(splice.segment, salt=job.salt, adapter=job.adapter)
        for splice in ahead:
            assert splice.source is not None
            own = splice.source.job
            if own.seq.pending == 0 or own.seq.loading or (own.probe and not own.probe.done):
                continue
            if not own.seq.scheduled:
                self.manager.resume(own.seq)
                reserve = partial(self.manager.reserve, own.seq, len(own.seq))
                if splice is not ahead[0]:
                    if reserve():
                        break
                elif not self.preemption.grow_running(job, reserve, order):
                    return False
                self._load(own)
            self._due.add(splice.source)
        return True

    def _take_due(self, splice: Splice) -> Job | None:
        if splice.source is None or splice.source not in self._due:
            return None
        self._due.remove(splice.source)
        own = splice.source.job
        return own if own.seq.pending and not own.seq.loading else None

    def _load(self, own: Job) -> None:
        """Into the blocks that are reserved, so none can be missing."""
        if self.mover is not None and own.seq.pending:
            if own.probe is not None:
                own.probe.apply()
            own.reached, own.probe = 0, None  # asked once, or a lost record would be tried for ever
            self.manager.load(own.seq, limit=self.placement.load_limit(self.manager, own.seq))
            self.loads += own.seq.loading > 0

    def _extract(self, batch: Batch, splice: Splice) -> None:
        """In a step of its own, so that the batch can copy from it."""
        assert self.extract is not None
        if (own := self._take_due(splice)) is None:
            return
        step, seq, first = self.manager.step(), own.seq, own.seq.computed
        if step.add(seq, seq.pending):
            return
        try:
            if self.mover is not None:
                self.mover.advance()  # what it overwrites may be on its way to a tier
            self.extract(splice.segment, first, step.tables().slot_mapping)
        except BaseException:
            step.abort()
            raise
        step.commit()
        batch.extracted += len(splice.segment)
        splice.missed = len(seq)  # the extractor reads the whole document, whatever is left of it

    def _count_hit(self, job: Job, splice: Splice, source: Source) -> None:
        seq, segment, splice.counted = source.job.seq, splice.segment, True
        hit = min(len(segment), max(0, len(seq) - splice.missed) * len(segment) // segment.slots)
        if splice is job.splices[0]:  # the hit of the prefix may reach into its first tokens
            hit = max(0, hit - max(0, job.hit_tokens - splice.begin + job.recompute))
        loaded = {name: n * len(segment) // segment.slots for name, n in seq.loaded.items()}
        by_tier = job.hit_tokens_by_tier
        job.hit_tokens += hit
        job.hit_tokens_by_tier = {n: by_tier[n] + t for n, t in share_out(hit, loaded).items()}
        if self.sharing is not None:
            self.sharing.publish(seq)


def _copied(job: Job, start: int, end: int) -> int:
    return sum(max(0, min(each.end, end) - max(each.begin, start)) for each in job.splices)


def _is_complete(source: Source | None) -> bool:
    if source is None or source.job.probe is not None:
        return False
    return source.job.seq.computed == len(source.job.seq)
