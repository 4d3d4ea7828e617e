"""An engine that prefills for others, and decodes what others have prefilled."""

from __future__ import annotations

import time
from collections.abc import Iterable
from functools import partial
from typing import Any

from numpy.typing import ArrayLike

import kvcore
from kvcore.cluster.handoff import Clock
from kvcore.cluster.handoff_messages import HandoffError, Offer
from kvcore.cluster.handoff_relay import Relay
from kvcore.engine.handoffs import Handoffs, check_plain
from kvcore.engine.torch.engine import Engine
from kvcore.engine.torch.model_watch import ModelWatch
from kvcore.engine.torch.request import Composition, Decoding, Request
from kvcore.engine.torch.runner import Runner
from kvcore.storage.backend import Backend

_GREEDY = Decoding()
_PREFILL = Decoding(max_tokens=1, exact=True)


class HandoffEngine(Engine):
    """The KV goes through `backend`, which it will close. `identity` names the weights, and `lease`
    is the seconds within which an offer must start decoding. Other options are those of `Engine`.
    """

    def __init__(
        self,
        runner: Runner,
        backend: Backend,
        *,
        identity: str,
        lease: float = 30.0,
        clock: Clock = time.monotonic,
        **options: Any,
    ) -> None:
        if not isinstance(runner, Runner):
            raise kvcore.ArgumentError(
                "a WorkerRunner's pool is in another process, out of a hand-off's reach; use a "
                "Runner"
            )
        if not options.get("prefix_cache", True):
            raise kvcore.ArgumentError("a hand-off goes through the prefix cache; leave that on")
        super().__init__(runner, **options)
        try:
            relay = Relay(backend, runner.pool)
            self._new_handoffs = partial(Handoffs, self.scheduler, relay, lease=lease, clock=clock)
            self.handoffs = self._new_handoffs(identity)
            self._follow_model()
        except BaseException:
            super().close(save=False)
            raise

    def prefill(self, prompts: Iterable[ArrayLike]) -> list[Offer]:
        """Computes the prompts, sends the KV of each as soon as it is done, and returns their
        offers. If one is refused, none is run."""
        requests: list[Request] = []
        offers: dict[Request, Offer] = {}
        try:
            for prompt in prompts:
                requests.append(self.submit(prompt, _PREFILL))
                check_plain(requests[-1].jobs[0])
            steps = self._steps()
            while len(offers) < len(requests):
                if not next(steps, False):
                    raise kvcore.StateError("the pool has no room; release what else holds blocks")
                for request in requests:
                    if request.done and request not in offers:
                        offers[request] = self.handoffs.send(request.jobs[0])
        except BaseException:
            for request in requests:
                self.cancel(request)
            raise
        return [offers[request] for request in requests]

    def decode(self, offers: Iterable[Offer], decoding: Decoding = _GREEDY) -> list[Request]:
        """As `generate`, for offers."""
        return self.generate(offers, decoding)  # type: ignore[arg-type]

    def submit(
        self, prompt: ArrayLike | Composition | Offer, decoding: Decoding = _GREEDY
    ) -> Request:
        """Queues a prompt or an offer. What does not arrive of an offer is computed here."""
        if not isinstance(prompt, Offer):
            return super().submit(prompt, decoding)
        if prompt.identity != self.handoffs.importer.identity:
            self._recover()
            self._follow_model()  # it may be that of new weights, which this engine has too
        self.handoffs.check(prompt)
        if (prompt.salt, prompt.adapter) != (None, None):
            raise HandoffError("this engine has no salts or adapters, but the offer has one")
        request = super().submit(prompt.tokens, decoding)
        try:
            self.handoffs.expect(request.jobs[0], prompt)
        except BaseException:
            self.cancel(request)
            raise
        return request

    def close(self, save: bool = True) -> None:
        try:
            super().close(save)
        finally:
            self.handoffs.relay.close()

    def _rename(self, watch: ModelWatch) -> None:
        super()._rename(watch)
        old = self.handoffs
        if (identity := watch.rename(old.importer.identity)) != old.importer.identity:
            self.handoffs = self._new_handoffs(identity)
            self.handoffs.imported_tokens = old.imported_tokens
