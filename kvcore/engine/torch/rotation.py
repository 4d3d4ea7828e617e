"""Moves slots within the pool, and rotates their keys to their new positions."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvcore.engine.torch.attention import to_device
from kvcore.engine.torch.models import ModelError
from kvcore.storage import Pool, Rope, move_slots
from kvcore.storage.layout import DTYPES


class SlotMover:
    """Takes moves as `move_slots` does, and uses that kernel wherever it can reach the pool."""

    def __init__(self, pool: Tensor, rope: Rope | None) -> None:
        self._pool, self._rope = pool, rope

    def __call__(self, moves: Any) -> None:
        if len(moves) == 0:
            return
        rows = np.asarray(moves, np.int64)
        rows = rows[rows[:, 0] >= 0]
        if len(rows) == 0:
            return
        if self._rope is None:
            raise ModelError("this model's keys cannot be moved; compute its documents in place")
        if self._host is None:
            move_with_torch(self._pool, rows, self._rope)
        else:
            move_slots(self._host, rows, self._rope)

    @cached_property
    def _host(self) -> Pool | None:
        has_kernel = self._pool.is_cpu and str(self._pool.dtype).removeprefix("torch.") in DTYPES
        return Pool(self._pool) if has_kernel else None


def move_with_torch(pool: Tensor, moves: NDArray[np.int64], rope: Rope) -> None:
    """Without padding. It works a layer at a time, to save memory."""
    sources, targets = to_device(moves[:, :2].T, pool.device)
    shifts, which = np.unique(moves[:, 2], return_inverse=True)
    angles = shifts[:, None, None] * np.array(rope.frequencies)
    exact = torch.promote_types(pool.dtype, torch.float32)
    turns = torch.from_numpy(np.stack([np.cos(angles), np.sin(angles)])).to(pool.device, exact)
    cos, sin = turns[:, to_device(which, pool.device)]
    pairs = len(rope.frequencies)
    first, second = slice(pairs), slice(pairs, 2 * pairs)
    if rope.interleaved:
        first, second = slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)
    for keys, values in pool.flatten(2, 3):
        moved = keys.index_select(0, sources)
        x, y = moved[..., first].to(exact), moved[..., second].to(exact)
        moved[..., first], moved[..., second] = x * cos - y * sin, y * cos + x * sin
        keys.index_copy_(0, targets, moved)
        values.index_copy_(0, targets, values.index_select(0, sources))
