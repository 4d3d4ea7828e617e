"""Runs a function in a process of its own, which kills or stops itself at a chosen line."""

import itertools
import multiprocessing
import os
import signal
import sys
import threading
import time
from pathlib import Path

PATIENCE = 120
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["pytest", "kvcore.storage", "kvcore.cluster"])


def traced(files, line, fate, work, *args):
    """Calls `work`, and sends itself `fate` before the `line`-th line that runs in files whose
    names start with one of `files`. Returns how many ran."""
    counter = itertools.count()

    def on_line(frame, event, argument):
        if event == "line" and next(counter) == line:
            os.kill(os.getpid(), fate)
        return on_line

    def on_call(frame, event, argument):
        return on_line if os.path.basename(frame.f_code.co_filename).startswith(files) else None

    before = sys.gettrace()
    sys.settrace(on_call)
    threading.settrace(on_call)
    try:
        work(*args)
    finally:
        sys.settrace(before)
        threading.settrace(before)
    return next(counter)


def count_lines(files, work, *args):
    return traced(files, -1, None, work, *args)


def start(work, *args):
    process = PROCESSES.Process(target=work, args=args, daemon=True)
    process.start()
    return process


def was_killed(process):
    """Waits for its end, which must be clean if it is not SIGKILL."""
    process.join(PATIENCE)
    assert process.exitcode in (0, -signal.SIGKILL)
    return process.exitcode != 0


def wait_until_stopped(process):
    """False if it has ended instead."""
    deadline = time.monotonic() + PATIENCE
    while process.is_alive():
        assert time.monotonic() < deadline
        try:
            if Path(f"/proc/{process.pid}/stat").read_text().rpartition(") ")[2][0] == "T":
                return True
        except (FileNotFoundError, ProcessLookupError):
            pass
        time.sleep(0.001)
    return False
