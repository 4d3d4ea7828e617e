"""SGLang's real scheduler on kvcore, beside its own Rust tree: CPU time and hit tokens.

    python -m bench.engines.sglang [mooncake_conversation.jsonl]

No model runs. The time is the scheduler thread's, over its whole event loop.
"""

from __future__ import annotations

import argparse
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from bench.engines.sglang_cpu import KVCORE, isolated
from kvcore.replay import WORKLOADS, Request, read_trace


@dataclass(frozen=True)
class Case:
    name: str
    requests: Sequence[Request]
    pool: int  # tokens
    page_size: int
    at_once: int
    chunk: int = 8192


def short_answers(requests: Sequence[Request], most: int) -> list[Request]:
    """Long answers would hide the cache behind decode steps, which have a case of their own."""
    return [replace(each, output_length=min(each.output_length, most)) for each in requests]


def timed_cases(page_size: int) -> Iterator[Case]:
    random = np.random.default_rng(0)

    def text(length: int) -> np.ndarray:
        return random.integers(1, 100_000, length, np.int32)

    prompts = [text(length) for length in random.integers(200, 400, 768)]
    decoding = [Request(0, len(ids), 150 + len(ids) % 100, ids) for ids in prompts]
    yield Case("decode, 256 at once", decoding, 160_000, page_size, 256)
    chat = short_answers(WORKLOADS["chat"]().requests[:1500], 8)
    yield Case("chat", chat, 128_000, page_size, 16)
    contexts = [text(140_000) for _ in range(6)]
    turns = [Request(0, n, 2, ids[:n]) for n in range(120_000, 140_000, 1000) for ids in contexts]
    yield Case("contexts of 140K", turns, 1_000_000, page_size, 2)


def run(case: Case, flags: Sequence[str]) -> tuple[float, int]:
    """The scheduler's CPU seconds, and the hit tokens."""
    from bench.engines.sglang_scheduler import Engine, message

    spent_on_messages = 0.0

    def messages() -> Iterator[Any]:
        nonlocal spent_on_messages
        for number, request in enumerate(case.requests):
            started = time.thread_time()
            made = message(number, request.tokens(), max(request.output_length, 1))
            spent_on_messages += time.thread_time() - started
            yield made

    engine = Engine(
        [
            *("--max-total-tokens", case.pool, "--page-size", case.page_size),
            *("--max-running-requests", case.at_once, "--chunked-prefill-size", case.chunk),
            *flags,
        ],
        lambda batch: np.ones(len(batch.reqs), np.int64),
    )
    cache = engine.scheduler.tree_cache
    assert flags or type(cache.tree_core).__name__ == "RustUnifiedTreeCore"
    started = time.thread_time()
    served = engine.serve(messages(), case.at_once)
    seconds = time.thread_time() - started - spent_on_messages
    assert served.aborted == 0
    return seconds, served.hit_tokens


def compare(case: Case, repeats: int) -> None:
    measure = partial(isolated, "bench.engines.sglang:run", case)
    with ThreadPoolExecutor(2) as pair:  # at the same time, so that both meet the same disturbances
        rounds = [list(pair.map(measure, [(), KVCORE])) for _ in range(repeats)]
    (stock_time, stock_hits), (own_time, own_hits) = map(min, zip(*rounds, strict=True))
    count, tokens = len(case.requests), sum(each.prompt_length for each in case.requests)
    print(
        f"| {case.name} | {case.page_size} "
        f"| {stock_time / count * 1e3:.2f} | {own_time / count * 1e3:.2f} "
        f"| {own_time / stock_time:.2f} | {stock_hits / tokens:.1%} | {own_hits / tokens:.1%} "
        f"| {f'{own_hits / stock_hits:.2f}' if stock_hits > tokens / 1000 else ''} |",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", nargs="?", help="the Mooncake conversation trace")
    parser.add_argument("--repeats", type=int, default=1, help="take the least time of so many")
    arguments = parser.parse_args()
    trace = short_answers(read_trace(arguments.trace).requests, 1) if arguments.trace else []
    print("| case | page | stock, ms a request | kvcore | ratio | stock's hits | kvcore | ratio |")
    print("| --- |" + " --: |" * 7)
    for page_size in (1, 16):
        for case in timed_cases(page_size):
            compare(case, arguments.repeats)
    for blocks in (50_000, 200_000) if trace else ():
        compare(Case(f"trace, {blocks:,} blocks", trace, blocks * 16, 16, 1, chunk=-1), 1)


if __name__ == "__main__":
    main()
