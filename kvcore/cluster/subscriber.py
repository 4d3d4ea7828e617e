"""Keeps a router's index in step with its workers' event streams, ours or vLLM's."""

from __future__ import annotations

import math
import time
import uuid
from collections.abc import Hashable
from dataclasses import dataclass, replace

from kvcore.cluster import sockets
from kvcore.cluster.checks import check_positive, check_worker
from kvcore.cluster.feed import Feed, FeedStats, Index
from kvcore.cluster.sockets import zmq
from kvcore.errors import ArgumentError, StateError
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
        self._context = sockets.Context()
        self._context.set(zmq.MAX_SOCKETS, self._context.get(zmq.SOCKET_LIMIT))
        self._context.linger = 0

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
        self._links[worker] = link
        self._index.remove_worker(worker)
        link.feed.check()

    def remove(self, worker: Hashable) -> None:
        """Stops following a worker, and takes it out of the index."""
        self._link(worker).close()
        del self._links[worker]
        self._index.remove_worker(worker)

    def poll(self, timeout: float = 0.0) -> int:
        """Applies what has arrived, after waiting up to `timeout` seconds for something to do.

        Returns how many messages it applied. Repairs too happen only here, so call it often.
        """
        self._check_open()
        if timeout != 0:
            check_positive(timeout=timeout)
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
        """Closes the sockets. The index keeps what it has."""
        while self._links:
            self._links.popitem()[1].close()
        self._context.destroy(linger=0)

    def __enter__(self) -> Subscriber:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _check_open(self) -> None:
        if self._context.closed:
            raise StateError("the subscriber is closed")

    def _link(self, worker: Hashable) -> _Link:
        check_worker(worker)
        if worker not in self._links:
            raise ArgumentError(f"worker {worker!r} is not followed; add it first")
        return self._links[worker]


class _Link:
    """The sockets to one worker, and the clock that its feed runs by."""

    feed: Feed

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
        self._open_live()
        try:
            self._open_replay()
        except BaseException:
            self.close()
            raise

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
        for _ in range(_BURST):
            frames = sockets.receive(self.watched()[1])
            # The end of a connection is reported before the next one delivers anything.
            if sockets.receive(self._monitor):
                self._close_live()  # with whatever an earlier life has left in its queue
                self._open_live()
                self._awaited = True  # the replay socket's connection may be as dead
                feed.disconnected()
                self.rests_until = time.monotonic() + _REST
                break
            if frames is None:
                if self.deadline <= time.monotonic():
                    (feed.timed_out if feed.replaying else feed.check)()
                break
            self._take(frames)
        return feed.stats.messages - before

    def close(self) -> None:
        self._close_live()
        if self._replay is not None:
            self._replay.close()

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
        socket = self._context.socket(kind)
        socket.maxmsgsize = self._limits.max_bytes + _SLACK_BYTES
        # A machine that loses power closes no connection.
        socket.tcp_keepalive, socket.tcp_keepalive_cnt = 1, 3
        socket.tcp_keepalive_idle = socket.tcp_keepalive_intvl = 5
        return socket

    def _open_live(self) -> None:
        self._live = self._socket(zmq.SUB)
        self._live.subscribe(self._topic)
        # The default address is made of a descriptor, which a socket still closing may have had.
        address = f"inproc://monitor-{uuid.uuid4()}"
        self._monitor = self._live.get_monitor_socket(zmq.EVENT_DISCONNECTED, address)
        try:
            sockets.attach(self._live, self._endpoint, bind=False)
        except BaseException:
            self._monitor.close()
            raise

    def _close_live(self) -> None:
        self._live.disable_monitor()
        self._monitor.close()
        self._live.close()

    def _open_replay(self) -> None:
        if self._replay is not None:
            self._replay.close()
        if self._replay_endpoint is not None:
            self._replay = self._socket(zmq.DEALER)
            self._replay.rcvhwm = _REPLAY_QUEUE
            sockets.attach(self._replay, self._replay_endpoint, bind=False)
