"""SGLang's UnifiedRadixCache on its Rust tree, with its paged allocator."""

from __future__ import annotations

import sys
from array import array
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import MagicMock

import numpy as np
import torch
from transformers.utils import is_torchvision_available

# Importing SGLang reaches torchvision by way of its vision models. Asking transformers first
# makes it remember the real answer instead of finding the stand-in.
if not is_torchvision_available():
    _VISION = ("torchvision", "torchvision.transforms", "torchvision.transforms.functional")
    sys.modules.update({name: MagicMock() for name in _VISION})

from sglang.srt.managers.schedule_batch import Req, ScheduleBatch
from sglang.srt.mem_cache.allocation import alloc_for_decode, alloc_for_extend, alloc_token_slots
from sglang.srt.mem_cache.allocator.paged import PagedTokenToKVPoolAllocator
from sglang.srt.mem_cache.allocator.swa import SWATokenToKVPoolAllocator
from sglang.srt.mem_cache.base_prefix_cache import (
    InsertParams,
    MatchPrefixParams,
    evictable_by_sub_pool,
)
from sglang.srt.mem_cache.cache_init_params import CacheInitParams
from sglang.srt.mem_cache.kv.plan import TREE_TOKEN, TREE_WINDOW, TreeSlot
from sglang.srt.mem_cache.memory_pool import ReqToTokenPool
from sglang.srt.mem_cache.radix_cache import RadixKey
from sglang.srt.mem_cache.static_kv_storage import kv_storage_of
from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool
from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache
from sglang.srt.model_executor.forward_batch_info import ForwardMode
from sglang.srt.runtime_context import get_context
from sglang.srt.sampling.sampling_params import SamplingParams

from ..drivers import BLOCK_SIZE, MAX_CONTEXT, WINDOW, Second, Tokens, Usage

# The width of a decoding request's row of slots. A narrow table is the cheaper one to write to.
DECODE_CONTEXT = 4_096


@contextmanager
def configured() -> Iterator[None]:
    torch.set_num_threads(1)
    with get_context().override_server_args(page_size=BLOCK_SIZE), torch.inference_mode():
        yield


def _token_array(tokens: Tokens) -> array[int]:
    return array("q", tokens.astype(np.int64).tobytes())


def _window_allocator(slots: int) -> SWATokenToKVPoolAllocator:
    """A pool of `slots` for each kind of layer."""
    kv = SWAKVPool(slots, slots, BLOCK_SIZE, torch.float16, 1, 1, [1], [0], "cpu")
    return SWATokenToKVPoolAllocator(
        slots, slots, BLOCK_SIZE, torch.float16, "cpu", kv, need_sort=False
    )


