"""What a workload asks of a contender. Inputs, clocks and checks belong to the workload."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

Tokens = NDArray[np.int32]

BLOCK_SIZE = 16
LARGE_BLOCK_SIZE = 64  # vLLM's default. A request costs it less with fewer blocks.
MAX_CONTEXT = 131_072

# A hybrid model has a second group of layers beside full attention, with blocks of the same size.
Second = Literal["window", "recurrent"]
WINDOW = 1_024
CHUNK = 8_192  # the most tokens that a hybrid cache prefills at once


class Usage(NamedTuple):
    """Blocks that nothing holds. The rest of the pool is held, or has leaked."""

    free: int
    cached: int


class Cache(Protocol):
    """A manager that serves one prompt at a time."""

    hashing_ns: int
    """The part of all `serve` calls that an engine spends on another thread, to hash prompts."""

    def prepare(self, prompt: Tokens) -> Any:
        """Put a prompt into the form that the contender takes. Not timed."""

    def serve(self, request: Any) -> int:
        """Match, allocate, publish and release a prepared prompt; return its hit tokens."""

    def usage(self) -> Usage: ...


class Batch(Protocol):
    """A manager whose prompts are all computed and ready to decode."""

    def prepare(self, tokens: Tokens) -> Any:
        """Put one token per sequence into the form that the contender takes. Not timed."""

    def decode(self, tokens: Any) -> None:
        """Give every sequence one more slot and one more token."""

    def usage(self) -> Usage: ...


class Pool(Protocol):
    """An allocator with nothing cached."""

    def cycle(self, count: int, rounds: int) -> None:
        """Allocate `count` blocks and free them, `rounds` times.

        The loop is the contender's because one more call would rival the work measured.
        """

    def take(self, count: int) -> list[int]:
        """Allocate `count` blocks and return their ids."""


class Driver(Protocol):
    """A module in `contenders/`. It defines only the classes that its workloads use."""

    Cache: Callable[..., Cache]  # from the number of blocks, and optionally their size
    TieredCache: Callable[[int], Cache]
    HybridCache: Callable[[int, Second], Cache]
    Batch: Callable[[int, Sequence[Tokens], Second | None], Batch]
    Pool: Callable[[int], Pool]
    configured: Callable[[], AbstractContextManager[object]]
