"""kvcore, through its public Python API."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import kvcore
from kvcore.engine import InstantMover

from ..drivers import BLOCK_SIZE, CHUNK, WINDOW, Second, Tokens, Usage

configured = nullcontext


def _groups(second: Second | None) -> list[kvcore.Group]:
    if second is None:
        return [kvcore.Group()]
    return [kvcore.Group(), kvcore.Group(second, window=WINDOW if second == "window" else None)]


class _Manager:
    hashing_ns = 0

    def __init__(self, blocks: int, block_size: int = BLOCK_SIZE, **options: Any) -> None:
        self.manager = kvcore.BlockManager(blocks, block_size, **options)
        self.step = self.manager.step()

    def prepare(self, tokens: Tokens) -> Tokens:
        return tokens

    def usage(self) -> Usage:
        self.manager.check()
        stats = self.manager.stats()
        return Usage(stats.free, stats.cached)


class Cache(_Manager):
    def serve(self, request: Tokens | list[int]) -> int:
        manager, step = self.manager, self.step
        seq = manager.admit(request)
        hit = seq.computed
        if step.add(seq, seq.pending):
            raise RuntimeError("kvcore found no room for a prompt")
        step.commit()
        manager.release(seq)
        return hit

    def serve_together(self, prompts: Sequence[Tokens]) -> None:
        """As an engine would: all are live at once, and each samples a token."""
        seqs = [self.manager.admit(prompt) for prompt in prompts]
        if self.step.add(seqs, [seq.pending for seq in seqs]):
            raise RuntimeError("kvcore found no room for the batch")
        self.step.commit([0] * len(seqs))
        for seq in seqs:
            self.manager.release(seq)


class TieredCache(_Manager):
    """With two lower tiers, events and `adaptive`. It ends every transfer, and moves no byte."""

    def __init__(self, blocks: int) -> None:
        tiers = [kvcore.Tier("host", 2 * blocks), kvcore.Tier("disk", 5 * blocks)]
        super().__init__(blocks, tiers=tiers, events=blocks, eviction="adaptive")
        self.mover = InstantMover(self.manager)

    def serve(self, request: Tokens) -> int:
        manager, step = self.manager, self.step
        seq = manager.admit(request)
        missing = manager.load(seq)
        self.mover.advance()
        hit = seq.computed
        if missing or step.add(seq, seq.pending):
            raise RuntimeError("kvcore found no room for a prompt")
        self.mover.advance()
        step.commit()
        manager.release(seq)
        if (events := manager.events()) and events[0].kind == "overflow":
            raise RuntimeError("kvcore lost events")
        return hit


class HybridCache(_Manager):
    def __init__(self, blocks: int, second: Second) -> None:
        super().__init__(blocks, groups=_groups(second))

    def serve(self, request: Tokens) -> int:
        manager, step = self.manager, self.step
        seq = manager.admit(request)
        hit = seq.computed
        while pending := seq.pending:
            if step.add(seq, min(pending, CHUNK)):
                raise RuntimeError("kvcore found no room for a prompt")
            step.commit()
        manager.release(seq)
        return hit


class Batch(_Manager):
    def __init__(self, blocks: int, prompts: Sequence[Tokens], second: Second | None) -> None:
        super().__init__(blocks, groups=_groups(second))
        self.groups = tuple(range(len(self.manager.groups)))
        self.live = [self.manager.admit(prompt) for prompt in prompts]
        if self.step.add(self.live, [seq.pending for seq in self.live]):
            raise RuntimeError("kvcore found no room for the batch")
        self.step.commit([0] * len(self.live))

    def decode(self, tokens: Tokens) -> None:
        step = self.step
        if step.add(self.live, 1):
            raise RuntimeError("kvcore found no room for a decode step")
        for group in self.groups:
            tables = step.tables(group=group, patch=True)
            # Fetched as an attention kernel would, so that no lazily made table escapes the clock.
            _ = tables.block_table, tables.slot_mapping, tables.seq_lens
        step.commit(tokens)


class Pool:
    def __init__(self, blocks: int) -> None:
        self.allocator = kvcore.BlockAllocator(blocks)

    def cycle(self, count: int, rounds: int) -> None:
        allocate_one, allocate = self.allocator.allocate_one, self.allocator.allocate
        free = self.allocator.free
        if count == 1:
            for _ in range(rounds):
                free(allocate_one())
        else:
            for _ in range(rounds):
                free(allocate(count))

    def take(self, count: int) -> list[int]:
        ids = self.allocator.allocate(count)
        return [] if ids is None else ids.tolist()
