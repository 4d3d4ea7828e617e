"""The rows of the comparison, and kvcore's target in each."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Row:
    title: str
    workload: str
    figure: str
    # How many times better than each peer kvcore must be.
    leads: Mapping[str, float] = field(default_factory=dict)
    at_most: float | None = None
    more_is_better: bool = False
    # Peers whose figure comes from another workload, because for them it is the same work.
    same_as: Mapping[str, str] = field(default_factory=dict)
    # A workload by whose figure this one is divided.
    over: str | None = None


PLAIN = {"vllm": "admit"}  # its fastest request

ROWS = (
    Row("request from an array, mean µs", "admit", "mean_us", {"vllm": 250, "sglang": 12}),
    Row("request from an array, without vLLM's hashing", "admit", "unhashed_us"),
    Row("request from an array, P99 µs", "admit", "p99_us", {"sglang": 10}),
    Row(
        "request from an array, hit tokens", "admit", "hit_tokens", {"vllm": 1}, more_is_better=True
    ),
    Row("floor: copy tokens and ids, mean µs", "floor", "mean_us"),
    Row("request from an array / floor", "admit", "mean_us", at_most=2, over="floor"),
    Row("request on a cold pool, mean µs", "admit-cold", "mean_us", {"vllm": 400, "sglang": 25}),
    Row("request on a cold pool, without vLLM's hashing", "admit-cold", "unhashed_us"),
    Row("request with blocks of 64, mean µs", "admit-64", "mean_us"),
    Row("request with blocks of 64, without vLLM's hashing", "admit-64", "unhashed_us"),
    Row("request from a list, mean µs", "admit-list", "mean_us", {"vllm": 40}, same_as=PLAIN),
    Row("request with everything on, mean µs", "admit-all-on", "mean_us", same_as=PLAIN),
    Row("request with everything on / plain", "admit-all-on", "mean_us", at_most=6, over="admit"),
    Row("request with a window, mean µs", "admit-window", "mean_us"),
    Row("request with a window, without vLLM's hashing", "admit-window", "unhashed_us"),
    Row("request with a window, hit tokens", "admit-window", "hit_tokens", more_is_better=True),
    Row("request with a state, mean µs", "admit-state", "mean_us"),
    Row("request with a state, without vLLM's hashing", "admit-state", "unhashed_us"),
    Row("request with a state, hit tokens", "admit-state", "hit_tokens", more_is_better=True),
    Row("decode step of 256, mean µs", "decode", "mean_us", {"vllm": 200, "sglang": 15}),
    Row("decode step with a window, mean µs", "decode-window", "mean_us"),
    Row(
        "decode step with a window / plain", "decode-window", "mean_us", at_most=2.5, over="decode"
    ),
    Row("decode step with a state, mean µs", "decode-state", "mean_us"),
    Row("decode step with a state / plain", "decode-state", "mean_us", at_most=2.5, over="decode"),
    Row("allocate and free one block, ns", "allocator", "single_ns", {"vllm": 5}),
    Row(
        "allocate and free one block / a deque's pop and append",
        "allocator",
        "single_ns",
        at_most=2,
        over="deque",
    ),
    Row("allocate and free each of 1,024, ns", "allocator", "bulk_ns", {"vllm": 100}),
    Row("short request, 1M blocks, mean µs", "full-1m", "mean_us"),
    Row("short request, 10M blocks, mean µs", "full-10m", "mean_us"),
    Row("short request, 10M / 1M", "full-10m", "mean_us", at_most=1.5, over="full-1m"),
    Row("short request, 1M blocks, slowest µs", "full-1m", "max_us"),
    Row("short request, 10M blocks, slowest µs", "full-10m", "max_us"),
    Row("bytes per cached block", "memory", "bytes_per_block", at_most=72),
    Row("bytes per cached block, 10M blocks", "memory-10m", "bytes_per_block"),
    Row(
        "bytes per cached block, 10M / 1M",
        "memory-10m",
        "bytes_per_block",
        at_most=1,
        over="memory",
    ),
    Row("bytes per cached block, after the trace", "memory-churned", "bytes_per_block", at_most=80),
    Row("bytes per cached block, short prompts in batches", "memory-batched", "bytes_per_block"),
)
