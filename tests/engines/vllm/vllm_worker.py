"""A worker for vLLM's scheduler that checks every slot, and a connector whose loads can fail."""

import zlib
from collections import Counter

import numpy as np

from bench.engines.vllm_rig import BLOCK

# isort: split
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorMetadata,
    SupportsHMA,
)
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput

VOCABULARY = 1_000
WRONG = VOCABULARY  # a rejected draft, or what a row samples from wrong KV
GARBAGE = 7


def _code(value):
    return np.uint64(zlib.crc32(repr(value).encode()))


def kv_of(request, tokens):
    """A stand-in for KV. Each value depends on every token up to it, and on the request's scope."""
    lora = request.lora_request and (request.lora_request.lora_name, request.lora_request.lora_path)
    codes = np.asarray(tokens, np.uint64) + _code((request.cache_salt or None, lora))
    for feature in request.mm_features:
        place = feature.mm_position
        codes[place.offset : place.offset + place.length] += _code(
            (feature.identifier, place.offset)
        )
    if request.prompt_embeds is not None:
        embedded = request.prompt_embeds[: len(codes), 0].numpy().astype(np.uint64)
        codes[: len(embedded)] += embedded
    weights = np.arange(1, len(codes) + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    return np.cumsum(codes * (weights ^ np.uint64(0xD1B54A32D192ED03)))


def token_after(value):
    return (int(value) >> 20) % VOCABULARY


def slots(table, start, end):
    positions = np.arange(start, end)
    return np.asarray(table, np.int64)[positions // BLOCK] * BLOCK + positions % BLOCK


class Remote(KVConnectorBase_V1, SupportsHMA):
    """It has part of every third prompt, or all of it. Its worker side is `Worker.load`."""

    def __init__(self, config, *args, **kwargs):
        super().__init__(config, *args, **kwargs)
        self.is_async = config.kv_transfer_config.kv_connector_extra_config["async"]
        self.starts, self.loads = {}, []

    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        number, length = int(request.request_id), request.num_prompt_tokens
        has = length if self.is_async and number % 2 else (length - 1) * 2 // 3 // BLOCK * BLOCK
        if number % 3 or has <= num_computed_tokens:
            return 0, False
        assert len(request.block_hashes) == request.num_tokens // BLOCK
        self.starts[request.request_id] = num_computed_tokens
        return has - num_computed_tokens, self.is_async

    def update_state_after_alloc(self, request, blocks, num_external_tokens):
        if not num_external_tokens:
            return
        start, tables = self.starts.pop(request.request_id), blocks.get_block_ids()
        if self.is_async:  # connectors such as NIXL load just these
            unhashed = [[block for block in ids[start // BLOCK :] if block] for ids in tables]
            assert blocks.get_unhashed_block_ids_all_groups() == unhashed
        self.loads.append((request, tables, start, start + num_external_tokens))

    def build_connector_meta(self, scheduler_output):
        return KVConnectorMetadata()

    def request_finished_all_groups(self, request, block_ids):
        return False, None

    def _nothing(self, *args, **kwargs):
        pass

    start_load_kv = wait_for_layer_load = save_kv_layer = wait_for_save = _nothing


class Worker:
    """One attention layer for each group. It builds its tables from what a real worker is sent.

    A row that reads wrong KV also writes wrong KV, and samples a wrong token.
    """

    def __init__(self, setup, requests, rng, failing=0.0):
        self.setup, self.requests, self.rng, self.failing = setup, requests, rng, failing
        self.pool = np.zeros(setup.blocks * len(setup.windows) * BLOCK, np.uint64)
        self.tables, self.tokens = {}, {}
        self.doomed = set()  # a load has failed under them, which the scheduler will hear
        self.counts = Counter(bad_rows=0)

    def run(self, out, connector=None):
        starts = self._update_tables(out)
        report = self.load(out, connector) if connector else None
        self.pool.reshape(-1, BLOCK)[out.new_block_ids_to_zero or []] = 0  # it races with loads
        rows = [self._write(out, name, starts[name]) for name in out.num_scheduled_tokens]
        return ModelRunnerOutput(
            req_ids=list(out.num_scheduled_tokens),
            sampled_token_ids=[self._read(*row) for row in rows],
            kv_connector_output=report,
        )

    def _update_tables(self, out):
        for name in out.finished_req_ids | (out.preempted_req_ids or set()):
            self.tables.pop(name, None)
        starts = {}
        for new in out.scheduled_new_reqs:  # resumed requests too
            self.tables[new.req_id] = [list(table) for table in new.block_ids]
            self.tokens[new.req_id] = list(new.prefill_token_ids)
            self.doomed.discard(new.req_id)
            starts[new.req_id] = new.num_computed_tokens
            self.counts["hit_tokens"] += new.num_computed_tokens
        old = out.scheduled_cached_reqs
        for name, more, start in zip(
            old.req_ids, old.new_block_ids, old.num_computed_tokens, strict=True
        ):
            starts[name] = start
            for table, blocks in zip(self.tables[name], more or (), strict=False):
                table += blocks
        return starts

    def load(self, out, connector):
        report = KVConnectorOutput(finished_recving=set(), invalid_block_ids=set())
        report.failed_recving = set()
        while connector.loads:
            request, tables, start, end = connector.loads.pop()
            name, values = request.request_id, kv_of(request, request.all_token_ids[:end])
            bad = self.rng.randrange(start, end) // BLOCK
            if self.rng.random() < self.failing and tables[0][bad]:
                values[bad * BLOCK : (bad + 1) * BLOCK] = GARBAGE
                self.counts["failed_loads"] += 1
                if len(tables) > 1:
                    report.failed_recving.add(name)
                else:
                    report.invalid_block_ids.add(tables[0][bad])
                if not connector.is_async:
                    self.doomed.add(name)
            for table in tables:
                self.pool[slots(table, start, end)] = values[start:]
            self.pool[:BLOCK] = GARBAGE  # the null block
            if connector.is_async:
                report.finished_recving.add(name)
            self.counts["loaded_tokens"] += end - start
        return report

    def _write(self, out, name, start):
        request, tokens, new = self.requests[name], self.tokens[name], []
        start = min(start, len(tokens) - 1)  # an async step assumes that every draft was right
        end, fed = start + out.num_scheduled_tokens[name], tokens
        if end >= len(tokens):
            drafts = len(out.scheduled_spec_decode_tokens.get(name, ()))
            right = self.rng.randint(0, drafts)
            for _ in range(right + 1):
                tokens.append(token_after(kv_of(request, tokens)[-1]))
            new, fed = tokens[-right - 1 :], tokens[:-1] + [WRONG] * (drafts - right)
            self.counts["accepted_drafts"] += right
        values = kv_of(request, fed)
        for table in self.tables[name]:
            self.pool[slots(table, start, end)] = values[start:end]
            if self.setup.lookahead and not out.skip_drafts:
                self.pool[slots(table, end, end + self.setup.drafts)] = GARBAGE
        return name, values, start, end, new

    def _read(self, name, values, start, end, new):
        firsts = [max(0, start - window + 1) if window else 0 for window in self.setup.windows]
        if all(
            np.array_equal(self.pool[slots(table, first, end)], values[first:end])
            for table, first in zip(self.tables[name], firsts, strict=True)
        ):
            return new
        self.counts["bad_rows"] += name not in self.doomed
        for table in self.tables[name]:
            self.pool[slots(table, start, end)] = GARBAGE
        return [WRONG] * len(new)
