"""Serves jobs with documents: finds or makes their segments, and sizes the rows that copy them.

A job needs room for itself and for one source at a time, its next. That one is trimmed only for a
better job. It gets its later ones early if there is room to spare, and anybody may trim those.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

import kvcore
from kvcore.engine.feature import Feature
from kvcore.engine.job import Batch, Job, Source, Splice, share_out
from kvcore.engine.pool import Pool
from kvcore.engine.preemption import Preemption
from kvcore.engine.roster import Roster, end_job

Extract = Callable[[kvcore.Segment, int, NDArray[np.int64]], None]
"""Writes a compressed segment's KV, from the given slot of it on, to these slots of the pool. Those
beyond its end repeat its last."""


class Documents(Feature):
    """A job holds a source from its admission until a step has copied it, and again if it is
    trimmed. Jobs with the same document and scope hold the same source, so it is computed once."""

    def __init__(
        self, pool: Pool, roster: Roster, preemption: Preemption, extract: Extract | None
    ) -> None:
        self.pool, self.roster, self.preemption, self.extract = pool, roster, preemption, extract
        self.manager, self.sharing = pool.manager, pool.sharing
        self._held: dict[Hashable, Source] = {}
        self._due: set[Source] = set()  # those that the last `before_rows` has given room

    def serves(self, job: Job) -> bool:
        if not job.documents:
            return False
        manager = self.manager
        if self.pool.grouped or manager.stripes.domains > 1:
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
        return True

    def admit(self, job: Job) -> bool:
        if not job.documents:
            return False
        job.seq = self.manager.compose(
            [job.prefix, *job.documents, job.prompt],
            recompute=job.recompute,
            store=self.pool.prefix_cache,
            home=job.home,
            **job.options,
        )
        pairs = zip(job.documents, job.seq.splices.tolist(), strict=True)
        job.splices = [Splice(each, first, last) for each, (first, last) in pairs if first < last]
        self._follow(job)  # now, or its own blocks might evict them
        return True

    def before_rows(self, batch: Batch, jobs: list[Job], budget: int) -> list[Job]:
        """Gives their sources room, and loads or extracts them. Returns the jobs that may have
        rows: if one lacks room for its next source, it and those below it sit the step out.

        Extraction has a token budget of its own, which its last document may exceed.
        """
        self._due.clear()
        jobs = list(jobs)  # a preemption changes the roster's own list
        ahead = {job: left for job in jobs if job.splices and (left := self._follow(job))}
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
        """A row ends before a source that is not ready. What it copies costs no budget."""
        if not job.splices or count <= 1:
            return count, 0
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
        return count, copied

    def narrow_row(self, job: Job, count: int) -> tuple[int, list[kvcore.Sequence]]:
        """The row up to its second source, which may then be trimmed."""
        start, sources = job.seq.computed + job.seq.scheduled, list[kvcore.Sequence]()
        for splice in job.splices:
            if splice.end > start:
                if sources or splice.source is None or not _is_complete(splice.source):
                    return min(count, max(0, splice.begin - start)), sources
                sources.append(splice.source.job.seq)
        return count, sources

    def sources(self) -> list[kvcore.Sequence]:
        return [each.job.seq for each in self._held.values() if _is_complete(each)]

    def after_rows(self, batch: Batch, jobs: list[Job], rows: dict[Job, int], budget: int) -> None:
        for job, count in rows.items():
            if job.splices:
                self._note_row(batch, job, count)
        self._add_source_rows(batch, jobs, budget)

    def spare(self, keeping: list[Job]) -> list[kvcore.Sequence]:
        """All but the next source of each of these jobs, the newest first."""
        kept = {next((s.source for s in job.splices if s.source), None) for job in keeping}
        return [each.job.seq for each in reversed(self._held.values()) if each not in kept]

    def ended(self, job: Job) -> None:
        for splice in job.splices:
            self._let_go(splice)

    def clear(self) -> None:
        for source in self._held.values():
            end_job(source.job, self.manager)
        self._held.clear()

    def _follow(self, job: Job) -> list[Splice]:
        """Holds what the job has yet to copy, and only that. Returns those splices, in order."""
        reached, ahead = job.seq.computed + job.seq.scheduled, []
        for splice in job.splices:
            if splice.end <= reached:
                self._let_go(splice)
                continue
            if splice.source is None:
                splice.source = self._hold(job, splice.segment)
            ahead.append(splice)
        return ahead

    def _hold(self, job: Job, segment: kvcore.Segment) -> Source:
        key = (segment, job.salt, job.adapter, job.exact)
        if (source := self._held.get(key)) is None:
            own = Job((), 0, **job.document_options, segment=segment)
            source = self._held[key] = Source(key, self._admit(own, job.home))
        source.users += 1
        return source

    def _admit(self, own: Job, home: int | None) -> Job:
        own.home = home
        self.pool.admit(own, own.segment)
        return own

    def _let_go(self, splice: Splice) -> None:
        source, splice.source = splice.source, None
        if source is not None:
            source.users -= 1
            if source.users == 0:
                end_job(source.job, self.manager)
                self._held.pop(source.key, None)

    def _note_row(self, batch: Batch, job: Job, count: int) -> None:
        """After a row is added: counts what it copies and hits, and lets those sources go."""
        end = job.seq.computed + job.seq.scheduled
        batch.copied += _copied(job, end - count, end)
        if end - count < job.reached:
            self.roster.counters.recomputed_tokens -= _copied(
                job, end - count, min(end, job.reached)
            )
        for splice in job.splices:
            if splice.source is not None and splice.end <= end:
                job.lossy |= splice.source.job.seq.lossy
                if not splice.counted:
                    self._count_hit(job, splice, splice.source)
        self._follow(job)

    def _add_source_rows(self, batch: Batch, jobs: list[Job], budget: int) -> None:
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
            if not self.manager.origin(own.seq).current:  # a reset or a drop has made it useless
                end_job(own, self.manager)
                own = splice.source.job = self._admit(replace(own), own.home)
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
        if self.pool.mover is not None and own.seq.pending:
            if own.probe is not None:
                own.probe.apply()
            own.reached, own.probe = 0, None  # asked once, or a lost record would be tried for ever
            self.pool.load(own.seq)

    def _extract(self, batch: Batch, splice: Splice) -> None:
        """In a step of its own, so that the batch can copy from it."""
        assert self.extract is not None
        if (own := self._take_due(splice)) is None:
            return
        step, seq, first = self.manager.step(), own.seq, own.seq.computed
        if step.add(seq, seq.pending):
            return
        try:
            self.pool.advance()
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
