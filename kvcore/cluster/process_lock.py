"""A lock for objects that go on working in a forked child."""

from __future__ import annotations

import os
import threading


class ProcessLock:
    """Gives each process a lock of its own, since a thread that held one at a fork never frees it.

    To the child, that thread's call was interrupted. So the owner must be right after an exception
    at any point.
    """

    def __init__(self) -> None:
        self._locks: dict[int, threading.RLock] = {}

    def __call__(self) -> threading.RLock:
        process = os.getpid()
        return self._locks.get(process) or self._locks.setdefault(process, threading.RLock())
