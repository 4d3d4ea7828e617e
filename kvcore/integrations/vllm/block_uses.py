"""What vLLM may want to hear of single blocks. Both are off by default."""

from __future__ import annotations

from typing import Any

from kvcore.integrations.vllm.internals import KVCacheBlock
from kvcore.integrations.vllm.tables import NULL_BLOCK


class BlockUses:
    """Lists the blocks that workers must zero, and feeds the sampler of `--kv-cache-metrics`."""

    def __init__(self, zeroes: bool, sampler: Any) -> None:
        self.is_on = zeroes or sampler is not None
        self._zeroes, self._sampler = zeroes, sampler
        self._to_zero: list[int] = []

    def allocated(self, blocks: list[int], is_loaded: bool = False) -> None:
        """Zeroing would race with a load."""
        blocks = [block for block in blocks if block != NULL_BLOCK]
        if not is_loaded:
            self.zero(blocks)
        for block in map(KVCacheBlock, blocks if self._sampler else ()):
            self._sampler.on_block_evicted(block)
            self._sampler.on_block_allocated(block)

    def hit(self, blocks: list[int]) -> None:
        for block in map(KVCacheBlock, blocks if self._sampler else ()):
            self._sampler.on_block_accessed(block)

    def zero(self, blocks: list[int]) -> None:
        if self._zeroes:
            self._to_zero += blocks

    def take_blocks_to_zero(self) -> list[int]:
        blocks, self._to_zero = self._to_zero, []
        return blocks

    def reset(self) -> None:
        if self._sampler:
            self._sampler.reset()
