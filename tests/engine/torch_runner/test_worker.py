"""A `WorkerRunner` is right or raises `StateError`, after an interruption and after a fork."""

import itertools
import multiprocessing
import os
import subprocess
import sys
import threading
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np
import pytest

import kvcore
from kvcore.engine.torch import WorkerRunner, worker


class Echo:
    """Stands in for the worker's process, which takes seconds to start."""

    pid = None

    def __init__(self, target, args, daemon):
        self.pipe, self.ended = args[0], False
        self.thread = threading.Thread(target=self.serve, daemon=True)
        self.made.append(self)

    def start(self):
        self.pipe, self.pid = Connection(os.dup(self.pipe.fileno())), 1
        self.thread.start()

    def serve(self):
        with self.pipe, suppress(EOFError, OSError):
            self.pipe.recv()
            self.pipe.send((None, None, None))
            while True:
                self.pipe.send(np.array(self.pipe.recv()[1]))

    def kill(self):
        self.ended = True

    def join(self):
        pass


def interrupted(line, work):
    """Raises before the `line`-th line that runs in the worker's file or the pipe's."""
    counter = itertools.count()
    pipe = multiprocessing.connection.__file__

    def on_line(frame, event, argument):
        if event == "line" and next(counter) == line:
            raise KeyboardInterrupt
        return on_line

    def on_call(frame, event, argument):
        # No signal is handled between the lines of the pipe's own `close`.
        closes = frame.f_code.co_filename == pipe and frame.f_code.co_name in ("close", "__del__")
        return (
            on_line if frame.f_code.co_filename in (worker.__file__, pipe) and not closes else None
        )

    before = sys.gettrace()
    sys.settrace(on_call)
    try:
        work()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(before)
    return False


def test_after_ctrl_c_at_any_line_no_reply_is_taken_for_another(monkeypatch):
    monkeypatch.setattr(multiprocessing.get_context("spawn"), "Process", Echo)
    outcomes = set()
    for line in itertools.count():
        monkeypatch.setattr(Echo, "made", [], raising=False)
        made = []

        def work(made=made):
            made.append(WorkerRunner(int, 4))
            made[0].forward([1])
            made[0].close()

        if not interrupted(line, work):
            break
        for runner in made:
            try:
                assert runner.forward([2]).tolist() == [2]
                outcomes.add("right")
            except kvcore.StateError:
                outcomes.add("refused")
            runner.close()
        assert all(process.ended for process in Echo.made if process.pid)
    assert outcomes == {"right", "refused"}


FORK = """
import os, sys
import kvcore
from kvcore.engine.torch import Decoding, Engine, WorkerRunner
from watched_engine import plain, tiny

with WorkerRunner(tiny, 8, 4) as runner:
    if (pid := os.fork()) == 0:
        try:
            runner.repack([])
        except kvcore.StateError as error:
            sys.exit("after a fork" not in str(error))  # closes the runner, and runs atexit
        sys.exit(1)
    assert os.waitpid(pid, 0)[1] == 0
    [request] = Engine(runner).generate([[1, 2, 3]], Decoding(max_tokens=3))
    assert request.answers == plain(tiny(), [1, 2, 3], 3)
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs fork")
def test_a_forked_child_is_refused_and_leaves_the_worker_to_its_parent():
    done = subprocess.run(
        [sys.executable, "-c", FORK], cwd=Path(__file__).parent, text=True, capture_output=True
    )
    assert done.returncode == 0, done.stderr
