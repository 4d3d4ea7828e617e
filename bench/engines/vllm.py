"""vLLM's whole scheduler on kvcore, beside its own cache: CPU time, and hits on a trace.

It needs the environment of `make engines`:

    .venv-engines/bin/python -m bench.engines.vllm [--trace mooncake_conversation.jsonl]
"""

from __future__ import annotations

import argparse
import gc
import json
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from time import thread_time
from typing import Any

import numpy as np

from bench.engines.vllm_rig import BLOCK, KVCORE, MAX_LENGTH, STOCK, VOCABULARY, Rig, Setup

# isort: split
from vllm.v1.outputs import ModelRunnerOutput

Requests = Iterable[tuple[np.ndarray, int]]  # each prompt, and the length of its answer
_TRACE_BLOCK = 512  # tokens for each of a Mooncake trace's hash ids


@dataclass
class Run:
    steps: np.ndarray
    """The seconds of each: adding requests, scheduling, and taking the model's output."""
    per_request: float
    """Seconds in all, with making the request, which is where vLLM hashes its prompt."""
    prompt_tokens: int
    hit_tokens: int


def serve(setup: Setup, scheduler_class: str | None, requests: Requests) -> Run:
    """Keeps `setup.seqs` requests in the scheduler, with one step always in flight."""
    rig = Rig(setup, scheduler_class)
    scheduler, waiting = rig.scheduler, iter(requests)
    gc.collect()
    gc.freeze()  # as vLLM's engine does
    steps: list[float] = []
    in_flight: deque[tuple[Any, ModelRunnerOutput]] = deque()
    making, made, prompt_tokens, hit_tokens = 0.0, 0, 0, 0
    item = next(waiting, None)
    while item or scheduler.requests:
        fresh = []
        while item and len(scheduler.requests) + len(fresh) < setup.seqs:
            start = thread_time()
            fresh.append(rig.request(str(made), *item))
            making += thread_time() - start
            made, item = made + 1, next(waiting, None)
        start = thread_time()
        while fresh:
            scheduler.add_request(fresh.pop(0))
        out = scheduler.schedule()
        spent = thread_time() - start
        names, token = list(out.num_scheduled_tokens), len(steps) % VOCABULARY
        sampled = [[] if scheduler.requests[name].is_prefill_chunk else [token] for name in names]
        in_flight.append((out, ModelRunnerOutput(req_ids=names, sampled_token_ids=sampled)))
        while len(in_flight) > bool(names):
            start = thread_time()
            outputs = scheduler.update_from_output(*in_flight.popleft())
            spent += thread_time() - start
            counts = outputs[0].scheduler_stats.prefix_cache_stats  # without resumed requests
            prompt_tokens, hit_tokens = prompt_tokens + counts.queries, hit_tokens + counts.hits
        steps.append(spent)
    gc.unfreeze()
    return Run(np.array(steps), (making + sum(steps)) / made, prompt_tokens, hit_tokens)


def decode(scheduler_class: str | None) -> dict[str, float]:
    rng = np.random.default_rng(0)
    prompts = [rng.integers(VOCABULARY, size=1_000 + i % BLOCK) for i in range(256)]
    setup = Setup(blocks=100_000, seqs=256, budget=MAX_LENGTH)
    run = serve(setup, scheduler_class, ((prompt.astype(np.int32), 148) for prompt in prompts))
    return {"a decode step of 256": run.steps[10:-10].mean()}


def agents(scheduler_class: str | None) -> dict[str, float]:
    """16 sessions of 12 turns, each with about 140K tokens in and 444 out."""
    rng = np.random.default_rng(0)
    contexts = [rng.integers(VOCABULARY, size=154_000).astype(np.int32) for _ in range(16)]
    requests = (
        (context[: 130_000 + 2_000 * turn], int(rng.integers(344, 544)))
        for turn in range(12)
        for context in contexts
    )
    run = serve(Setup(blocks=200_000, seqs=16, budget=8_192), scheduler_class, requests)
    return {
        "an agent's request, in all": run.per_request,
        "the P99 step among those": float(np.percentile(run.steps, 99)),
    }


def compare_times(workload: Callable[[str | None], dict[str, float]], rounds: int) -> None:
    """The two take turns, and each figure is the median of its rounds."""
    runs = [(workload(STOCK), workload(KVCORE)) for _ in range(rounds)]
    for name in runs[0][0]:
        stock, ours = np.median([[run[name] for run in pair] for pair in runs], axis=0) * 1e3
        print(f"{name:32}{stock:9.2f} ms{ours:9.2f} ms{stock / ours:7.1f}x", flush=True)


def read_trace(path: Path, most_out: int) -> Iterator[tuple[np.ndarray, int]]:
    """Equal hash ids become equal tokens, and different ones differ from their first token on."""
    for line in path.read_text("utf-8").splitlines():
        row = json.loads(line)
        prompt = np.repeat(np.array(row["hash_ids"], np.int32), _TRACE_BLOCK)
        yield prompt[: row["input_length"]], min(max(row["output_length"], 1), most_out)


def compare_hits(path: Path, blocks: int, most_out: int) -> None:
    setup = Setup(blocks=blocks, seqs=16, budget=16_384)
    runs = [serve(setup, name, read_trace(path, most_out)) for name in (STOCK, KVCORE)]
    stock, ours = (run.hit_tokens / run.prompt_tokens for run in runs)
    print(f"{f'hits with {blocks:,} blocks':32}{stock:12.1%}{ours:12.1%}{ours / stock:7.2f}x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=3, help="of each timing; 0 times nothing")
    parser.add_argument("--trace", type=Path, help="a Mooncake trace, to count hits on")
    parser.add_argument("--blocks", type=int, nargs="+", default=[50_000, 200_000])
    parser.add_argument("--most-out", type=int, default=MAX_LENGTH, help="cut the trace's answers")
    args = parser.parse_args()
    print(f"{'':32}{'vLLM':>12}{'on kvcore':>12}{'ratio':>8}")
    for workload in (decode, agents) if args.rounds else ():
        compare_times(workload, args.rounds)
    for blocks in args.blocks if args.trace else ():
        compare_hits(args.trace, blocks, args.most_out)


if __name__ == "__main__":
    main()
