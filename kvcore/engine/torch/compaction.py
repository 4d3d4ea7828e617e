"""Applies a prune to the pool: the copies, the rotation of keys and the merging of values."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from kvcore.engine.pruning import Compaction
from kvcore.engine.torch.attention import to_device
from kvcore.engine.torch.rotation import SlotMover


def compact(pool: Tensor, work: Compaction, move: SlotMover) -> None:
    """It works a layer at a time, to save memory."""
    sources, targets = to_device(work.copies.T, pool.device)
    weights = np.zeros((0, len(work.evicted))) if work.weights is None else work.weights
    heirs = np.flatnonzero(weights.any(axis=1))
    shares = torch.from_numpy(weights[heirs].astype(np.float32)).to(pool.device)
    totals = 1 + shares.sum(1)[:, None, None]
    merged, evicted = (to_device(x, pool.device) for x in (work.slots[heirs], work.evicted))

    for layer in pool.flatten(2, 3):
        values = layer[1]
        lost = values[evicted].float()  # the copies may overwrite them
        layer[:, targets] = layer[:, sources]
        if len(merged):
            mixed = (values[merged] + torch.tensordot(shares, lost, 1)) / totals
            values[merged] = mixed.to(pool.dtype)
    move(np.stack([work.slots, work.slots, work.shifts], axis=1)[work.shifts != 0])
