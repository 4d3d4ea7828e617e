"""The work that contenders are measured on."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from ..drivers import Driver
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
    repeats_itself: bool = False  # and so needs no rehearsal


WORKLOADS = {
    "admit": Workload(admit.from_arrays, needs_trace=True),
    "admit-list": Workload(admit.from_lists, needs_trace=True),
    "admit-all-on": Workload(admit.with_everything_on, needs_trace=True),
    "floor": Workload(floor.copy_requests, needs_trace=True),
    "decode": Workload(decode.decode_batch),
    "allocator": Workload(allocator.allocate_and_free),
    "full-1m": Workload(partial(scale.timed, 1_000_000), repeats_itself=True),
    "full-10m": Workload(partial(scale.timed, 10_000_000), repeats_itself=True),
    "memory": Workload(memory.filled, timed=False),
    "memory-10m": Workload(partial(memory.filled, blocks=10_000_000), timed=False),
    "memory-churned": Workload(memory.churned, needs_trace=True, timed=False),
    "memory-batched": Workload(memory.batched, timed=False),
}
