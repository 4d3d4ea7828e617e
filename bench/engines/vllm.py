"""vLLM's whole scheduler on kvcore, beside its own cache: CPU time, and hits on a trace.

It needs the environment of `make engines`:

    .venv-engines/bin/python -m bench.engines.vllm [--trace mooncake_conversation.jsonl]
"""

from __future__ import annotations

import argparse
import gc
from collections import deque
from collections.abc import Callable, Iterable
from itertools import islice
from pathlib import Path
from time import thread_time
from typing import Any

import numpy as np

from bench.engines.vllm_rig import KVCORE, MAX_LENGTH, STOCK, VOCABULARY, Layer, Rig, Setup
from kvcore.replay import read_trace

# isort: split
from vllm.config import CacheConfig
from vllm.v1.outputs import ModelRunnerOutput

Requests = Iterable[tuple[np.ndarray, int]]  # each prompt, and the length of its answer
_TURN = 8  # steps
BLOCK = CacheConfig.DEFAULT_BLOCK_SIZE
LAYERS = (Layer(block=BLOCK),)


class Run:
    """Keeps `setup.seqs` requests in a scheduler, with one step always in flight."""

    def __init__(self, setup: Setup, scheduler_class: str | None, requests: Requests) -> None:
        self._rig, self._most = Rig(setup, scheduler_class), setup.seqs
        self._requests = iter(requests)
        self._in_flight: deque[tuple[Any, ModelRunnerOutput]] = deque()
        self.steps: list[float] = []
        """The seconds of each: adding requests, scheduling, and taking the model's output."""
        self.making = 0.0
        """The seconds spent making requests, which is where vLLM hashes their prompts."""
        self.made = self.prompt_tokens = self.hit_tokens = 0

    def step(self) -> bool:
        """Returns False when there is nothing left."""
        scheduler, fresh = self._rig.scheduler, []
        for prompt, limit in islice(self._requests, self._most - len(scheduler.requests)):
            start = thread_time()
            fresh.append(self._rig.request(str(self.made), prompt, limit))
            self.making += thread_time() - start
            self.made += 1
        if not fresh and not scheduler.requests:
            return False
        start = thread_time()
        while fresh:
            scheduler.add_request(fresh.pop(0))
        out = scheduler.schedule()
        spent = thread_time() - start
        names, token = list(out.num_scheduled_tokens), len(self.steps) % VOCABULARY
        sampled = [[] if scheduler.requests[name].is_prefill_chunk else [token] for name in names]
        self._in_flight.append((out, ModelRunnerOutput(req_ids=names, sampled_token_ids=sampled)))
        while len(self._in_flight) > bool(names):
            start = thread_time()
            outputs = scheduler.update_from_output(*self._in_flight.popleft())
            spent += thread_time() - start
            counts = outputs[0].scheduler_stats.prefix_cache_stats  # without resumed requests
            self.prompt_tokens += counts.queries
            self.hit_tokens += counts.hits
        self.steps.append(spent)
        return True


def side_by_side(setup: Setup, requests: Callable[[], Requests]) -> list[Run]:
    """vLLM's cache and ours take turns of a few steps, so that the machine's drift hits both."""
    runs = active = [Run(setup, name, requests()) for name in (STOCK, KVCORE)]
    gc.collect()
    gc.freeze()  # as vLLM's engine does
    while active:
        active = [run for run in active if all(run.step() for _ in range(_TURN))]
    gc.unfreeze()
    return runs


def decode() -> dict[str, list[float]]:
    rng = np.random.default_rng(0)
    prompts = [rng.integers(VOCABULARY, size=1_000 + i % BLOCK, dtype=np.int32) for i in range(256)]
    setup = Setup(layers=LAYERS, blocks=25_000, seqs=256, budget=MAX_LENGTH)
    runs = side_by_side(setup, lambda: ((prompt, 148) for prompt in prompts))
    return {"a decode step of 256": [np.mean(run.steps[10:-10]) for run in runs]}


def agents() -> dict[str, list[float]]:
    """16 sessions of 12 turns, each with about 140K tokens in and 444 out."""
    rng = np.random.default_rng(0)
    contexts = [rng.integers(VOCABULARY, size=154_000, dtype=np.int32) for _ in range(16)]
    requests = [
        (context[: 130_000 + 2_000 * turn], int(rng.integers(344, 544)))
        for turn in range(12)
        for context in contexts
    ]
    setup = Setup(layers=LAYERS, blocks=50_000, seqs=16, budget=8_192)
    runs = side_by_side(setup, lambda: requests)
    return {
        "an agent's request, in all": [(run.making + sum(run.steps)) / run.made for run in runs],
        "the P99 step among those": [np.percentile(run.steps, 99) for run in runs],
    }


def compare_times(workload: Callable[[], dict[str, list[float]]], rounds: int) -> None:
    """Prints the round with the median ratio, and the range of the ratios."""
    results = [workload() for _ in range(rounds)]
    for name in results[0]:
        pairs = sorted((stock / ours, stock, ours) for stock, ours in (r[name] for r in results))
        ratio, stock, ours = pairs[rounds // 2]
        spread = f"({pairs[0][0]:.1f} to {pairs[-1][0]:.1f})"
        print(f"{name:32}{stock * 1e3:9.2f} ms{ours * 1e3:9.2f} ms{ratio:7.2f}x {spread}")


def compare_hits(path: Path, blocks: int) -> None:
    setup = Setup(layers=LAYERS, blocks=blocks, seqs=16, budget=16_384)
    trace = read_trace(path).requests
    runs = side_by_side(setup, lambda: ((r.tokens(), max(r.output_length, 1)) for r in trace))
    stock, ours = (run.hit_tokens / run.prompt_tokens for run in runs)
    print(f"{f'hits with {blocks:,} blocks':32}{stock:12.1%}{ours:12.1%}{ours / stock:7.2f}x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=5, help="of each timing; 0 times nothing")
    parser.add_argument("--trace", type=Path, help="a trace, to count hits on")
    parser.add_argument("--blocks", type=int, nargs="+", default=[12_500, 50_000])
    args = parser.parse_args()
    print(f"{'':32}{'vLLM':>12}{'on kvcore':>12}{'ratio':>8}")
    for workload in (decode, agents) if args.rounds else ():
        compare_times(workload, args.rounds)
    for blocks in args.blocks if args.trace else ():
        compare_hits(args.trace, blocks)


if __name__ == "__main__":
    main()
