"""A bounded, paged store for the KV of token prefixes."""

from __future__ import annotations

import threading
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeAlias

import torch

import kvcore

Label: TypeAlias = str | bytes | int | None


class PrefixPool:
    """Keeps one model's KV in `num_blocks` blocks, and evicts the least recently used tails.

    KV goes in and out as a list of `[heads, tokens, head_dim]` tensors: each layer's keys, then its
    values. It is copied both ways, so no block is held between calls. Thread-safe.
    """

    def __init__(self, num_blocks: int, block_size: int = 16) -> None:
        self.manager = kvcore.BlockManager(num_blocks, block_size)
        # `[heads, slots, head_dim]` each. They take after the first KV that is written, because
        # shapes (MLA), dtypes (autocast) and devices (a device map) differ from one to the next.
        self._tensors: list[torch.Tensor] = []
        self._lock = threading.RLock()
        self._weights: Hashable = None
        self._states: dict[Label, Hashable] = {}  # by `adapter`
        self._epoch = 0

    def serve_model(self, weights: Hashable, state: Hashable, adapter: Label) -> int:
        """Forgets all KV if the model's `weights` have changed, or its other `state` has since the
        last call with this `adapter`. Returns a number for `unchanged_since`."""
        with self._lock:
            if self._states and (weights, state) != (
                self._weights,
                self._states.get(adapter, state),
            ):
                self._epoch += 1
                self.manager.reset()
                self._tensors, self._states = [], {}
            self._weights, self._states[adapter] = weights, state
            return self._epoch

    @contextmanager
    def unchanged_since(self, epoch: int) -> Iterator[bool]:
        """Says whether it is still for the same model, and keeps it so meanwhile."""
        with self._lock:
            yield epoch == self._epoch

    def read(
        self, tokens: Sequence[int], *, salt: Label = None, adapter: Label = None
    ) -> list[torch.Tensor]:
        """The KV of the longest cached prefix of `tokens`, or an empty list."""
        size = self.manager.block_size
        with self._lock:
            seq = self._admit(tokens, salt, adapter)
            try:
                if seq.computed == 0:
                    return []
                blocks = torch.tensor(seq.block_table, dtype=torch.int64)
                slots = (blocks[:, None] * size + torch.arange(size)).flatten()
                return [pool.index_select(1, slots.to(pool.device)) for pool in self._tensors]
            finally:
                self.manager.release(seq)

    def write(
        self,
        tokens: Sequence[int],
        states: Sequence[torch.Tensor],
        *,
        salt: Label = None,
        adapter: Label = None,
    ) -> None:
        """Caches the whole blocks of `tokens` that are new, as far as the pool reaches."""
        manager = self.manager
        length = min(len(tokens) // manager.block_size, manager.capacity) * manager.block_size
        with self._lock:
            self._tensors = self._tensors or [self._allocate(state) for state in states]
            seq, step = self._admit(tokens[:length], salt, adapter), manager.step()
            try:
                start = seq.computed
                step.add(seq, length - start)  # always fits: nothing else is held
                slots = torch.tensor(step.tables().slot_mapping)
                for pool, state in zip(self._tensors, states, strict=True):
                    pool.index_copy_(1, slots.to(pool.device), state[:, start:length].detach())
                step.commit()
            except BaseException:
                step.abort()
                raise
            finally:
                manager.release(seq)

    def _admit(self, tokens: Sequence[int], salt: Label, adapter: Label) -> kvcore.Sequence:
        # A hit never covers the last token, so a spare one lets all the real ones hit.
        slots = self.manager.capacity * self.manager.block_size
        return self.manager.admit([*tokens, 0][:slots], salt=salt, adapter=adapter)

    def _allocate(self, like: torch.Tensor) -> torch.Tensor:
        shape = (like.shape[0], self.manager.num_blocks * self.manager.block_size, like.shape[2])
        with torch.inference_mode(False):  # or later calls outside that mode could not write to it
            return torch.empty(shape, dtype=like.dtype, device=like.device)
