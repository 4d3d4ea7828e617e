"""A reference scheduler: continuous batching, chunked prefill and preemption, on the public API.

Nothing starves or deadlocks, for two reasons. The oldest running job is never a victim, and may
take every other job's blocks. And jobs start, or start again, in order of arrival.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Literal

import numpy as np
from numpy.typing import NDArray

import kvcore
from kvcore.engine.admission import Admission
from kvcore.engine.budgets import Budgets
from kvcore.engine.composer import Composer, Extract
from kvcore.engine.fit import check_fit, has_groups, longest_row, source_blocks
from kvcore.engine.job import Batch, Job, Splice
from kvcore.engine.movers import MoverProtocol, SharingMover
from kvcore.engine.packing import Packing, Repack
from kvcore.engine.preemption import Preemption
from kvcore.engine.pruning import Compaction, Pruner
from kvcore.engine.roster import Counters, Roster, end, move
from kvcore.engine.sources import Sources
from kvcore.engine.victims import VictimPolicy
from kvcore.policy import Combined, HotCold, Placement


class Scheduler:
    """Call `plan`, run the batch, and `commit` it. To overlap, plan the next batch before that.

    With `preemption="partial"` victims lose only the missing blocks; with `"whole"`, all they have.
    `victim_policy` is `"newest"`, `"priority"`, `"cheapest"`, or a function that ranks a job.
    A manager with tiers or domains needs a `mover`. `placement` is then one policy or a list of
    them; by default, `HotCold()`. Jobs with a context policy need `compact`, which moves their KV.
    With layer groups of unequal sizes, the runner must give `repack`, which makes
    the copies of `BlockManager.compact`. Jobs with compressed documents need `extract`.

    An exception that cuts a call short, Ctrl-C included, may leave the jobs half changed. From then
    on `submit`, `plan`, `commit`, `fork` and `extend` raise `StateError`, until `clear`.
    """

    def __init__(
        self,
        manager: kvcore.BlockManager,
        *,
        token_budget: int = 2048,
        max_running: int = 256,
        preemption: Literal["partial", "whole"] = "partial",
        victim_policy: str | VictimPolicy = "newest",
        prefix_cache: bool = True,
        mover: MoverProtocol | None = None,
        placement: Placement | Sequence[Placement] | None = None,
        compact: Callable[[Compaction], None] | None = None,
        repack: Repack | None = None,
        extract: Extract | None = None,
    ) -> None:
        if token_budget < 1 or max_running < 1:
            raise kvcore.ArgumentError("token_budget and max_running must be at least 1")
        if mover is None and (manager.tiers or manager.domains > 1):
            raise kvcore.ArgumentError(
                "the manager has tiers or domains, so the scheduler needs a mover for its transfers"
            )
        placement = HotCold() if placement is None else placement
        self.placement = Combined(*placement if isinstance(placement, Sequence) else [placement])
        self.manager, self.mover, self.counters = manager, mover, Counters()
        self.token_budget, self.max_running = token_budget, max_running
        self._numbers = itertools.count()
        self._spare_steps: list[kvcore.Step] = []
        self._jobs: set[Job] = set()  # all that are not done, even while one moves between lists
        self._changing = False  # set while a call changes the jobs, and so after an exception there

        roster, counters = Roster(), self.counters
        self.queue, self.waiting, self.running = roster.queue, roster.waiting, roster.running
        self.paused, self.open = roster.paused, roster.open
        self._grouped = has_groups(manager)
        self._packing = packing = Packing(manager, mover, roster, counters, repack)
        self._sources = sources = Sources(manager, prefix_cache)
        self._preemption = room = Preemption(
            manager, mover, roster, counters, packing, sources, preemption, victim_policy
        )
        self._sharing = sharing = (
            mover if prefix_cache and isinstance(mover, SharingMover) and mover.shares else None
        )
        self._admission = Admission(
            manager,
            mover,
            roster,
            room,
            packing,
            sources,
            self.placement,
            prefix_cache,
            self._grouped,
            sharing,
        )
        self._budgets = compact and Budgets(manager, mover, roster, counters, room, compact)
        self._composer = Composer(
            manager, mover, roster, counters, sources, room, self.placement, sharing, extract
        )

    def __len__(self) -> int:
        """The jobs that are not done."""
        return len(self.queue) + len(self.waiting) + len(self.running) + len(self.paused)

    def submit(self, job: Job) -> None:
        """Queues a job. Raises `CapacityError` if it could outgrow the pool."""
        self._check_whole()
        manager = self.manager
        if job.number >= 0:
            raise kvcore.StateError("this job was already submitted; make a new Job")
        job.validate()
        # A bad prompt raises here, and not later in the middle of somebody else's step.
        manager.lookup(job.prompt, max_hit=0, **job.options)
        if job.documents:
            self._composer.check(job)
        if job.context is not None:
            if self._grouped:
                raise kvcore.ArgumentError(
                    "a context policy needs a manager with one full group of size 1, but this one "
                    "has other layer groups; drop the policy"
                )
            job.context.check(manager.block_size)
            if self._budgets is None:
                raise kvcore.ArgumentError("a context policy moves KV; give the scheduler compact=")
        check_fit(manager, job, manager.usable)
        if job.context is not None and job.most_kept < job.longest:
            job.pruner = Pruner(job.context)
            job.unfed = max(0, len(job.prompt) - job.most_kept)
        job.number = next(self._numbers)
        self._jobs.add(job)
        self.queue.append(job)

    def plan(self) -> Batch | None:
        """Opens the next step. None means that nothing can run until a commit or an `extend`.

        With a mover, the step's blocking transfers have ended by the time that it returns.
        """
        self._check_whole()
        if self._budgets is not None:
            self._budgets.check()
        if self.mover is not None:
            self.mover.advance()
        self._changing = True
        batch = self._fill_patiently()
        if batch is None and self._grouped and (self.running or self.waiting) and not self.open:
            self._preemption.clear_for_oldest()
            batch = self._fill_patiently()
        self._changing = False
        if self.mover is not None:
            self.placement.between_steps(self.manager)
            self.mover.advance()
        return batch

    def commit(self, batch: Batch, sampled: Sequence[Sequence[int]]) -> list[Job]:
        """Ends the oldest open batch, given each row's new tokens. Returns the jobs that finished.

        A job that samples no token is paused, so that the caller can `fork` and `extend` it.
        """
        self._check_whole()
        if not self.open or batch is not self.open[0]:
            raise kvcore.StateError("only the oldest open batch can be committed")
        self._changing = True
        try:
            batch.step.commit(sampled)
        except kvcore.Error:  # it has changed nothing
            self._changing = False
            raise
        self._spare_steps.append(self.open.popleft().step)
        if self._sharing is not None:
            self._publish(self._sharing, batch)
        finished = []
        for job, samples, tokens in zip(batch.jobs, batch.samples, sampled, strict=True):
            job.awaited -= samples
            if job.done or not samples:
                continue
            if len(tokens) == 0 or tokens[0] < 0:
                if job in self.running:
                    self.running.remove(job)
                    self.paused.append(job)
            elif self._gain(job, tokens):
                finished.append(job)
        self._changing = False
        return finished

    def abort(self) -> None:
        """Drops every open batch, as when the model has failed. Their jobs are planned again."""
        if self._changing:
            self._abort_batches()
            return
        self._changing = True
        before = [job.seq.computed for job in self.running]
        self._abort_batches()
        if self._grouped:  # a row may have overwritten its job's only recurrent state
            self._preemption.note_losses(list(self.running), before)
        self._changing = False

    def clear(self) -> None:
        """Drops every open batch and ends every job. It works after any exception."""
        self._changing = True
        self._abort_batches()
        for job in self._jobs:
            end(job, self.manager)
        self._sources.clear()
        for jobs in (self.queue, self.waiting, self.running, self.paused, self._jobs):
            jobs.clear()
        self._changing = False

    def recompute(self) -> None:
        """Drops every open batch, and has each job compute again all that it has so far. Call it
        after `manager.reset()`, if the jobs are to go on with new weights."""
        self._check_whole()
        self.abort()
        while self.mover is not None and self.mover.wait():
            pass  # a sequence that loads cannot be trimmed
        self._changing = True
        self._preemption.empty([*self.paused, *self.waiting, *self.running])
        self._changing = False

    def fork(self, job: Job) -> Job:
        """A second answer that shares the blocks of a paused job, and is paused too."""
        self._check_paused(job)
        if job.context is not None:
            raise kvcore.StateError(
                "a job with a context policy changes its KV in place, so it cannot be forked; "
                "submit the prompt again"
            )
        self._changing = True
        self._jobs.add(child := replace(job))
        child.seq, child.output = self.manager.fork(job.seq), list(job.output)
        child.number, child.hit_tokens, child.reached = job.number, job.hit_tokens, job.reached
        child.hit_tokens_by_tier, child.lossy = job.hit_tokens_by_tier, job.lossy
        child.home = job.home
        child.splices = [Splice(s.segment, s.begin, s.end, counted=True) for s in job.splices]
        self.paused.append(child)
        self._changing = False
        return child

    def extend(self, job: Job, token: int) -> None:
        """Gives a paused job its next token. It goes on, unless that token finishes it."""
        self._check_paused(job)
        self._changing = True
        try:
            if len(job.output) + 1 < job.max_tokens:  # the last token needs no room
                job.seq.append([token])
        except kvcore.Error:  # it has changed nothing
            self._changing = False
            raise
        if not self._gain(job, [token]):
            move(job, self.paused, self.running if job.seq.pending == 1 else self.waiting)
        self._changing = False

    def finish(self, job: Job) -> None:
        """Ends a job wherever it is, in an open batch too. This is also how to cancel one."""
        was_changing, self._changing = self._changing, True
        self._end(job)
        self._changing = was_changing

    def resize(self, num_blocks: int) -> NDArray[np.int32]:
        """`BlockManager.resize` without victims. It refuses a pool that a job could outgrow."""
        manager = self.manager
        if self._grouped:
            raise kvcore.StateError(
                "a pool with layer groups cannot be resized; make a new manager"
            )
        room = manager.max_length + (num_blocks - manager.num_blocks) * manager.block_size
        for job in itertools.chain(self.queue, self.waiting, self.running, self.paused):
            need = job.most_kept + max(source_blocks(manager, job), default=0) * manager.block_size
            if need > room:
                raise kvcore.CapacityError(
                    f"a job may need {need} tokens but a pool of {num_blocks} blocks takes "
                    f"{max(room, 0)}; finish it first or keep more blocks"
                )
        return manager.resize(num_blocks)

    def _publish(self, sharing: SharingMover, batch: Batch) -> None:
        """Rows that fill a block, and those of a prompt, whose hit a shared tier may have lost."""
        size = self.manager.block_size
        for job, count in zip(batch.jobs, batch.counts, strict=True):
            if not job.done and (not job.output or job.seq.computed % size < count):
                sharing.publish(job.seq)

    def _check_whole(self) -> None:
        if self._changing:
            raise kvcore.StateError(
                "an exception has interrupted the scheduler, so its jobs may have lost tokens; "
                "call clear(), and submit new jobs"
            )

    def _abort_batches(self) -> None:
        while self.open:
            self.open[-1].step.abort()
            batch = self.open.pop()
            self._spare_steps.append(batch.step)
            for job in batch.jobs:
                job.awaited = 0

    def _check_paused(self, job: Job) -> None:
        self._check_whole()
        if job not in self.paused or job.awaited:
            raise kvcore.StateError(
                "the job must be paused: give it run_ahead=False, and commit its row with no token"
            )

    def _end(self, job: Job) -> None:
        if job in self._jobs:
            end(job, self.manager)
            self._sources.release(job)
            for jobs in (self.running, self.waiting, self.paused, self.queue):
                if job in jobs:
                    jobs.remove(job)
                    break
            self._jobs.remove(job)

    def _gain(self, job: Job, tokens: Sequence[int]) -> bool:
        for token in tokens:
            if token < 0:  # padding
                break
            job.output.append(token)
            if token in job.stop or len(job.output) == job.max_tokens:
                if self._sharing is not None:
                    self._sharing.publish(job.seq, release=True)
                self._end(job)
                return True
        return False

    def _fill_patiently(self) -> Batch | None:
        """Tries again for as long as packing the pool, or a transfer, may let a job run."""
        batch, may_wait = self._fill_batch(), self.mover is not None
        while batch is None and self and not self.open and (may_wait or self._packing.wanted):
            # Even with nothing left to wait for, a load may have ended since its job's turn.
            may_wait = self.mover is not None and (self._packing.wanted or self.mover.wait())
            loads, batch = self._composer.loads, self._fill_batch()
            may_wait |= self._composer.loads > loads
        return batch

    def _fill_batch(self) -> Batch | None:
        if self._packing.wanted:
            if self.open:
                return None
            self._packing.pack()
        if self._budgets is not None:
            self._budgets.enforce()
        batch = Batch(self._spare_steps.pop() if self._spare_steps else self.manager.step())
        self.open.append(batch)
        self._admission.begin_batch()
        add = self._add_with_sources if self._composer.used else self._add_rows
        has_room = add(batch, self.running)
        while has_room and (job := self._admission.start_next(self.max_running, self.token_budget)):
            has_room = add(batch, [job])
        if not batch.jobs:
            self._spare_steps.append(self.open.pop().step)
            return None
        self.counters.steps += 1
        return batch

    def _add_with_sources(self, batch: Batch, jobs: list[Job]) -> bool:
        jobs = list(jobs)
        served = self._composer.prepare(batch, jobs, self.token_budget)
        has_room = self._add_rows(batch, served) and len(served) == len(jobs)
        self._composer.add_source_rows(batch, served, self.token_budget)
        return has_room and batch.computed < self.token_budget

    def _add_rows(self, batch: Batch, jobs: list[Job]) -> bool:
        """Returns whether all of them were served, with some of the token budget left."""
        budget, grouped = self.token_budget - batch.computed, self._grouped
        composer, composing = self._composer, self._composer.used
        rows: dict[Job, int] = {}
        for job in jobs if self.mover is None else [job for job in jobs if not job.seq.loading]:
            if budget == 0:
                break
            count = job.seq.pending
            if job.awaited:  # its next token is still being sampled
                more = len(job.output) + job.awaited < job.max_tokens
                count = int(more and job.run_ahead and job.draft is None)
            elif job.draft is not None and count == 1:
                room = min(budget, job.max_tokens - len(job.output)) - 1
                batch.drafts[job] = job.draft(job)[:room]
                count += len(batch.drafts[job])
            if job.pruner is not None:
                count = min(count, job.pruner.policy.budget - job.seq.computed)
            if grouped and count:
                count = longest_row(self.manager, job.seq, min(count, budget))
                if job in batch.drafts:
                    batch.drafts[job] = batch.drafts[job][: max(0, count - 1)]
            if composing and job.splices and count > 1:
                count, computed = composer.size_row(job, count, budget)
                if count:
                    rows[job], budget = count, budget - computed
            elif count:
                rows[job] = count = min(count, budget)
                budget -= count

        step, sources = batch.step, composer.ready() if composing else ()
        if missing := step.add([job.seq for job in rows], list(rows.values()), sources=sources):
            if self._packing.ask(missing):
                return False
            rows, budget = self._add_under_pressure(step, rows), 0
        for job, count in rows.items():
            pending = job.seq.pending + job.unfed
            if not job.hit_tokens_by_tier:
                job.note_hits()
            if job.reached > 0:
                start = job.dropped + job.seq.computed + job.seq.scheduled - count
                if start < job.reached:
                    self.counters.recomputed_tokens += min(count, job.reached - start)
            if composing and job.splices:
                composer.note_row(batch, job, count)
            job.awaited += pending == 0
            batch.samples.append(pending == 0)
        batch.jobs += rows
        batch.counts += rows.values()
        batch.slots += sum(rows.values())
        return budget > 0

    def _add_under_pressure(self, step: kvcore.Step, rows: dict[Job, int]) -> dict[Job, int]:
        """Serves the jobs from the best to the worst, each at the cost of those below it."""
        order = self._preemption.best_first()
        added = {}
        for job in order:
            if job not in rows or job in self.waiting:
                continue
            count, sources = self._composer.narrow_row(job, rows[job])
            if count == 0:
                continue
            grow = partial(step.add, job.seq, count, sources=sources)
            if not self._preemption.grow_running(job, grow, order):
                break  # the rest sit this step out, and can then be trimmed
            added[job] = count
        return added
