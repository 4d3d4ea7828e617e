"""Block ids for SGLang's pages, whose own numbers never leave the device."""

from __future__ import annotations

import numpy as np
import torch
from numpy.typing import NDArray

from kvcore import BlockAllocator


class Pages:
    """A table on the device from the index's block ids to the first slot of a page.

    SGLang allocates on the device, and plans a batch while the one before it runs. To read a page's
    number back would wait for that batch. So the index has ids of its own, and data only ever goes
    to the device.
    """

    def __init__(self, count: int, page_size: int, like: torch.Tensor) -> None:
        self.ids = BlockAllocator(count)
        self._size = page_size
        self._first_slots = like.new_zeros(count)
        self._offsets = torch.arange(page_size, device=like.device)

    def assign(self, blocks: NDArray[np.int32], slots: torch.Tensor) -> None:
        """Makes `blocks` stand for the whole pages in `slots`."""
        self._first_slots.index_copy_(0, self._upload(blocks), slots[:: self._size])

    def slots(self, blocks: NDArray[np.int32]) -> torch.Tensor:
        """All the slots of the blocks, as int64."""
        first = self._first_slots.index_select(0, self._upload(blocks))
        return first.long() if self._size == 1 else (first[:, None] + self._offsets).view(-1)

    def remove(self, blocks: NDArray[np.int32]) -> torch.Tensor:
        """Frees the ids, and returns the numbers of their pages."""
        self.ids.free(blocks)
        first = self._first_slots.index_select(0, self._upload(blocks)).long()
        return first if self._size == 1 else first // self._size

    def _upload(self, blocks: NDArray[np.int32]) -> torch.Tensor:
        ids = torch.from_numpy(blocks.astype(np.int64))
        table = self._first_slots
        if table.is_cpu:
            return ids
        return (ids.pin_memory() if table.is_cuda else ids).to(table.device, non_blocking=True)
