"""Raises an exception before each line in turn of the code under test, as Ctrl-C can."""

import faulthandler
import gc
import sys
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import kvcore

PACKAGE = Path(kvcore.__file__).parent
PATIENCE = 120


class Interrupt(BaseException):
    pass


@contextmanager
def tracing(folders, on_line):
    """Calls `on_line(place)` before this thread's lines in these files or folders of kvcore."""
    prefixes = tuple(str(PACKAGE / each) for each in folders)

    def trace(frame, event, argument):
        if event == "line":
            on_line((frame.f_code.co_filename, frame.f_lineno))
        return trace

    before = sys.gettrace()
    gc.disable()  # a finalizer would swallow the exception
    sys.settrace(lambda frame, *_: trace if frame.f_code.co_filename.startswith(prefixes) else None)
    try:
        yield
    finally:
        sys.settrace(before)
        gc.enable()


@contextmanager
def interrupting(folders, place, visit):
    """Raises `Interrupt` when that line is reached for that time, and swallows it."""
    visits = 0

    def on_line(here):
        nonlocal visits
        visits += here == place
        if here == place and visits == visit:
            raise Interrupt

    try:
        with tracing(folders, on_line):
            yield
    except Interrupt:
        pass


def at_each_line(folders, trial, visits=(0, 0.5, 1)):
    """Calls `trial(hazard)`, which does its work in `with hazard:`, for each line that this work
    runs: at its first visit, a middle one and its last. Returns the trials' results, counted.

    A trial that hangs ends the process, with every thread's traceback.
    """
    seen, results = Counter(), Counter()
    trial(tracing(folders, lambda place: seen.update([place])))
    try:
        for place, count in sorted(seen.items()):
            for visit in {1 + int(share * (count - 1)) for share in visits}:
                faulthandler.dump_traceback_later(PATIENCE, exit=True, file=sys.__stderr__)
                try:
                    results[trial(interrupting(folders, place, visit))] += 1
                except BaseException as error:
                    error.__notes__ = [f"interrupted at {place}, visit {visit}"]
                    raise
    finally:
        faulthandler.cancel_dump_traceback_later()
    return results
