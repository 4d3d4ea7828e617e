"""Wrappers that check every answer of an allocator or an index, so that a wrong one cannot win."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvcore.policy.loading import described


class WrongAnswerError(Exception):
    """Its message goes on from the contender's name."""


def _ids(answer: Any, call: str) -> list[int]:
    # Not any iterable: a generator would do its work here, and none of it on the clock.
    ids = list(answer) if isinstance(answer, Collection) else [None]
    if not all(isinstance(block, int | np.integer) for block in ids):
        raise WrongAnswerError(f"answered {call} with {answer!r}, and not with a list of ids")
    return [int(block) for block in ids]


class AuditedAllocator:
    """Knows which units of the pool are in use. Threads may share it, and it takes no lock."""

    def __init__(
        self, allocator: Any, blocks: int, sizes: Sequence[int] = (1,), domains: int = 1
    ) -> None:
        self._allocator, self._blocks = allocator, blocks
        self._sizes, self._domains = sizes, domains
        self._owners: dict[int, object] = {}

    def allocate_one(self, **options: int) -> Any:
        try:
            block = self._allocator.allocate_one(**options)
        except Exception as error:  # the user's code may raise anything
            raise WrongAnswerError(f"raised {described(error)} while a block was free") from error
        if not isinstance(block, Integral):
            raise WrongAnswerError(f"answered allocate_one with {block!r} while a block was free")
        self._take(int(block), **options)
        return block

    def allocate(self, count: int) -> Any:
        blocks = self._allocator.allocate(count)
        ids = _ids(blocks, f"allocate({count})")
        if len(ids) != count:
            raise WrongAnswerError(f"answered allocate({count}) with {len(ids)} blocks")
        for block in ids:
            self._take(block)
        return blocks

    def free(self, blocks: Any, **options: int) -> None:
        for block in blocks if isinstance(blocks, Iterable) else [blocks]:
            for unit in self._units(int(block), **options):
                if self._owners.pop(unit, None) is None:
                    raise WrongAnswerError("changed a batch of ids after it had returned it")
        self._allocator.free(blocks, **options)

    def finish(self) -> None:
        """Takes all that is left of the pool, which shows a block that is lost or doubled."""
        for unit in [unit for unit in range(self._blocks) if unit not in self._owners]:
            if self._domains > 1:
                self.allocate_one(domain=self._domain_of(unit))
            elif len(self._sizes) > 1:
                self.allocate_one(size_class=0)
            else:
                self.allocate_one()

    def _domain_of(self, block: int) -> int:
        return block * self._domains // self._blocks

    def _units(self, block: int, size_class: int = 0) -> range:
        return range(block * self._sizes[size_class], (block + 1) * self._sizes[size_class])

    def _take(self, block: int, size_class: int = 0, domain: int | None = None) -> None:
        units, owner = self._units(block, size_class), object()
        if block < 0 or units.stop > self._blocks:
            raise WrongAnswerError(f"handed out block {block}, outside a pool of {self._blocks}")
        if domain is not None and self._domain_of(block) != domain:
            raise WrongAnswerError(f"handed out block {block}, which is not in domain {domain}")
        if any(self._owners.setdefault(unit, owner) is not owner for unit in units):
            raise WrongAnswerError(f"handed out block {block} twice: its memory was still in use")


class AuditedIndex:
    """Keeps the same tree in a dict, where a block's key is its parent's id and its tokens."""

    def __init__(self, index: Any, block_size: int) -> None:
        self._index, self._block_size = index, block_size
        self._ids: dict[tuple[int, bytes], int] = {}
        self._keys: dict[int, tuple[int, bytes]] = {}
        self._children: Counter[int] = Counter()
        self._prompts: list[NDArray[np.int32]] = []

    def match(self, tokens: NDArray[np.int32]) -> None:
        right = [-1]
        for content in self._contents(tokens):
            if (block := self._ids.get((right[-1], content))) is None:
                break
            right.append(block)
        if (found := _ids(self._index.match(tokens), "match")) != right[1:]:
            raise WrongAnswerError(
                f"reported a wrong hit: blocks {found}, where the cached prefix is {right[1:]}"
            )

    def insert(self, tokens: NDArray[np.int32], blocks: NDArray[np.int32]) -> None:
        self._index.insert(tokens, blocks)
        self._prompts.append(tokens)
        parent = -1
        for content, block in zip(self._contents(tokens), blocks.tolist(), strict=True):
            if block not in self._keys:
                self._ids[parent, content], self._keys[block] = block, (parent, content)
                self._children[parent] += 1
            parent = block

    def evict(self, count: int) -> None:
        evicted = _ids(self._index.evict(count), f"evict({count})")
        if len(evicted) != count:
            raise WrongAnswerError(f"answered evict({count}) with {len(evicted)} blocks")
        for block in evicted:
            if (key := self._keys.pop(block, None)) is None:
                raise WrongAnswerError(f"evicted block {block}, which was not cached")
            del self._ids[key]
            self._children[key[0]] -= 1
        for block in evicted:
            if self._children[block]:
                raise WrongAnswerError(f"evicted block {block} but kept a block that follows it")

    def finish(self) -> None:
        """Looks up each prompt, also with a token changed and with its blocks in other places."""
        for number, tokens in enumerate(self._prompts):
            changed = tokens.copy()
            changed[number % len(tokens)] += 1
            for prompt in tokens, changed, np.roll(tokens, self._block_size):
                self.match(prompt)

    def _contents(self, tokens: NDArray[np.int32]) -> list[bytes]:
        return [block.tobytes() for block in tokens.reshape(-1, self._block_size)]
