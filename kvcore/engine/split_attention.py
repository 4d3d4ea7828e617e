"""A reference for attention over striped KV: each domain's part, merged by log-sum-exp."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import kvcore
from kvcore.errors import ArgumentError
from kvcore.results import Tables

__all__ = ["SplitAttention", "attend", "merge"]

Array = NDArray[np.floating[Any]]


class Part(NamedTuple):
    """Attention over some of the keys. A query that saw none has zeros, and -inf."""

    output: Array
    """`(slots, heads, value size)`."""
    log_sum_exp: Array
    """`(slots, heads)`: of its scaled scores."""


def attend(queries: Array, keys: Array, values: Array, tables: Tables) -> Part:
    """Causal attention over one domain's pool, which already has the step's own KV.

    `queries` is `(slots, heads, size)`, and the others `(blocks, block slots, KV heads, size)`.
    The tables are unpadded, with the default `pad_slot`.
    """
    count, heads, size = queries.shape
    output, sums = np.zeros((count, heads, values.shape[-1])), np.full((count, heads), -np.inf)
    piece, kv_head = keys.shape[1], np.arange(heads) // (heads // keys.shape[2])
    for row, (start, end) in enumerate(pairwise(tables.query_start_loc)):
        if start == end or not tables.seq_lens[row]:
            continue
        slots = np.arange(tables.seq_lens[row])
        where = tables.block_table[row, slots // piece], slots % piece
        # A domain keeps its tokens in order, so a query sees all but the row's later ones.
        stored = np.cumsum(tables.slot_mapping[start:end] >= 0)
        is_seen = slots < (len(slots) - stored[-1] + stored)[:, None, None]
        scores = np.einsum("qhd,khd->qhk", queries[start:end], keys[where][:, kv_head]) / size**0.5
        weights, sums[start:end] = _softmax(np.where(is_seen, scores, -np.inf))
        output[start:end] = np.einsum("qhk,khd->qhd", weights, values[where][:, kv_head])
    return Part(output, sums)


def merge(parts: Sequence[Part]) -> Part:
    """Attention over all the parts' keys. Any order and grouping gives the same."""
    weights, sums = _softmax(np.stack([part.log_sum_exp for part in parts], axis=-1))
    return Part(np.einsum("qhp,pqhd->qhd", weights, [part.output for part in parts]), sums)


class SplitAttention:
    """One layer's KV in a pool for each domain of a striped manager, in float64."""

    def __init__(
        self, num_blocks: int, block_size: int, stripes: kvcore.Stripes, kv_heads: int, size: int
    ) -> None:
        if kv_heads % stripes.heads or block_size % stripes.positions:
            raise ArgumentError(
                f"{stripes} must divide the {kv_heads} KV heads and the block size, {block_size}"
            )
        self._stripes, self._kv_heads, self._size = stripes, kv_heads, size
        block = block_size // stripes.positions, kv_heads // stripes.heads, size
        # So that reading a slot that nobody wrote shows in the output.
        self._pools = np.full((stripes.domains, 2, num_blocks, *block), np.nan)

    def __call__(self, step: kvcore.Step, queries: Array, keys: Array, values: Array) -> Array:
        """Makes the step's copies, stores its KV and attends. Each is `(slots, heads, size)`."""
        shape = len(step.tables().positions), self._kv_heads, self._size
        fits = queries.ndim == 3 and queries.shape[::2] == shape[::2]
        if not (fits and keys.shape == values.shape == shape) or queries.shape[1] % shape[1]:
            raise ArgumentError(
                f"queries, keys and values are {queries.shape}, {keys.shape} and {values.shape} "
                f"but must be {shape}, the queries with any multiple of those heads"
            )
        heads, positions = self._stripes.heads, self._stripes.positions
        own_queries = np.split(queries, heads, axis=1)
        own_kv = np.split(np.stack([keys, values]), heads, axis=2)
        parts: list[list[Part]] = [[] for _ in range(heads)]
        for domain, pool in enumerate(self._pools):
            tables, head = step.tables(domain=domain), domain // positions
            pool[:, tables.copies[:, 1]] = pool[:, tables.copies[:, 0]]
            is_own = tables.slot_mapping >= 0
            blocks, offsets = np.divmod(tables.slot_mapping[is_own], pool.shape[2])
            pool[:, blocks, offsets] = own_kv[head][:, is_own]
            parts[head].append(attend(own_queries[head], pool[0], pool[1], tables))
        return np.concatenate([merge(group).output for group in parts], axis=1)


def _softmax(scores: Array) -> tuple[Array, Array]:
    """Weights and log-sum-exp along the last axis. Where all is -inf, the weights are 0."""
    sums = np.logaddexp.reduce(scores, axis=-1)
    return np.exp(scores - np.where(np.isneginf(sums), 0, sums)[..., None]), sums
