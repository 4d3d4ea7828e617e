"""Stands in for a model: each batch takes modelled time and samples tokens given in advance."""

from __future__ import annotations

from collections.abc import Iterator

from kvcore import BlockManager
from kvcore.engine.job import Batch, Job
from kvcore.engine.simulated.clock import Clock
from kvcore.engine.simulated.mesh_roofline import MeshRoofline
from kvcore.engine.simulated.roofline import Roofline
from kvcore.engine.simulated.stack_roofline import StackRoofline
from kvcore.engine.simulated.usage import Usage


class SimulatedRunner:
    """Runs one batch at a time, with no drafts.

    Attributes:
        clock: The mover's, if there is one. Move it forward to wait for an arrival.
        answers: The tokens that each job will sample. Add a job before it runs, and remove it
            when it is done.
        manager: With it, a machine with stacks charges by where the blocks are, and fills `usage`.
    """

    def __init__(
        self, roofline: Roofline, clock: Clock | None = None, manager: BlockManager | None = None
    ) -> None:
        self.roofline, self.manager, self.usage = roofline, manager, Usage()
        self.clock = clock or Clock()
        self.answers: dict[Job, Iterator[int]] = {}

    def run(self, batch: Batch) -> list[list[int]]:
        """Advances the clock past the batch. Returns what `Scheduler.commit` takes."""
        if self.manager is not None and isinstance(self.roofline, StackRoofline | MeshRoofline):
            self.clock.now += self.roofline.batch_seconds(batch, self.manager, self.usage)
        else:
            self.clock.now += self.roofline.step_seconds(batch.step.tables(patch=True))
        answers = self.answers
        return [
            [next(answers[job])] if samples else []
            for job, samples in zip(batch.jobs, batch.samples, strict=True)
        ]
