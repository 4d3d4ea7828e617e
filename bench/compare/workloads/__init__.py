"""The work that contenders are measured on."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from ..drivers import LARGE_BLOCK_SIZE, Driver
from ..trace import Trace
from . import admit, allocator, decode, floor, memory, scale
from .outcome import Figures


@dataclass(frozen=True)
class Workload:
    run: Callable[[Driver, Trace], Figures]
    needs_trace: bool = False
    # Memory does not vary between runs, but it depends on the heap's history. So it is measured
    # once, in a process that does nothing else.
    timed: bool = True
    rehearsed: bool = True
    requests: int | None = None  # only the trace's first so many


_on_first_requests = partial(Workload, needs_trace=True, requests=2_000)

WORKLOADS = {
    # It comes first, while the process has touched no memory that a manager could reuse.
    "admit-cold": _on_first_requests(admit.from_arrays, rehearsed=False),
    "admit": Workload(admit.from_arrays, needs_trace=True),
    "admit-64": Workload(partial(admit.from_arrays, block_size=LARGE_BLOCK_SIZE), needs_trace=True),
    "admit-list": Workload(admit.from_lists, needs_trace=True),
    "admit-all-on": Workload(admit.with_everything_on, needs_trace=True),
    "floor": Workload(floor.copy_requests, needs_trace=True),
    "admit-window": _on_first_requests(partial(admit.hybrid, "window")),
    "admit-state": _on_first_requests(partial(admit.hybrid, "recurrent")),
    "decode": Workload(decode.decode_batch),
    "decode-window": Workload(partial(decode.decode_batch, second="window")),
    "decode-state": Workload(partial(decode.decode_batch, second="recurrent")),
    "allocator": Workload(allocator.allocate_and_free),
    "deque": Workload(floor.cycle_deque),
    "full-1m": Workload(partial(scale.timed, 1_000_000), rehearsed=False),
    "full-10m": Workload(partial(scale.timed, 10_000_000), rehearsed=False),
    "memory": Workload(memory.filled, timed=False),
    "memory-10m": Workload(partial(memory.filled, blocks=10_000_000), timed=False),
    "memory-churned": Workload(memory.churned, needs_trace=True, timed=False),
    "memory-batched": Workload(memory.batched, timed=False),
}
