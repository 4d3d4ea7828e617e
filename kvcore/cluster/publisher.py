"""Sends a manager's events to routers, as vLLM does."""

from __future__ import annotations

import logging
import math
import threading
import time
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import islice

from kvcore import BlockManager, CacheEvent
from kvcore.cluster import sockets
from kvcore.cluster.checks import check_positive
from kvcore.cluster.sockets import zmq
from kvcore.cluster.wire import Writer
from kvcore.errors import ArgumentTypeError, StateError

__all__ = ["Publisher"]

_log = logging.getLogger(__name__)

_ANY_LOOPBACK_PORT = "tcp://127.0.0.1:*"
_MAX_REPLAY_MESSAGES = 1_000_000
_SNAPSHOT_ROOM = 10_000  # messages; a whole replay must fit the socket's queue
_MAX_REQUEST_BYTES = 1024
_LINGER_MS = 200
_SNAPSHOT_REST = 9  # times the processor time of the last, so that they take a tenth at most
_LONGEST_NAP = 0.05  # so that `close` is prompt


@dataclass(slots=True)
class PublisherStats:
    """Totals since construction."""

    messages: int = 0
    """Also the next sequence number."""
    bytes: int = 0
    snapshots: int = 0
    replays: int = 0
    refused: int = 0
    """Replay requests that were malformed."""
    errors: int = 0
    """Times that publishing failed. A snapshot follows each."""


