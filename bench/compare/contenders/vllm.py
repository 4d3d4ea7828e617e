"""vLLM's KVCacheManager and BlockPool, with xxhash, the fastest of its block hashes."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from itertools import count as counter
from time import perf_counter_ns

import torch
from vllm.sampling_params import SamplingParams
from vllm.utils.hashing import get_hash_fn_by_name
from vllm.v1.core import single_type_kv_cache_manager as kinds
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheConfig, KVCacheGroup, MambaSpec
from vllm.v1.request import Request, RequestStatus

from ..drivers import BLOCK_SIZE, CHUNK, MAX_CONTEXT, WINDOW, Second, Tokens, Usage

configured = nullcontext


def _groups(second: Second | None, block_size: int) -> list[KVCacheGroup]:
    spec = AttentionSpec(block_size=block_size, num_kv_heads=1, head_size=1, dtype=torch.float16)
    layers = {"full": kinds.FullAttentionManager.layer_config(spec)}
    if second == "window":
        layers[second] = kinds.SlidingWindowManager.layer_config(spec, sliding_window=WINDOW)
    elif second == "recurrent":
        state = MambaSpec(block_size=block_size, shapes=((1,),), dtypes=(torch.float16,))
        layers[second] = kinds.MambaManager.layer_config(state, enable_prefix_caching=True)
    return [KVCacheGroup.from_layers({name: layer}) for name, layer in layers.items()]


class _Manager:
    def __init__(
        self, blocks: int, block_size: int = BLOCK_SIZE, second: Second | None = None
    ) -> None:
        config = KVCacheConfig(
            num_blocks=blocks + 1,  # vLLM keeps one as its null block
            kv_cache_tensors=[],
            kv_cache_groups=_groups(second, block_size),
            prefix_cache_retention_interval=0 if second else None,  # its engine's default
        )
        self.manager = KVCacheManager(
            config, MAX_CONTEXT, scheduler_block_size=block_size, hash_block_size=block_size
        )
        xxhash = get_hash_fn_by_name("xxhash")
        init_none_hash(xxhash)
        self.hash_blocks = get_request_block_hasher(block_size, xxhash)
        self.sampling = SamplingParams(max_tokens=MAX_CONTEXT)
        self.names = map(str, counter())

    def admit(self, request: Request) -> int:
        self.manager.new_step_starts()
        cached, hit, _ = self.manager.get_computed_blocks(request)
        if self.manager.allocate_slots(request, request.num_tokens - hit, hit, cached) is None:
            raise RuntimeError("vLLM found no room for a prompt")
        return hit

    def usage(self) -> Usage:
        pool = self.manager.block_pool
        cached = sum(block.ref_cnt == 0 and block.block_hash is not None for block in pool.blocks)
        return Usage(pool.get_num_free_blocks() - cached, cached)


class Cache(_Manager):
    hashing_ns = 0

    def prepare(self, prompt: Tokens) -> Request:
        # Given a hasher, the constructor would hash the prompt here, off the clock.
        return Request(next(self.names), prompt, self.sampling, None)

    def serve(self, request: Request) -> int:
        start = perf_counter_ns()
        request.block_hashes.extend(self.hash_blocks(request))
        self.hashing_ns += perf_counter_ns() - start
        hit = self.admit(request)
        self.manager.free(request)
        return hit


class HybridCache(Cache):
    def __init__(self, blocks: int, second: Second) -> None:
        super().__init__(blocks, second=second)

    def admit(self, request: Request) -> int:
        """In chunks. A state is cached only where a chunk ends, so the scheduler ends one where
        the prompt leaves a cached one, and at the last block that a repeat could hit."""
        manager, length = self.manager, request.num_tokens
        manager.new_step_starts()
        cached, hit, request.shared_prefix_boundary = manager.get_computed_blocks(request)
        ends = {*range(hit + CHUNK, length, CHUNK), length}
        if manager.state_checkpoint_alignment:
            ends |= {request.shared_prefix_boundary, (length - 1) // BLOCK_SIZE * BLOCK_SIZE}
        done, found = hit, (hit, cached)
        for end in sorted(end for end in ends if end > hit):
            if manager.allocate_slots(request, end - done, *found) is None:
                raise RuntimeError("vLLM found no room for a prompt")
            request.num_computed_tokens, done, found = end, end, ()
        return hit


class Batch(_Manager):
    def __init__(self, blocks: int, prompts: Sequence[Tokens], second: Second | None) -> None:
        super().__init__(blocks, second=second)
        self.live = [
            Request(name, prompt, self.sampling, None, block_hasher=self.hash_blocks)
            for prompt, name in zip(prompts, self.names, strict=False)
        ]
        for request in self.live:
            self.admit(request)
            request.status = RequestStatus.RUNNING
            request.num_computed_tokens = request.num_tokens

    def prepare(self, tokens: Tokens) -> list[int]:
        return tokens.tolist()

    def decode(self, tokens: list[int]) -> None:
        allocate_slots = self.manager.allocate_slots
        self.manager.new_step_starts()
        for request, token in zip(self.live, tokens, strict=True):
            request.append_output_token_ids(token)
            allocate_slots(request, 1)
            request.num_computed_tokens += 1


class Pool:
    def __init__(self, blocks: int) -> None:
        self.pool = _Manager(blocks).manager.block_pool

    def cycle(self, count: int, rounds: int) -> None:
        allocate, free = self.pool.get_new_blocks, self.pool.free_blocks
        for _ in range(rounds):
            free(allocate(count))

    def take(self, count: int) -> list[int]:
        return [block.block_id for block in self.pool.get_new_blocks(count)]
