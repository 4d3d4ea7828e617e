"""The memory that a full pool loses while the mix of lengths shifts."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, field

import numpy as np

import kvcore

LONG_SHARES = {"long": 1.0, "short": 0.0, "mixed": 0.1}
PHASES = ("long", "short", "long", "mixed", "short")


@dataclass
class Phase:
    """The lists have an entry for each step. Memory is in units."""

    name: str
    lost: list[int] = field(default_factory=list)
    """Stranded in slabs that another group cannot have, or beyond the pool's last whole slab."""
    held: list[int] = field(default_factory=list)
    running: list[int] = field(default_factory=list)
    unfilled: float = 0
    """At its end: in held blocks, but not written yet or outside the window."""
    tokens: int = 0
    compactions: int = 0
    copied_blocks: int = 0
    copied_units: int = 0


class Traffic:
    """Continuous batching with an endless queue, so that memory is the only limit.

    A step decodes every running sequence and prefills up to `chunk` tokens. Long prompts have from
    3/4 of `context` up, short ones up to 1/16 of it, and answers from 1/128 to 1/32.

    It compacts when room is short, if the stranded memory would cover the lack and is more than
    the `tolerated` share of the pool.
    """

    def __init__(
        self,
        manager: kvcore.BlockManager,
        context: int,
        chunk: int,
        tolerated: float,
        seed: int = 0,
    ) -> None:
        self.manager, self._step = manager, manager.step()
        self._context, self._chunk, self._tolerated = context, chunk, tolerated
        self._random, self._numbers = np.random.default_rng(seed), itertools.count(1)
        self._ends: dict[kvcore.Sequence, int] = {}  # oldest first
        self._next: int | None = None  # the length of the prompt at the head of the queue

    def run(self, name: str, steps: int) -> Phase:
        manager, phase = self.manager, Phase(name)
        self._next = None
        for _ in range(steps):
            missing = self._decode(phase) or self._prefill(phase, LONG_SHARES[name])
            self._step.commit(np.zeros(len(self._step.seqs), np.int32))
            for seq in [seq for seq, end in self._ends.items() if len(seq) >= end]:
                self._release(seq)
            # Before any compaction, which would hide the peak.
            stats = manager.stats()
            phase.lost.append(stats.stranded + manager.num_blocks - manager.capacity)
            phase.held.append(stats.held)
            phase.running.append(len(self._ends))
            self._compact(phase, missing)
        needed = sum(
            group.size * min(seq.computed, group.window or seq.computed)
            for seq in self._ends
            for group in manager.groups
        )
        phase.unfilled = manager.stats().held - needed / manager.block_size
        manager.check()
        return phase

    def _decode(self, phase: Phase) -> int:
        """Drops the newest sequences until the others have room. Returns what was missing."""
        missing = 0
        while True:
            decoding = [seq for seq in self._ends if seq.pending == 1]
            if not (lack := self._step.add(decoding, 1)):
                phase.tokens += len(decoding)
                return missing
            if not self._compact(phase, lack):
                missing = lack
                self._release(next(reversed(self._ends)))

    def _prefill(self, phase: Phase, long_share: float) -> int:
        budget, waiting = self._chunk, [seq for seq in self._ends if seq.pending > 1]
        while budget:
            if not waiting:
                length = self._next = self._next or self._draw(long_share)
                need = self.manager.footprint(length, min(length, self._chunk))
                if need > self.manager.available:
                    return need - self.manager.available
                waiting, self._next = [self._admit(length)], None
            seq = waiting.pop(0)
            count = min(seq.pending, budget)
            if missing := self._step.add(seq, count):
                return missing
            budget -= count
            phase.tokens += count
        return 0

    def _draw(self, long_share: float) -> int:
        context = self._context
        if self._random.random() < long_share:
            return int(self._random.integers(context * 3 // 4, context - context // 32))
        return int(self._random.integers(2 + context // 512, context // 16))

    def _admit(self, length: int) -> kvcore.Sequence:
        seq = self.manager.admit(np.full(length, next(self._numbers), np.int32))
        answer = self._random.integers(self._context // 128, self._context // 32)
        self._ends[seq] = length + int(answer)
        return seq

    def _release(self, seq: kvcore.Sequence) -> None:
        del self._ends[seq]
        self.manager.release(seq)

    def _compact(self, phase: Phase, missing: int) -> bool:
        """Did it copy anything?"""
        stranded = self.manager.stats().stranded
        if not 0 < missing <= stranded or stranded <= self._tolerated * self.manager.capacity:
            return False
        counts = [len(copies) for copies in self.manager.compact()]
        phase.compactions += 1
        phase.copied_blocks += sum(counts)
        phase.copied_units += sum(
            count * group.size for count, group in zip(counts, self.manager.groups, strict=True)
        )
        return any(counts)
