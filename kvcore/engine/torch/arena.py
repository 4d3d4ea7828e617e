"""The one tensor that holds the blocks of all of a model's layer groups."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kvcore.engine.groups import LayerGroups
from kvcore.errors import ArgumentError


class Arena:
    """`tensor` is `[layers of a unit, 2, units, block_size, kv_heads, head_dim]`.

    If all the layers have full attention, it lies in memory in that order. Otherwise each unit is
    contiguous, so that a group of any size can see the arena as an array of its own blocks.
    """

    def __init__(self, layout: LayerGroups, num_blocks: int, dtype: Any, device: Any) -> None:
        if num_blocks < layout.slab_size:
            raise ArgumentError(
                f"num_blocks is {num_blocks} but this model's layer groups take the pool in slabs "
                f"of {layout.slab_size}; use more blocks"
            )
        self._layout, dims = layout, layout.unit.dims
        by_layer = [group.kind for group in layout.groups] == ["full"]
        shape = (*dims[:2], num_blocks, *dims[2:]) if by_layer else (num_blocks, *dims)
        try:
            memory = torch.empty(shape, dtype=dtype, device=device)
        except RuntimeError as error:
            raise ArgumentError(
                f"a pool of {num_blocks} blocks takes "
                f"{num_blocks * layout.unit.nbytes / 2**30:,.1f} GiB, which {device} does not "
                "have; use fewer blocks"
            ) from error
        self.tensor = memory if by_layer else memory.movedim(0, 2)

    def kv(self, group: int) -> Tensor:
        """An attention group's view: `[layers, 2, blocks, block_size, kv_heads, head_dim]`."""
        return self._blocks(group).flatten(1, 2).movedim(0, 2)

    def states(self, group: int) -> dict[str, Tensor]:
        """A recurrent group's views, by the name of the part: `[blocks, layers, ...]`."""
        raw = self._blocks(group).flatten(1).view(torch.uint8)
        return {
            part.name: raw[:, part.offset : part.offset + part.nbytes]
            .view(getattr(torch, part.dtype))
            .view(-1, *part.shape)
            for part in self._layout.state
        }

    def copy(self, by_group: Sequence[Any]) -> None:
        """Takes each group's `(source, target)` blocks, padded with -1.

        It reads all before it writes any: one group's target may be another's source.
        """
        moves = []
        for group, copies in enumerate(by_group):
            pairs = np.array(copies, np.int64)
            sources, targets = torch.from_numpy(pairs[pairs[:, 0] >= 0].T).to(self.tensor.device)
            if len(sources):
                blocks = self._blocks(group)
                moves.append((blocks, targets, blocks[sources]))
        for blocks, targets, data in moves:
            blocks[targets] = data

    def _blocks(self, group: int) -> Tensor:
        """`[blocks, units of a block, layers of a unit, 2, block_size, kv_heads, head_dim]`."""
        size, units = self._layout.groups[group].size, self.tensor.movedim(2, 0)
        return units[: len(units) - len(units) % size].view(-1, size, *units.shape[1:])
