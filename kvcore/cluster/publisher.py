"""Sends a manager's events to routers, as vLLM does."""

from __future__ import annotations

import logging
import math
import threading
import time
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from queue import Empty, SimpleQueue

from kvcore import BlockManager, CacheEvent
from kvcore.cluster import sockets
from kvcore.cluster.checks import check_positive
from kvcore.cluster.socket_files import SocketFiles
from kvcore.cluster.sockets import zmq
from kvcore.cluster.wire import Writer
from kvcore.errors import ArgumentTypeError, StateError
from kvcore.forks import ProcessGuard

__all__ = ["Publisher"]

_log = logging.getLogger(__name__)

_MAX_REPLAY_MESSAGES = 1_000_000
_SNAPSHOT_ROOM = 10_000  # messages; a whole replay must fit the socket's queue
_MAX_REQUEST_BYTES = 1024
_LINGER_MS = 200
_SNAPSHOT_REST = 9  # times the processor time of the last, so that they take a tenth at most
_LONGEST_NAP = 0.01  # seconds that a replay request may wait
_PAUSE = 0.05  # seconds after a failure

_Reply = SimpleQueue[int | Exception]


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
    again at `replay_endpoint`. By default only this user can connect to either endpoint.

    Once that thread runs, no other touches the sockets or the stream's state. So Ctrl-C, which
    reaches only the main thread, cannot leave a message half sent.
    """

    def __init__(
        self,
        manager: BlockManager,
        endpoint: str | None = None,
        replay_endpoint: str | None = None,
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
        self._guard, self._closed = ProcessGuard("Publisher"), False
        self._flushes: SimpleQueue[_Reply] = SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="kvcore-events", daemon=True)
        # Its taker frees the sockets. An interrupted `start` may or may not have made the thread.
        self._ownership = threading.Lock()

        self._files, self._context = SocketFiles(self._guard), sockets.Context()
        try:
            self._live = sockets.new_socket(self._context, zmq.PUB)
            self._replay = sockets.new_socket(self._context, zmq.ROUTER)
            self._replay.sndhwm = self._replay_messages + _SNAPSHOT_ROOM
            self._replay.maxmsgsize = _MAX_REQUEST_BYTES
            self._live.maxmsgsize = _MAX_REQUEST_BYTES + len(self._topic)
            self.endpoint = self._bind(self._live, endpoint, "events")
            self.replay_endpoint = self._bind(self._replay, replay_endpoint, "replay")
            self._publish()
            self._thread.start()
        except BaseException:
            if self._ownership.acquire(blocking=False):
                self._free(linger=0)
            self.close()
            raise

    def flush(self) -> int:
        """Waits until what has happened so far is published. Returns the next sequence number."""
        self._guard.check()
        reply = _Reply()
        self._flushes.put(reply)
        while not self._closed:
            try:
                result = reply.get(timeout=_PAUSE)
            except Empty:
                continue
            if isinstance(result, Exception):
                raise result
            return result
        raise StateError("the publisher is closed")

    def stats(self) -> PublisherStats:
        self._guard.check()
        return replace(self._stats)

    def close(self) -> None:
        """Tells those who listen that the cache is gone, and frees the endpoints.

        In a forked child it does nothing, since the stream is the parent's.
        """
        if not self._guard.forked:
            self._closed = True
            if self._thread.is_alive():
                self._thread.join()

    def __enter__(self) -> Publisher:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _bind(self, socket: sockets.Socket, endpoint: str | None, name: str) -> str:
        return sockets.attach(socket, self._files.prepare(endpoint, name), bind=True)

    def _free(self, linger: int) -> None:
        self._context.destroy(linger=linger)
        self._files.remove()

    def _run(self) -> None:
        if not self._ownership.acquire(blocking=False):
            return
        due, request = time.monotonic() + self._interval, None
        try:
            while not self._closed:
                nap = 0 if request else min(max(0.0, due - time.monotonic()), _LONGEST_NAP)
                with suppress(Empty):
                    self._flush(self._flushes.get(timeout=nap))
                try:
                    request = sockets.receive(self._replay)
                    if time.monotonic() >= due:
                        due = time.monotonic() + self._interval
                        self._publish(may_wait=True)
                    if request:
                        self._answer(request)
                except Exception:
                    _log.exception("publishing KV events failed; a snapshot will follow")
                    self._stats.errors += 1
                    time.sleep(_PAUSE)
            self._send([CacheEvent("cleared")])
        finally:
            self._closed = True
            self._replay.close(linger=0)
            self._free(_LINGER_MS)

    def _flush(self, reply: _Reply) -> None:
        try:
            self._publish()
            reply.put(self._stats.messages)
        except Exception as error:
            reply.put(error)

    def _publish(self, may_wait: bool = False) -> None:
        # Events that have been taken exist nowhere else, so only a snapshot makes up for a failure.
        snapshot, self._needs_snapshot = self._needs_snapshot, True
        events = [] if snapshot else self._manager.events()
        snapshot = snapshot or (bool(events) and events[0].kind == "overflow")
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
