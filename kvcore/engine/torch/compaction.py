"""Applies a prune to the pool: the copies, the rotation of keys and the merging of values."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from kvcore.engine.pruning import Compaction
from kvcore.engine.torch.rotation import SlotMover


def compact(pool: Tensor, work: Compaction, move: SlotMover) -> None:
    """It works a layer at a time, to save memory."""

    def tensor(array: Any, dtype: type[np.generic] = np.int64) -> Tensor:
        return torch.from_numpy(np.array(array, dtype)).to(pool.device)

    sources, targets = tensor(work.copies.T)
    weights = np.zeros((0, len(work.evicted))) if work.weights is None else work.weights
    heirs = np.flatnonzero(weights.any(axis=1))
    shares, evicted = tensor(weights[heirs], np.float32), tensor(work.evicted)
    totals = 1 + shares.sum(1)[:, None, None]
    merged = tensor(work.slots[heirs])

    for layer in pool.flatten(2, 3):
        values = layer[1]
        lost = values[evicted].float()  # the copies may overwrite them
        layer[:, targets] = layer[:, sources]
        if len(merged):
            mixed = (values[merged] + torch.tensordot(shares, lost, 1)) / totals
            values[merged] = mixed.to(pool.dtype)
    move(np.stack([work.slots, work.slots, work.shifts], axis=1)[work.shifts != 0])
