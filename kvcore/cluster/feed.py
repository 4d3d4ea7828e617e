"""One worker's stream: which message comes next, and what to do when another comes instead.

Sequence numbers alone cannot show that a worker has restarted, as the new life may have reached
any number by the time it is heard. So at any doubt the feed asks for a replay that starts with
the last message that it applied. If the same bytes come back, the stream is the same and the rest
of the replay is what was missed. Otherwise the worker's blocks are forgotten and learnt again.
This needs nothing that vLLM does not send.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from kvcore.cluster.sockets import END, from_frame
from kvcore.cluster.wire import Message, Reader, parse
from kvcore.errors import ArgumentError, Error
from kvcore.results import CacheEvent

_log = logging.getLogger(__name__)


class Index(Protocol):
    """What a subscriber feeds, such as a `RouterIndex`."""

    @property
    def block_size(self) -> int: ...

    def apply(self, worker: Hashable, events: Iterable[CacheEvent], /) -> int:
        """Returns how many of the events it could not place."""

    def remove_worker(self, worker: Hashable, /) -> object: ...


@dataclass(slots=True)
class FeedStats:
    """What a subscriber has seen of one worker. All but the first two are totals."""

    position: int = 0
    """The sequence number that it expects next."""
    in_step: bool = False
    """Does the index have all that the worker is known to have sent?"""
    messages: int = 0
    duplicates: int = 0
    gaps: int = 0
    disconnects: int = 0
    restarts: int = 0
    snapshots: int = 0
    """Times that it was too far behind for a replay, and got a snapshot."""
    losses: int = 0
    """Times that it got neither, so that it knows only of blocks stored since."""
    timeouts: int = 0
    refused: int = 0
    """Messages that were malformed or too large."""
    skipped: int = 0
    """Stores that no lookup could match."""
    unplaced: int = 0
    """Stores whose parent the index did not know."""


class _Last(NamedTuple):
    number: int
    digest: int
    time: float


class Feed:
    """Applies a worker's messages to an index, each once and in order.

    `ask(number)` requests a replay and abandons any that is under way. It is `None` if the worker
    has no replay socket.
    """

    def __init__(
        self,
        index: Index,
        worker: Hashable,
        ask: Callable[[int], None] | None,
        *,
        max_bytes: int,
        count_copies: bool,
    ) -> None:
        self.stats = FeedStats()
        self.replaying = False
        """While this is set, live messages must wait."""
        self._index, self._worker, self._ask = index, worker, ask
        self._max_bytes, self._count_copies = max_bytes, count_copies
        self._reader = Reader(count_copies=count_copies)
        self._last: _Last | None = None
        self._verified = False  # has this replay shown that it continues what was applied?
        self._complete = True  # has nothing been lost since the worker's blocks were forgotten?

    def check(self) -> None:
        """Asks what has been missed, and whether the worker is still the same."""
        if self._ask is not None:
            self.replaying, self._verified = True, False
            self._ask(self._last.number if self._last else 0)

    def start(self) -> None:
        """Forgets the worker's blocks, and asks for all of them."""
        self._forget()
        self.check()

    def disconnected(self) -> None:
        self.stats.disconnects += 1
        self.stats.in_step = False
        if self._ask is None:
            self._forget()
        self.check()

    def timed_out(self) -> None:
        self.stats.timeouts += 1
        if not self._verified:  # or else the worker did answer, and only the end was lost
            self._forget()
        self.check()

    def live(self, frames: list[bytes]) -> None:
        if len(frames) != 3 or len(frames[1]) != 8 or frames[1] == END:
            self._refuse("it is not a topic, a sequence number and a payload")
            return
        number, payload = from_frame(frames[1]), frames[2]
        message = self._parse(payload)
        if message is None:
            return
        if self._last and number <= self._last.number and message.time <= self._last.time:
            self.stats.duplicates += 1
            return
        if number != self.stats.position:
            self.stats.gaps += number > self.stats.position
            if self._ask is not None:
                self.stats.in_step = False
                self.check()
                return
            self.stats.restarts += number < self.stats.position
            self._jump(number, message)
        self._apply(number, payload, message)
        self.stats.in_step = self._complete

    def replayed(self, frames: list[bytes]) -> None:
        # Older releases of vLLM send no topic.
        if len(frames) not in (3, 4) or len(frames[-2]) != 8:
            self._refuse("it is not part of a replay")
            return
        number, payload, last = from_frame(frames[-2]), frames[-1], self._last
        ends = frames[-2] == END
        if last and not self._verified and (ends or number <= last.number):
            self._verified = (number, hash(payload)) == (last.number, last.digest)
            if not self._verified:
                self.stats.restarts += 1
                self.start()
        elif ends:
            self.replaying, self.stats.in_step = False, self._complete
        elif number < self.stats.position:
            self.stats.duplicates += 1
        elif number > self.stats.position and self._verified:
            self.check()  # a replay too loses messages, when it outruns its socket's queue
        else:
            message = self._parse(payload)
            if number and not self._verified:  # it begins later than was asked for
                self._jump(number, message)
            self._verified = True
            self._complete &= message is not None
            # Asking again would bring the same bytes, so a refused message is passed over.
            self._apply(number, payload, message or Message(last.time if last else 0, []))

    def _jump(self, number: int, message: Message | None) -> None:
        """Goes on from a later message. What was missed may have removed any block."""
        self._forget()
        if number and message and message.starts_afresh:
            self.stats.snapshots += 1
        elif number:
            self.stats.losses += 1
            self._complete = False

    def _forget(self) -> None:
        self._index.remove_worker(self._worker)
        self._reader = Reader(count_copies=self._count_copies)
        self._last, self._complete = None, True
        self.stats.position, self.stats.in_step = 0, False

    def _parse(self, payload: bytes) -> Message | None:
        try:
            return parse(payload, self._index.block_size, self._max_bytes)
        except ArgumentError as error:
            self._refuse(str(error))
            return None

    def _apply(self, number: int, payload: bytes, message: Message) -> None:
        self._last = _Last(number, hash(payload), message.time)
        self._complete |= message.starts_afresh
        self.stats.position = number + 1
        self.stats.messages += 1
        before = self._reader.skipped
        events = self._reader.read(message)
        self.stats.skipped += self._reader.skipped - before
        try:
            self.stats.unplaced += self._index.apply(self._worker, events)
        except Error as error:
            self._complete = False
            self._refuse(str(error))

    def _refuse(self, why: str) -> None:
        self.stats.refused += 1
        if self.stats.refused.bit_count() == 1:  # ever more rarely, so that it cannot fill a disk
            count = self.stats.refused
            _log.warning("refused a message from %r (%d so far): %.300s", self._worker, count, why)
