"""A model-free worker for SGLang's real scheduler, which reads back every slot in every step.

A slot's value is made from the request's scope and its whole prefix, and so is the next token.
"""

import dataclasses
import hashlib
import os
import random
from array import array

import numpy as np

from bench.engines.sglang_scheduler import Engine, message

# isort: split
import torch
from sglang.srt.managers import scheduler
from sglang.srt.managers.io_struct import AbortReq, FlushCacheReqInput
from sglang.srt.managers.req_types import MultimodalDataItem, MultimodalInputs
from sglang.srt.mem_cache import kv_cache_builder
from sglang.srt.mem_cache.base_prefix_cache import MatchPrefixParams
from sglang.srt.mem_cache.radix_cache import RadixKey
from sglang.srt.multimodal.modality import Modality

POOL = 1536


def number(*parts):
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:7], "big")


@dataclasses.dataclass
class Prompt:
    """`content` has a token id, or an image's name, for each position."""

    content: list
    new_tokens: int
    fields: dict

    def __post_init__(self):
        scope = [self.fields.get(name) for name in ("cache_salt", "lora_id")]
        self.values, self.answer = [number(scope)], []
        for each in self.content:
            self.values.append(number(self.values[-1], each))
        for _ in range(self.new_tokens + 2):  # the overlap loop computes beyond the end
            self.answer.append(1 + self.values[-1] % 5)
            self.values.append(number(self.values[-1], self.answer[-1]))
        self.values = np.array(self.values[1:])

    def message(self, name):
        ids, items = list(self.content), []
        for start, each in enumerate(self.content):
            if isinstance(ids[start], str):
                end = start + IMAGES[each]
                item = MultimodalDataItem(
                    modality=Modality.IMAGE, feature=torch.zeros(1), offsets=[(start, end - 1)]
                )
                item.set_identity(hashlib.sha256(each.encode()).digest())
                item.set_pad_value()
                ids[start:end] = item.padding_sequence(end - start)
                items.append(item)
        images = MultimodalInputs(mm_items=items, padded_input_ids=ids, causal_media_prefix=True)
        plain = [7 if isinstance(each, str) else each for each in self.content]
        fields = self.fields | ({"mm_inputs": images} if items else {})
        return message(name, plain, self.new_tokens, **fields)


IMAGES = {"cat": 37, "dog": 37, "dot": 3}  # their tokens


def conversations(count, seed):
    """Prompts that repeat, continue and part from earlier ones, also under other scopes."""
    draw = random.Random(seed)
    prompts = []
    for _ in range(count):
        content, fields = [], {}
        if prompts and draw.random() < 0.8:
            earlier = draw.choice(prompts[-12:])
            content = earlier.content + earlier.answer[: earlier.new_tokens]
            fields = dict(earlier.fields)
            end = draw.choice([len(content), len(earlier.content), draw.randrange(len(content))])
            while end > 220 or (end < len(content) and isinstance(content[end], str) and end > 0):
                end -= 1
            content = content[:end]
            if draw.random() < 0.15:
                content = [{"cat": "dog", "dog": "cat"}.get(each, each) for each in content]
        if draw.random() < 0.25:
            fields[draw.choice(["cache_salt", "lora_id"])] = draw.choice([None, "a", "b"])
        if draw.random() < 0.25:
            image = draw.choice(list(IMAGES))
            content += [image] * IMAGES[image]
        content += draw.choices([1, 2], k=draw.choice([0, 1, 9, 60]) if content else 40)
        fields |= {"ignore_eos": draw.random() < 0.5, "priority": draw.choice([None, -80, 1, 200])}
        prompts.append(Prompt(content, draw.choice([1, 4, 20, 70]), fields))
    return prompts