class _Tree:
    def __init__(
        self,
        blocks: int,
        block_size: int = BLOCK_SIZE,
        second: Second | None = None,
        rows: int = 1,
        context: int = MAX_CONTEXT,
    ) -> None:
        if block_size != BLOCK_SIZE:
            raise ValueError(f"SGLang is configured for pages of {BLOCK_SIZE} tokens")
        self.rows = ReqToTokenPool(rows, context, "cpu", enable_memory_saver=False)
        self.has_window = second == "window"
        components = [TreeSlot(component="FULL", family=TREE_TOKEN)]
        if self.has_window:
            self.allocator = _window_allocator(blocks // 2 * BLOCK_SIZE)
            kv_storage_of(self.rows, self.allocator).bind_window_retention(WINDOW, None)
            components.append(TreeSlot(component="SWA", family=TREE_WINDOW, window=WINDOW))
        else:
            self.allocator = PagedTokenToKVPoolAllocator(
                blocks * BLOCK_SIZE, BLOCK_SIZE, torch.float16, "cpu", kvcache=None, need_sort=False
            )
        self.tree = UnifiedRadixCache(
            CacheInitParams(
                disable=False,
                page_size=BLOCK_SIZE,
                req_to_token_pool=self.rows,
                token_to_kv_pool_allocator=self.allocator,
                tree_slots=tuple(components),
                sliding_window_size=WINDOW if self.has_window else None,
            )
        )
        core = type(self.tree.tree_core).__name__
        if core != "RustUnifiedTreeCore":
            raise RuntimeError(f"SGLang chose {core}, but the comparison is with its Rust tree")

    def usage(self) -> Usage:
        allocator, tree = self.allocator, self.tree
        if self.has_window:
            free = allocator.full_available_size() + allocator.swa_available_size()
            cached = sum(evictable_by_sub_pool(tree).values())
        else:
            free, cached = allocator.available_size(), tree.evictable_size()
        return Usage(free // BLOCK_SIZE, cached // BLOCK_SIZE)


class Cache(_Tree):
    """The tree and the allocator alone.

    SGLang's scheduler also builds a Req and writes a row of slots, with a kernel that is slow
    without a GPU. Leaving both out gives the least that these classes can cost.
    """

    hashing_ns = 0

    def prepare(self, prompt: Tokens) -> array[int]:
        return _token_array(prompt)

    def serve(self, request: array[int]) -> int:
        tree, length = self.tree, len(request)
        match = tree.match_prefix(MatchPrefixParams(key=RadixKey(request, limit=length - 1)))
        hit, node = match.device_prefix_len, match.last_device_node
        lock = tree.lock(node)

        shared = tree.path_device_indices(node)
        fresh = self.allocate(length + -length % BLOCK_SIZE - hit)
        slots = torch.cat((shared, fresh))

        full = length - length % BLOCK_SIZE
        key = RadixKey(request, limit=full)
        tree.insert(InsertParams(key=key, value=slots[:full], prev_prefix_len=hit))
        self.allocator.free_segment(slots[full:], start_pos=full)
        tree.unlock(lock)
        return hit

    def allocate(self, count: int) -> torch.Tensor:
        return alloc_token_slots(self.tree, count)


class HybridCache(Cache):
    """With a window, in the cheapest way.

    The prompt is one chunk, and its window slots all stay until its others are evicted. SGLang's
    scheduler frees most of them sooner, which lets a user give full attention more of the memory.
    So the hits here are not the most that it can have.
    """

    def __init__(self, blocks: int, second: Second) -> None:
        super().__init__(blocks, second=second)

    def allocate(self, count: int) -> torch.Tensor:
        # What its alloc_extend does, without the kernels that are slow on a CPU.
        allocator = self.allocator
        allocator.evict_to_free_tokens(self.tree, count)
        slots = allocator.full_attn_allocator.alloc(count)
        allocator.set_full_to_swa_mapping(slots, allocator.swa_attn_allocator.alloc(count))
        return slots


class Batch(_Tree):
    """The calls of SGLang's scheduler, on a batch with only the fields that allocation reads."""

    def __init__(self, blocks: int, prompts: Sequence[Tokens], second: Second | None) -> None:
        super().__init__(blocks, BLOCK_SIZE, second, len(prompts), DECODE_CONTEXT)
        sampling = SamplingParams(max_new_tokens=DECODE_CONTEXT)
        self.live = [Req(str(i), "", _token_array(p), sampling) for i, p in enumerate(prompts)]
        for request in self.live:
            request.init_next_round_input(self.tree)
            request.lock = self.tree.lock(request.last_node)

        lengths = torch.tensor([len(prompt) for prompt in prompts])
        batch = self.batch = ScheduleBatch(
            reqs=self.live,
            device="cpu",
            forward_mode=ForwardMode.EXTEND,
            model_config=SimpleNamespace(is_encoder_decoder=False),
            req_to_token_pool=self.rows,
            token_to_kv_pool_allocator=self.allocator,
            tree_cache=self.tree,
        )
        batch.seq_lens, batch.seq_lens_cpu = lengths, lengths.clone()
        batch.prefix_lens = [request.prefix_len for request in self.live]
        batch.extend_lens = (lengths - torch.tensor(batch.prefix_lens)).tolist()
        batch.extend_num_tokens = sum(batch.extend_lens)
        _, batch.req_pool_indices, batch.req_pool_indices_cpu = alloc_for_extend(batch)
        for request in self.live:
            self.tree.checkpoint(request, up_to=len(request.origin_input_ids))
            request.decode_batch_idx = 1  # no window slides before its first step has ended
        batch.forward_mode = ForwardMode.DECODE

    def prepare(self, tokens: Tokens) -> list[int]:
        return tokens.tolist()

    def decode(self, tokens: list[int]) -> None:
        batch = self.batch
        for request, token in zip(self.live, tokens, strict=True):
            request.output_ids.append(token)
        alloc_for_decode(batch, 1)
        batch.seq_lens += 1
        batch.seq_lens_cpu += 1
