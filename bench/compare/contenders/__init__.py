"""The managers under comparison. Each has a module of its name, imported only by a worker."""

from __future__ import annotations

from dataclasses import dataclass

from ..workloads import WORKLOADS

OURS = "kvcore"


@dataclass(frozen=True)
class Contender:
    title: str
    workloads: tuple[str, ...]
    packages: tuple[str, ...]  # the distributions whose versions go into the report


_EVERYONE = ("admit-cold", "admit", "admit-window", "decode", "decode-window", "memory")

CONTENDERS = {
    OURS: Contender("kvcore", tuple(WORKLOADS), ("kvcore", "numpy")),
    "vllm": Contender(
        "vLLM",
        (*_EVERYONE, "admit-state", "decode-state", "admit-64", "allocator"),
        ("vllm", "xxhash", "torch", "numpy"),
    ),
    "sglang": Contender("SGLang", _EVERYONE, ("sglang", "torch", "numpy")),
}
