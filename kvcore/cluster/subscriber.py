"""Keeps a router's index in step with its workers' event streams, ours or vLLM's."""

from __future__ import annotations

import math
import time
import uuid
import weakref
from collections.abc import Hashable
from dataclasses import dataclass, replace

from kvcore.cluster import sockets
from kvcore.cluster.checks import check_positive, check_worker
from kvcore.cluster.feed import Feed, FeedStats, Index
from kvcore.cluster.sockets import zmq
from kvcore.errors import ArgumentError, StateError
from kvcore.forks import ProcessGuard
from kvcore.limits import MAX_MESSAGE_BYTES

__all__ = ["Subscriber"]

_BURST = 256  # messages from one worker in one call of `poll`
_REST = 0.1  # seconds after a broken connection, or a peer that hangs up would keep us busy
_LONGEST_WAIT = 3600.0
_REPLAY_QUEUE = 20_000  # messages: twice what vLLM keeps by default
# ZeroMQ drops a connection, unread, at a message this far above `max_bytes`.
_SLACK_BYTES = 64 << 20


@dataclass(frozen=True, slots=True)
class _Limits:
    check_interval: float
    timeout: float
    max_bytes: int


class Subscriber:
    """Feeds an index from any number of workers. One thread at a time may use it.

    A worker that has been quiet for `check_interval` seconds is asked whether anything was missed.
    One that does not answer within `timeout` loses its blocks in the index until it does.
    """

    def __init__(
        self,
        index: Index,
        *,
        check_interval: float = 1.0,
        timeout: float = 5.0,
        max_bytes: int = MAX_MESSAGE_BYTES,
    ) -> None:
        check_positive(check_interval=check_interval, timeout=timeout, max_bytes=max_bytes)
        self._index = index
        self._limits = _Limits(check_interval, timeout, min(int(max_bytes), 2**62))
        self._links: dict[Hashable, _Link] = {}
        self._guard, self._closed = ProcessGuard("Subscriber"), False
        self._context = sockets.Context()
        self._context.set(zmq.MAX_SOCKETS, self._context.get(zmq.SOCKET_LIMIT))
        self._context.linger = 0
        # A context that the collector finds together with its open sockets waits for them for ever.
        weakref.finalize(self, _free, self._guard, self._context, self._links).atexit = False

    def add(
        self,
        worker: Hashable,
        endpoint: str,
        replay_endpoint: str | None = None,
        *,
        topic: str = "",
        count_copies: bool = True,
    ) -> None:
        """Follows a worker, which need not be up yet. Without a replay socket, gaps stay."""
        self._check_open()
        check_worker(worker)
        if worker in self._links:
            raise ArgumentError(f"worker {worker!r} is already followed; remove it first")
        link = _Link(self._context, self._limits, endpoint, replay_endpoint, topic)
        ask = None if replay_endpoint is None else link.ask
        link.feed = Feed(
            self._index, worker, ask, max_bytes=self._limits.max_bytes, count_copies=count_copies
        )
        try:
            self._links[worker] = link
            link.open()
        except BaseException:
            link.close()
            self._links.pop(worker, None)
            raise
        link.start()

    def remove(self, worker: Hashable) -> None:
        """Stops following a worker, and takes it out of the index."""
        self._link(worker).close()
        self._index.remove_worker(worker)
        del self._links[worker]

    def poll(self, timeout: float = 0.0) -> int:
        """Applies what has arrived, after waiting up to `timeout` seconds for something to do.

        Returns how many messages it applied. Repairs too happen only here, so call it often.
        """
        self._check_open()
        if timeout != 0:
            check_positive(timeout=timeout)
        for link in self._links.values():
            if not link.is_intact:
                link.open()
                link.start()
        now = time.monotonic()
        links = [link for link in self._links.values() if link.rests_until <= now]
        times = [link.deadline for link in links]
        times += [link.rests_until for link in self._links.values() if link.rests_until > now]
        wait = max(0.0, min(now + timeout, now + _LONGEST_WAIT, *times) - now)
        if not links:
            time.sleep(wait)
            return 0
        poller = zmq.Poller()
        for link in links:
            for socket in link.watched():
                poller.register(socket, zmq.POLLIN)
        ready = dict(poller.poll(math.ceil(1000 * wait)))
        now = time.monotonic()
        return sum(
            link.serve()
            for link in links
            if link.deadline <= now or any(socket in ready for socket in link.watched())
        )

    def stats(self, worker: Hashable) -> FeedStats:
        return replace(self._link(worker).feed.stats)

    def close(self) -> None:
        """Closes the sockets. The index keeps what it has.

        In a forked child it does nothing, since the sockets are the parent's.
        """
        self._closed = True
        _free(self._guard, self._context, self._links)

    def __enter__(self) -> Subscriber:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _check_open(self) -> None:
        self._guard.check()
        if self._closed:
            raise StateError("the subscriber is closed")

    def _link(self, worker: Hashable) -> _Link:
        self._guard.check()
        check_worker(worker)
        if worker not in self._links:
            raise ArgumentError(f"worker {worker!r} is not followed; add it first")
        return self._links[worker]


