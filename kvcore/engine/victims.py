"""Who loses blocks when memory is short. A policy ranks running jobs; the lowest go first."""

from __future__ import annotations

from collections.abc import Callable

from kvcore.engine.job import Job

VictimPolicy = Callable[[Job], float | tuple[float, ...]]

VICTIM_POLICIES: dict[str, VictimPolicy] = {
    "newest": lambda job: -job.number,
    "priority": lambda job: (job.priority, -job.number),
    # The shortest context has the least to lose, and each of its tokens attends to least.
    "cheapest": lambda job: (job.seq.computed, -job.number),
}
