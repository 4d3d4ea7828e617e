"""The prompts of a Mooncake trace."""

from __future__ import annotations

import json
from collections.abc import Iterator
from functools import cached_property
from itertools import islice, takewhile
from pathlib import Path

import numpy as np

from .drivers import Tokens

VOCABULARY = 128_000
TOKENS_PER_ID = 512


class TraceError(Exception):
    """The file is not a usable Mooncake trace."""


def seeded_tokens(seed: int, count: int) -> Tokens:
    return np.random.default_rng(seed).integers(VOCABULARY, size=count, dtype=np.int32)


class Trace:
    """The first `limit` requests of a file, which is read only once they are asked for."""

    def __init__(self, path: Path, limit: int | None) -> None:
        self.path = path
        self.limit = limit

    def first(self, count: int) -> Trace:
        return Trace(self.path, min(self.limit or count, count))

    @cached_property
    def requests(self) -> list[tuple[int, list[int]]]:
        """The length and the hash ids of each prompt."""
        with self.path.open("rb") as file:
            lines = ((number, line) for number, line in enumerate(file, 1) if line.strip())
            requests = [self._parse(*numbered) for numbered in islice(lines, self.limit)]
        if not requests:
            raise TraceError(f"{self.path} has no requests")
        return requests

    @cached_property
    def prompts(self) -> list[Tokens]:
        """Every prompt, made ahead so that each has left the CPU's caches by its turn."""
        return list(self.stream())

    def stream(self) -> Iterator[Tokens]:
        """The prompts one by one, none of them kept. An id seeds the tokens it stands for."""
        for length, ids in self.requests:
            yield np.concatenate([seeded_tokens(id_, TOKENS_PER_ID) for id_ in ids])[:length]

    def hit_limits(self) -> Iterator[int]:
        """For each prompt, a hit that not even an unbounded cache could exceed."""
        seen: set[int] = set()
        for length, ids in self.requests:
            shared = sum(1 for _ in takewhile(seen.__contains__, ids))
            yield min(shared * TOKENS_PER_ID, length - 1)
            seen.update(ids)

    def _parse(self, number: int, line: bytes) -> tuple[int, list[int]]:
        where = f"{self.path}, line {number}"
        try:
            row = json.loads(line)
            length, ids = int(row["input_length"]), [int(id_) for id_ in row["hash_ids"]]
        except (ValueError, KeyError, TypeError) as error:
            raise TraceError(
                f"{where}: expected Mooncake's JSON, with input_length and hash_ids"
            ) from error
        if not 0 < length <= len(ids) * TOKENS_PER_ID:
            raise TraceError(
                f"{where}: input_length is {length}, but {len(ids)} hash_ids stand for "
                f"1 to {len(ids) * TOKENS_PER_ID} tokens"
            )
        return length, ids