def _free(guard: ProcessGuard, context: sockets.Context, links: dict[Hashable, _Link]) -> None:
    if not guard.forked:
        for link in links.values():
            link.close()
        links.clear()
        context.destroy(linger=0)


class _Link:
    """The sockets to one worker, and the clock that its feed runs by."""

    feed: Feed
    _live: sockets.Socket
    _monitor: sockets.Socket

    def __init__(
        self,
        context: sockets.Context,
        limits: _Limits,
        endpoint: str,
        replay_endpoint: str | None,
        topic: str,
    ) -> None:
        self._context, self._limits = context, limits
        self._endpoint, self._replay_endpoint = endpoint, replay_endpoint
        self._topic = sockets.topic_frame(topic)
        self.deadline, self.rests_until = math.inf, -math.inf
        self._replay: sockets.Socket | None = None
        self._awaited = False  # may answers to an earlier request still come?
        self._sockets: dict[int, sockets.Socket] = {}  # the latest of each kind
        self.is_intact = False
        """False while the sockets or the feed are changing, and so after an exception there."""

    def open(self) -> None:
        self._open_live()
        self._open_replay()

    def start(self) -> None:
        self._awaited = False
        self.feed.start()
        self.is_intact = True

    def watched(self) -> tuple[sockets.Socket, sockets.Socket]:
        return self._monitor, self._replay if self._replay and self.feed.replaying else self._live

    def ask(self, start: int) -> None:
        if self._awaited:
            self._open_replay()
        assert self._replay is not None
        self._awaited = True
        self.deadline = time.monotonic() + self._limits.timeout
        try:
            self._replay.send_multipart((b"", sockets.to_frame(start)), zmq.NOBLOCK)
        except zmq.Again:  # ZeroMQ has given up on the peer; the timeout brings a new socket
            return

    def serve(self) -> int:
        feed, before = self.feed, self.feed.stats.messages
        self.is_intact = False
        for _ in range(_BURST):
            frames = sockets.receive(self.watched()[1])
            # The end of a connection is reported before the next one delivers anything.
            if sockets.receive(self._monitor):
                self._open_live()  # without whatever an earlier life has left in the queue
                self._awaited = True  # the replay socket's connection may be as dead
                feed.disconnected()
                self.rests_until = time.monotonic() + _REST
                break
            if frames is None:
                if self.deadline <= time.monotonic():
                    (feed.timed_out if feed.replaying else feed.check)()
                break
            self._take(frames)
        self.is_intact = True
        return feed.stats.messages - before

    def close(self) -> None:
        self.is_intact = False
        self._close(zmq.SUB, zmq.PAIR, zmq.DEALER)

    def _take(self, frames: list[bytes]) -> None:
        feed, before = self.feed, self.feed.stats.messages
        replayed = feed.replaying
        (feed.replayed if replayed else feed.live)(frames)
        self._awaited = feed.replaying
        # Duplicates and refused messages are no sign that all is well.
        if self._replay is not None and (replayed or feed.stats.messages > before):
            limits = self._limits
            wait = limits.timeout if feed.replaying else limits.check_interval
            self.deadline = time.monotonic() + wait

    def _socket(self, kind: int) -> sockets.Socket:
        socket = self._sockets[kind] = sockets.new_socket(self._context, kind)
        socket.maxmsgsize = self._limits.max_bytes + _SLACK_BYTES
        # A machine that loses power closes no connection.
        socket.tcp_keepalive, socket.tcp_keepalive_cnt = 1, 3
        socket.tcp_keepalive_idle = socket.tcp_keepalive_intvl = 5
        return socket

    def _close(self, *kinds: int) -> None:
        for kind in kinds:
            if (socket := self._sockets.get(kind)) is not None and not socket.closed:
                if kind == zmq.SUB:  # ZeroMQ blocks on an event for a monitor that has gone
                    socket.disable_monitor()
                socket.close(linger=0)

    def _open_live(self) -> None:
        self._close(zmq.SUB, zmq.PAIR)
        self._live, self._monitor = self._socket(zmq.SUB), self._socket(zmq.PAIR)
        self._live.subscribe(self._topic)
        address = f"inproc://monitor-{uuid.uuid4()}"
        self._live.monitor(address, zmq.EVENT_DISCONNECTED)
        self._monitor.connect(address)
        sockets.attach(self._live, self._endpoint, bind=False)

    def _open_replay(self) -> None:
        self._close(zmq.DEALER)
        if self._replay_endpoint is not None:
            self._replay = self._socket(zmq.DEALER)
            self._replay.rcvhwm = _REPLAY_QUEUE
            sockets.attach(self._replay, self._replay_endpoint, bind=False)
