"""A tier in shared memory, of which the engines of one machine have one copy between them."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import kvcore
from kvcore.storage.codecs import Codec
from kvcore.storage.device import Device
from kvcore.storage.record import header_size
from kvcore.storage.shared import SharedStore, SharedTier
from kvcore.storage.shm import SharedMemory, segment_bytes
from kvcore.storage.shm_segment import HEADER_BYTES, pool_path

_MARK_BYTES = 128  # a record with a longer scope takes another page


@dataclass(frozen=True)
class SharedMemoryTier(SharedTier):
    """`nbytes` or `blocks` is the size of the whole pool, and the same for all that give one.
    Without either, it joins a pool that exists."""

    pool: str | os.PathLike[str] = "default"
    """Its name among this user's pools, or a path."""
    name: str = field(default="pool", kw_only=True)
    mode: int = field(default=0o600, kw_only=True)
    _page_bytes: int | None = field(default=None, kw_only=True, repr=False)
    """What one record takes, which is known once the tier is opened."""

    def connect(self) -> SharedMemory:
        return SharedMemory(self.pool, self.nbytes, self._page_bytes, mode=self.mode)

    def _address(self) -> str:
        return os.path.abspath(pool_path(self.pool))

    def open(
        self, device: Device, codecs: Sequence[Codec], groups: Sequence[kvcore.Group]
    ) -> SharedStore:
        if self.nbytes is None and self.blocks is None:
            return super().open(device, codecs, groups)
        own = codecs[0]
        record = header_size(own.name, device.shape.block_size) + own.nbytes(device.shape)
        cost = segment_bytes(1, record + _MARK_BYTES) - HEADER_BYTES
        size = self.size({own.name: cost}, [kvcore.Group()], HEADER_BYTES) + HEADER_BYTES
        sized = replace(self, nbytes=size, blocks=None, _page_bytes=record + _MARK_BYTES)
        return SharedTier.open(sized, device, codecs, groups)
