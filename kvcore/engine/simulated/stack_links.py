"""The ways between the layers of a memory stack, and between stacks."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

import kvcore
from kvcore.engine.simulated.device import StackedDevice
from kvcore.engine.simulated.links import Link, Links
from kvcore.engine.simulated.model_shape import ModelShape
from kvcore.policy import Costs

DENSE = "dense"
"""The tier in memory that does not compute. The compute layers are the manager's pool."""


class StackLinks(Links):
    """A block that stays in its stack takes that stack's DMA. Any other goes through the GPU."""

    def __init__(
        self,
        manager: kvcore.BlockManager,
        model: ModelShape,
        device: StackedDevice,
        kv_bytes: int,
        token_seconds: float,
    ) -> None:
        super().__init__(manager, model, device, kv_bytes, token_seconds)
        self._device = device
        self._sizes = {name: tier.capacity for name, tier in manager.stats().tiers.items()}
        self._copies = kv_bytes / model.kv_bytes_per_token
        lanes = device.devices / self._copies * 1e9 * device.bandwidth_efficiency
        latency = device.stack_latency_us / 1e6
        self._to_gpu = [Link(lanes * device.stack_gb_per_s, latency) for _ in range(device.stacks)]
        self._dma = []
        if device.dma_gb_per_s is not None:
            self._dma = [Link(lanes * device.dma_gb_per_s, latency) for _ in self._to_gpu]
        self.by_name = {f"stack_{i}_dma": link for i, link in enumerate(self._dma)}
        self.by_name |= {f"stack_{i}_link": link for i, link in enumerate(self._to_gpu)}

    def carry(self, transfer: kvcore.Transfer, now: float) -> float:
        if transfer.target is None:
            return now
        stacks = self._device.stacks
        sources = self._stacks(transfer.source, transfer.source_blocks)
        targets = self._stacks(transfer.target, transfer.target_blocks)
        read, written = (
            self._unit_bytes[codec] for codec in (transfer.source_codec, transfer.target_codec)
        )
        counts, end = np.bincount(sources * stacks + targets), now
        for pair in np.flatnonzero(counts).tolist():
            (source, target), blocks = divmod(pair, stacks), int(counts[pair])
            if source == target and self._dma:  # down to the base die, and up again
                hops = [(self._dma[source], read + written)]
            else:  # a codec runs in the compute layers' stack, so the smaller form crosses
                hops = [(self._to_gpu[stack], min(read, written)) for stack in (source, target)]
            end = max(end, *(link.carry(blocks * size, now) for link, size in hops))
        return end

    def costs(self) -> Costs:
        """Of a load within a stack, where the hardware has one."""
        load, link = {}, (self._dma or self._to_gpu)[0]
        for tier in self._tiers:
            size = self._unit_bytes[next(iter(tier.codecs))]
            size += self._unit_bytes["none"] if self._dma else 0
            load[tier.name] = size / link.bytes_per_s / self._block_size
        return Costs(self._compute, load, dict.fromkeys(load, link.latency_s))

    def energy_j(self) -> dict[str, float]:
        picojoules = sum(link.carried for link in self._dma) * self._device.dma_pj_per_bit
        picojoules += sum(link.carried for link in self._to_gpu) * self._device.gpu_pj_per_bit
        return {"transfers": picojoules * 8e-12 * self._copies}

    def _stacks(self, tier: str, blocks: NDArray[np.int32]) -> NDArray[np.int64]:
        """The stacks that compute come first, and the plain ones after them."""
        device, first, count = self._device, 0, self._device.compute_stacks
        if tier == DENSE and device.plain_stacks:
            first, count = device.compute_stacks, device.plain_stacks
        return first + blocks.astype(np.int64) * count // self._sizes[tier]
