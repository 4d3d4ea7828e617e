"""Reads a trace of any format."""

from __future__ import annotations

import os
from dataclasses import replace
from itertools import chain, compress, pairwise

from kvcore.replay.request import Request, Trace
from kvcore.replay.traces.errors import TraceError
from kvcore.replay.traces.formats import recognise
from kvcore.replay.traces.layout import find_rows
from kvcore.replay.traces.text import Lines, open_lines
from kvcore.replay.traces.timeline import NANOSECONDS, Timeline


def read_trace(path: str | os.PathLike[str]) -> Trace:
    """Reads and checks a whole trace, from standard input if `path` is "-".

    The format and gzip are recognised by content. Requests come in order of
    arrival, and in the file's order where their timestamps are equal.

    Raises:
        TraceError: The file cannot be read, has a bad row or has no request.
    """
    with open_lines(path) as (lines, name):
        return _read(lines, name)


def _read(lines: Lines, name: str) -> Trace:
    notes: list[str] = []
    rows = find_rows(lines, notes)
    first = next(rows, None)
    if first is None:
        raise TraceError("the file has no requests")

    format_, timeline = recognise(first), Timeline()
    requests: list[Request] = []
    succeeded: list[bool] = []
    for row in chain([first], rows):
        request = format_.read(row)
        timeline.add(row)
        succeeded.append(request is not None)
        if request is not None:
            requests.append(request)
    if not requests:
        raise TraceError("every request in the file failed: each has 0 response tokens")
    if failed := succeeded.count(False):
        notes.append(f"skipped failed requests, which have 0 response tokens: {failed:,}")

    requests = format_.finish(requests)
    times = list(compress(timeline.nanoseconds(format_.time_unit), succeeded))
    if any(later < earlier for earlier, later in pairwise(times)) and len(set(times)) < len(times):
        notes.append("rows were out of order; those with equal timestamps keep the file's order")
    order = sorted(range(len(times)), key=times.__getitem__)
    start = times[order[0]]
    requests = [replace(requests[i], arrival=(times[i] - start) / NANOSECONDS) for i in order]
    return Trace(name, format_.name, requests, failed, notes)