class Worker:
    def __init__(self, flags, **cache_parameters):
        """`cache_parameters` are what SGLang would tell its cache of a model that we lack."""
        os.environ["SGLANG_ENABLE_STRICT_MEM_CHECK_DURING_BUSY"] = "1"
        plain = kv_cache_builder.CacheInitParams
        kv_cache_builder.CacheInitParams = lambda **given: plain(**given | cache_parameters)
        self.looks_ahead = int(cache_parameters.get("is_eagle", False))
        self.engine = Engine(
            ["--max-total-tokens", POOL, "--max-running-requests", 16, *flags], self.forward
        )
        self.scheduler = self.engine.scheduler
        self.slots = np.zeros(2 * POOL, np.int64)
        self.prompts, self.wrong_rows, self.chunks = {}, 0, 0

    def forward(self, batch):
        table = batch.req_to_token_pool.req_to_token.numpy()
        ends = batch.seq_lens.tolist()
        counts = batch.extend_lens if batch.forward_mode.is_extend() else [1] * len(ends)
        prompts = [self.prompts[req.rid] for req in batch.reqs]
        expected = [
            p.values[self.looks_ahead :][:end] for p, end in zip(prompts, ends, strict=True)
        ]
        self.slots[batch.out_cache_loc.numpy()] = np.concatenate(
            [values[-count:] for values, count in zip(expected, counts, strict=True)]
        )
        for row, values in zip(batch.req_pool_indices.tolist(), expected, strict=True):
            self.wrong_rows += not np.array_equal(self.slots[table[row, : len(values)]], values)
        self.chunks += sum(end < len(p.content) for p, end in zip(prompts, ends, strict=True))
        if index := getattr(self.scheduler.tree_cache, "index", None):
            index.check()
        return [1 + int(p.values[end - 1]) % 5 for p, end in zip(prompts, ends, strict=True)]

    def serve(self, prompts, at_once, aborts=False):
        def messages():
            for prompt in prompts:
                name = f"{len(self.prompts):05}"
                self.prompts[name] = prompt
                yield prompt.message(name)
                if aborts and len(self.prompts) % 7 == 0:
                    yield AbortReq(rid=f"{len(self.prompts) - 4:05}")

        served = self.engine.serve(messages(), at_once)
        for name, output in served.outputs.items():
            prompt = self.prompts[name]
            assert output == prompt.answer[: len(output) if aborts else prompt.new_tokens]
        assert aborts or (len(served.outputs), served.aborted) == (len(prompts), 0)
        return served

    def reset(self):
        self.engine.serve([FlushCacheReqInput()], 1)
        self.slots[:] = 0

    def leaks(self):
        """Evicts all, after which each page must be free exactly once."""
        allocator = self.scheduler.token_to_kv_pool_allocator
        allocator.evict_to_free_tokens(self.scheduler.tree_cache, POOL)
        free = sorted(allocator.get_all_free_pages().tolist())
        return free != list(range(1, POOL // allocator.page_size + 1))


def check(flags, *, retracts=True, aborts=False, **cache_parameters):
    if retracts:
        scheduler.TEST_RETRACT, scheduler.TEST_RETRACT_INTERVAL = True, 11
    worker = Worker(flags, **cache_parameters)
    first = worker.serve(conversations(120, seed=1), at_once=12, aborts=aborts)
    leaks = worker.leaks()
    prompts = conversations(60, seed=2)
    worker.serve(prompts[:3], at_once=3)
    worker.reset()
    second = worker.serve(prompts, at_once=12, aborts=aborts)
    return {
        "wrong_rows": worker.wrong_rows,
        "leaks": leaks or worker.leaks(),
        "hit_tokens": first.hit_tokens + second.hit_tokens,
        "retractions": first.retractions + second.retractions,
        "aborted": first.aborted + second.aborted,
        "chunks": worker.chunks,
        "cache": type(worker.scheduler.tree_cache).__module__,
    }


def hits_of(flags, prompts):
    """The hit tokens of each `(content, fields)`, served one after another."""
    worker = Worker(flags)
    hits = [worker.serve([Prompt(content, 1, fields)], 1).hit_tokens for content, fields in prompts]
    assert (worker.wrong_rows, worker.leaks()) == (0, False)
    return hits


def wrong_rows_without_salts(flags):
    worker = Worker(flags)
    match_prefix = worker.scheduler.tree_cache.match_prefix

    def match_without_salt(params):
        params.key.cache_salt = None
        return match_prefix(params)

    worker.scheduler.tree_cache.match_prefix = match_without_salt
    worker.serve([Prompt([1] * 9, 1, {"cache_salt": salt}) for salt in "ab"], 1)
    return worker.wrong_rows


def order_and_paths(flags, cached, waiting):
    """What dfs-weight and the projection of decoding see of the `waiting` prompts."""
    worker = Worker(flags)
    worker.serve([Prompt(content, 1, {}) for content in cached], 1)
    cache = worker.scheduler.tree_cache
    keys = [MatchPrefixParams(RadixKey(array("q", content))) for content in waiting]
    nodes = [cache.match_prefix(key).last_device_node for key in keys]
    locks = [cache.lock(node) for node in nodes]
    held = dict(run for path in cache.path_token_lens(nodes) for run in path)
    assert sum(held.values()) == cache.protected_size() > 0
    order = list(cache.dfs_weight_order(nodes))
    for lock in locks:
        cache.unlock(lock)
    return order