class Publisher:
    """Publishes the events of a manager made with `events=BLOCKS`, from a thread of its own.

    It must be the only caller of that manager's `events` and `snapshot`. The engine calls nothing
    but `close`, and no consumer can make it wait: a slow one loses messages, and asks for them
    again at `replay_endpoint`.
    """

    def __init__(
        self,
        manager: BlockManager,
        endpoint: str = _ANY_LOOPBACK_PORT,
        replay_endpoint: str = _ANY_LOOPBACK_PORT,
        *,
        topic: str = "",
        rank: int = 0,
        mediums: Mapping[str, str] | None = None,
        interval: float = 0.01,
        replay_messages: int = 2000,
        replay_bytes: int = 64 << 20,
    ) -> None:
        if not isinstance(manager, BlockManager):
            raise ArgumentTypeError(f"manager is {manager!r} but must be a BlockManager")
        check_positive(
            interval=interval, replay_messages=replay_messages, replay_bytes=replay_bytes
        )
        self._manager, self._interval, self._replay_bytes = manager, interval, replay_bytes
        self._replay_messages = min(int(replay_messages), _MAX_REPLAY_MESSAGES)
        self._topic = sockets.topic_frame(topic)
        self._writer = Writer(manager.block_size, manager.stats().tiers, mediums=mediums, rank=rank)
        self._stats = PublisherStats()
        # The newest messages, without gaps. The last has number `_stats.messages - 1`.
        self._kept: deque[bytes] = deque()
        self._kept_bytes = 0
        self._snapshot_start = self._snapshot_messages = self._snapshot_bytes = 0
        self._needs_snapshot = True
        self._rests_until = -math.inf  # the thread starts no snapshot of its own before then
        self._lock = threading.Lock()  # over all of the above, and `_live`
        self._closed = threading.Event()

        self._context = sockets.Context()
        try:
            self._live = self._context.socket(zmq.PUB)
            self._replay = self._context.socket(zmq.ROUTER)
            self._replay.sndhwm = self._replay_messages + _SNAPSHOT_ROOM
            self._replay.maxmsgsize = _MAX_REQUEST_BYTES
            self._live.maxmsgsize = _MAX_REQUEST_BYTES + len(self._topic)
            self.endpoint = sockets.attach(self._live, endpoint, bind=True)
            self.replay_endpoint = sockets.attach(self._replay, replay_endpoint, bind=True)
            self._publish()
        except BaseException:
            self._context.destroy(linger=0)
            raise
        self._thread = threading.Thread(target=self._run, name="kvcore-events", daemon=True)
        self._thread.start()

    def flush(self) -> int:
        """Publishes what has happened so far, on this thread. Returns the next sequence number."""
        with self._lock:
            if self._closed.is_set():
                raise StateError("the publisher is closed")
            self._publish()
            return self._stats.messages

    def stats(self) -> PublisherStats:
        return replace(self._stats)

    def close(self) -> None:
        """Tells those who listen that the cache is gone, and frees the ports."""
        with self._lock:
            if self._closed.is_set():
                return
            self._closed.set()
        self._thread.join()
        self._send([CacheEvent("cleared")])
        self._replay.close(linger=0)
        self._context.destroy(linger=_LINGER_MS)

    def __enter__(self) -> Publisher:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _run(self) -> None:
        due = time.monotonic() + self._interval
        while not self._closed.is_set():
            nap = min(max(0.0, due - time.monotonic()), _LONGEST_NAP)
            try:
                self._replay.poll(math.ceil(1000 * nap))  # no other thread touches this socket
                with self._lock:
                    if time.monotonic() >= due:
                        due = time.monotonic() + self._interval
                        self._publish(may_wait=True)
                    if request := sockets.receive(self._replay):
                        self._answer(request)
            except Exception:
                _log.exception("publishing KV events failed; a snapshot will follow")
                self._stats.errors += 1
                self._closed.wait(_LONGEST_NAP)

    def _publish(self, may_wait: bool = False) -> None:
        events = [] if self._needs_snapshot else self._manager.events()
        snapshot = self._needs_snapshot or (bool(events) and events[0].kind == "overflow")
        # Events that have been taken exist nowhere else, so only a snapshot makes up for a failure.
        self._needs_snapshot = True
        if not snapshot:
            self._send(events)
        elif may_wait and time.monotonic() < self._rests_until:
            return
        else:
            self._send_snapshot()
        self._needs_snapshot = False
        # The allowance is on top of the last snapshot, or a large cache could never be replayed.
        while len(self._kept) > self._replay_messages + self._snapshot_messages or (
            len(self._kept) > 1 and self._kept_bytes > self._replay_bytes + self._snapshot_bytes
        ):
            self._kept_bytes -= len(self._kept.popleft())

    def _send_snapshot(self) -> None:
        start, before, began = self._stats.messages, self._stats.bytes, time.thread_time()
        try:
            self._send(self._manager.snapshot())
        finally:
            if start:  # the one that opens the stream is no sign of overload
                self._rests_until = time.monotonic() + _SNAPSHOT_REST * (time.thread_time() - began)
        self._snapshot_start, self._snapshot_bytes = start, self._stats.bytes - before
        self._snapshot_messages = self._stats.messages - start
        self._stats.snapshots += 1

    def _send(self, events: list[CacheEvent]) -> None:
        for payload in self._writer.encode(events):
            number = sockets.to_frame(self._stats.messages)
            self._kept.append(payload)
            self._kept_bytes += len(payload)
            self._stats.messages += 1
            self._stats.bytes += len(payload)
            self._live.send_multipart((self._topic, number, payload), zmq.NOBLOCK, copy=False)

    def _oldest(self) -> int:
        return self._stats.messages - len(self._kept)

    def _answer(self, request: list[bytes]) -> None:
        if len(request) != 3 or request[1] or len(request[2]) != 8:
            self._stats.refused += 1
            return
        start = sockets.from_frame(request[2])
        if start < self._oldest():
            # A snapshot replaces the events not yet taken, so it goes to everybody, in the stream.
            # One serves all latecomers for as long as it is kept.
            if self._snapshot_start < self._oldest():
                self._needs_snapshot = True
                self._publish()
            start = self._snapshot_start
        self._stats.replays += 1
        head = (request[0], b"")
        newest = [*islice(reversed(self._kept), max(0, self._stats.messages - start))]
        for number, payload in enumerate(reversed(newest), start):
            frames = (*head, self._topic, sockets.to_frame(number), payload)
            self._replay.send_multipart(frames, zmq.NOBLOCK, copy=False)
        self._replay.send_multipart((*head, b"", sockets.END, b""), zmq.NOBLOCK)
