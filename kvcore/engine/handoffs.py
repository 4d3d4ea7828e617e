"""Hand-off for the reference scheduler, by way of the prefix cache.

A prefill job leaves its prompt's whole blocks cached, and they are exported from there. A decode
job's blocks are imported into the cache when its turn comes, and it then hits them. So no export or
import holds a block from one step to the next, where it could keep the oldest job from running.
"""

from __future__ import annotations

import time
from contextlib import suppress
from functools import partial

import numpy as np

from kvcore.cluster.drops import DropLog
from kvcore.cluster.handoff import Clock, Exporter, Importer
from kvcore.cluster.handoff_messages import HandoffError, Offer, microseconds
from kvcore.cluster.handoff_relay import Relay
from kvcore.engine.job import Job
from kvcore.engine.scheduler import Scheduler
from kvcore.errors import StateError

__all__ = ["Handoffs"]


class Handoffs:
    """Both sides, for one scheduler.

    Attributes:
        imported_tokens: Those whose KV has come from other engines.
    """

    def __init__(
        self,
        scheduler: Scheduler,
        relay: Relay,
        identity: str,
        *,
        lease: float = 30.0,
        clock: Clock = time.monotonic,
    ) -> None:
        self._scheduler, self.relay, self.imported_tokens = scheduler, relay, 0
        manager, mover = scheduler.manager, scheduler.mover
        advance = None if mover is None else mover.advance
        self.exporter = Exporter(manager, identity, relay.shape, lease=lease, clock=clock)
        self.importer = Importer(manager, identity, relay.shape, advance=advance, clock=clock)
        self._drops = DropLog.of(manager)

    def send(self, job: Job) -> Offer:
        """Sends what is cached of a job's prompt. Call it right after the job's last commit."""
        check_plain(job)
        manager = self._scheduler.manager
        seq = manager.admit(
            job.prompt, exact=True, counted=False, salt=job.salt, adapter=job.adapter
        )
        offer = None
        try:
            offer = self.exporter.export(seq)
            self.relay.send(self.exporter, offer)
        finally:
            manager.release(seq)
            if offer is not None:
                self.exporter.cancel(offer.id)
        return offer

    def check(self, offer: Offer) -> None:
        """Raises if no job here could use the offer."""
        self.importer.check(offer)
        if offer.media or not offer.store:
            raise HandoffError(
                "the reference scheduler has no jobs with media or store=False; use an Importer"
            )

    def expect(self, job: Job, offer: Offer) -> None:
        """Has a job that has not started import the offer, when its turn comes."""
        self.check(offer)
        check_plain(job)
        same_scope = (job.salt, job.adapter) == (offer.salt, offer.adapter)
        if not same_scope or not np.array_equal(job.prompt, offer.tokens):
            raise HandoffError("the job must have the offer's tokens, salt and adapter")
        if job.context is not None:
            raise HandoffError("a job with a context policy takes no offer; drop one of them")
        job.fetch = partial(self._fetch, offer, microseconds())

    def _fetch(self, offer: Offer, queued: int) -> bool:
        manager = self._scheduler.manager
        need = manager.lookup(offer.tokens, exact=True, **offer.scope).blocks_needed
        if self._scheduler.running and need > manager.available:
            return False  # it could not start, and would be the first to lose what it had imported
        # The importer sees those drops too, but only if the exporter's clock is not ahead.
        is_outdated = self.importer.stale or self._drops.covers(offer, queued)
        incoming = None
        try:
            if is_outdated or (incoming := self.importer.accept(offer, counted=False)) is None:
                self.relay.discard(offer)
            else:
                manager.release(self.relay.receive(incoming))
                self.imported_tokens += incoming.imported
        except BaseException:
            if incoming is not None:
                with suppress(StateError):  # it still counts as being written
                    incoming.abort()
            raise
        return True


def check_plain(job: Job) -> None:
    if job.documents:
        raise HandoffError(
            "a hand-off carries exact prefixes, and a job with documents has none beyond its "
            "prefix; join them into the prompt, or share their segments through a tier"
        )
