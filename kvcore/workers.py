"""Background threads for a caller that may be interrupted at any moment.

`concurrent.futures` takes its locks in Python code, so Ctrl-C can leave one taken for ever. Here
the caller's thread takes no lock, and may repeat any call that it is not sure has been made.
"""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any


class Task:
    """Work that runs once at most, however often it is submitted.

    Attributes:
        done: Set last, when it has its `result` or its `error`.
    """

    def __init__(self, work: Callable[[], Any]) -> None:
        self._untaken = [work]
        self.result: Any = None
        self.error: BaseException | None = None
        self.done = False
        self._ended: SimpleQueue[None] = SimpleQueue()

    def wait(self) -> None:
        if not self.done:
            self._ended.get()

    def run(self) -> None:
        try:
            work = self._untaken.pop()
        except IndexError:
            return
        try:
            self.result = work()
        except BaseException as error:  # a user's code may raise anything
            self.error = error
        self.done = True
        self._ended.put(None)


class _Lane:
    def __init__(self) -> None:
        self.queue: SimpleQueue[Task | None] = SimpleQueue()
        self.threads: list[threading.Thread] = []


class Workers:
    """Runs tasks in named lanes, each with up to `threads` threads and a queue of its own.

    The threads end with `stop`; or, once their queues are empty, with this object or the
    interpreter.
    """

    def __init__(self, threads: int) -> None:
        self._threads, self._process = threads, os.getpid()
        self._lanes: dict[str, _Lane] = {}
        self._ended: SimpleQueue[None] = SimpleQueue()
        self._running = weakref.finalize(self, _stop, self._lanes, self._process)

    def submit(self, lane: str, task: Task) -> None:
        own = self._lanes.get(lane) or self._lanes.setdefault(lane, _Lane())
        if self._running.alive and len(own.threads) < self._threads:
            thread = threading.Thread(
                target=_serve, args=(own.queue, self._ended), name=f"kvcore-{lane}", daemon=True
            )
            with suppress(RuntimeError):  # the interpreter is exiting, or has no more threads
                thread.start()
                own.threads.append(thread)
        if self._running.alive and own.threads:
            own.queue.put(task)
        else:
            task.run()

    def sleep(self, seconds: float | None = None) -> None:
        """Waits at most until a task has ended since the last call. So look at them after it."""
        with suppress(Empty):
            if seconds is None or seconds > 0:
                self._ended.get(timeout=seconds)
            while not self._ended.empty():
                self._ended.get_nowait()

    def finish(self, lane: str, task: Task) -> None:
        """Returns when the task is done, whether or not it has been submitted."""
        if not task.done:
            self.submit(lane, task)
        task.wait()
        self.sleep(0)

    def call(self, lane: str, work: Callable[[], object]) -> None:
        """Runs `work` where Ctrl-C cannot cut it short, waits for it, and raises what it raises."""
        self.finish(lane, task := Task(work))
        if task.error is not None:
            raise task.error

    def stop(self) -> None:
        """Waits for the tasks that have started, and drops the others."""
        for lane in self._lanes.values():
            with suppress(Empty):
                while not lane.queue.empty():
                    lane.queue.get_nowait()
        _stop(self._lanes, self._process)
        self._running.detach()


def _serve(queue: SimpleQueue[Task | None], ended: SimpleQueue[None]) -> None:
    while (task := queue.get()) is not None:
        task.run()
        del task  # or it would keep its owner alive
        ended.put(None)
    queue.put(None)  # for the lane's next thread


def _stop(lanes: dict[str, _Lane], process: int) -> None:
    if process != os.getpid():
        return
    for lane in lanes.values():
        lane.queue.put(None)
    for lane in lanes.values():
        for thread in lane.threads:
            if thread is not threading.current_thread():
                thread.join()
