"""The segments that jobs with documents copy from, and which job still needs which."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field, replace

import kvcore
from kvcore.engine.job import Job, Source, Splice
from kvcore.engine.roster import end


@dataclass(slots=True)
class Sources:
    """A job holds a source from its admission until a step has copied it, and again if it is
    trimmed. Jobs with the same document and scope hold the same source, so it is computed once.
    """

    manager: kvcore.BlockManager
    store: bool
    held: dict[Hashable, Source] = field(default_factory=dict)

    def follow(self, job: Job) -> list[Splice]:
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

    def release(self, job: Job) -> None:
        for splice in job.splices:
            self._let_go(splice)

    def clear(self) -> None:
        for source in self.held.values():
            end(source.job, self.manager)
        self.held.clear()

    def spare(self, keeping: list[Job]) -> list[kvcore.Sequence]:
        """All but the next source of each of these jobs, the newest first: the first victims."""
        if not self.held:
            return []
        kept = {next((s.source for s in job.splices if s.source), None) for job in keeping}
        return [each.job.seq for each in reversed(self.held.values()) if each not in kept]

    def renew(self, source: Source) -> None:
        """Starts it again if a reset or a drop has made it useless."""
        if not self.manager.origin(source.job.seq).current:
            end(source.job, self.manager)
            source.job = self._admit(replace(source.job), source.job.home)

    def _hold(self, job: Job, segment: kvcore.Segment) -> Source:
        key = (segment, job.salt, job.adapter, job.exact)
        if (source := self.held.get(key)) is None:
            own = Job((), 0, **job.document_options, segment=segment)
            source = self.held[key] = Source(key, self._admit(own, job.home))
        source.users += 1
        return source

    def _admit(self, own: Job, home: int | None) -> Job:
        assert own.segment is not None
        own.seq = self.manager.admit(own.segment, store=self.store, home=home, **own.options)
        own.home = home
        return own

    def _let_go(self, splice: Splice) -> None:
        source, splice.source = splice.source, None
        if source is not None:
            source.users -= 1
            if source.users == 0:
                end(source.job, self.manager)
                self.held.pop(source.key, None)
