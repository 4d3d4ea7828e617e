"""Encodes a manager's events as vLLM's."""

from __future__ import annotations

import hashlib
import re
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import msgspec
import numpy as np

from kvcore._core import _pack_hashes, _pack_tokens
from kvcore.cluster.wire.copies import Copies
from kvcore.cluster.wire.labels import spell
from kvcore.errors import ArgumentError, ArgumentTypeError
from kvcore.results import CacheEvent

_MEDIUMS = {"device": "GPU", "host": "CPU", "cpu": "CPU", "pool": "CPU"}
# What an event costs besides its blocks, in tokens' worth of bytes; and a block besides its tokens.
_EVENT_COST, _BLOCK_COST = 32, 2
_LAYOUT = ("kind", "window", "sinks", "chunk")  # they decide which blocks a hit needs


class Writer:
    """Makes the payloads of one stream. Give it all of that stream's events, in order.

    `tiers` are the manager's names, and `mediums` says what other consumers call them. A payload
    has about `max_tokens` tokens at most, so that neither end spends long on one.
    """

    def __init__(
        self,
        block_size: int,
        tiers: Iterable[str] = ("device",),
        *,
        mediums: Mapping[str, str] | None = None,
        rank: int = 0,
        max_tokens: int = 1 << 16,
    ) -> None:
        if not isinstance(mediums, Mapping | None):
            raise ArgumentTypeError(f"mediums is {mediums!r} but must be a dict from tier to name")
        self._mediums = {tier: _MEDIUMS.get(tier, "STORAGE") for tier in tiers}
        for tier, medium in (mediums or {}).items():
            if tier not in self._mediums:
                raise ArgumentError(f"mediums has {tier!r}, but the tiers are {[*self._mediums]}")
            if not isinstance(medium, str) or not medium.isidentifier():
                raise ArgumentError(
                    f"the medium of {tier!r} is {medium!r} but must be a name such as 'CPU'"
                )
            self._mediums[tier] = medium
        if not isinstance(rank, int) or not 0 <= rank < 2**31:
            raise ArgumentError(f"rank is {rank!r} but must be an integer from 0 to {2**31 - 1}")
        self._block_size, self._rank, self._max_tokens = block_size, int(rank), max_tokens
        # Other consumers see one place where several tiers have one medium.
        self._shared = {name for name, n in Counter(self._mediums.values()).items() if n > 1}
        self._copies = Copies()

    def encode(self, events: Iterable[CacheEvent]) -> Iterator[bytes]:
        """The payloads for some events, each to be sent under the next sequence number."""
        batch: list[dict[str, Any]] = []
        cost = 0
        for event in events:
            for piece in self._pieces(event):
                blocks = len(piece.hashes) + len(piece.group_hashes)
                more = _EVENT_COST + _BLOCK_COST * blocks + len(piece.tokens)
                if batch and cost + more > self._max_tokens:
                    yield self._payload(batch)
                    batch, cost = [], 0
                batch.append(self._fields(piece))
                cost += more
        if batch:
            yield self._payload(batch)

    def _payload(self, batch: list[dict[str, Any]]) -> bytes:
        return msgspec.msgpack.encode((time.time(), batch, self._rank))

    def _pieces(self, event: CacheEvent) -> Iterator[CacheEvent]:
        size = self._block_size
        most = max(1, self._max_tokens // (size + _BLOCK_COST))
        blocks = max(len(event.hashes), len(event.group_hashes))
        if blocks <= most:
            yield event
            return
        for at in range(0, blocks, most):
            others, goes_on = event.group_hashes[at : at + most], 0 < at < len(event.hashes)
            yield replace(
                event,
                hashes=event.hashes[at : at + most],
                parent=int(event.hashes[at - 1]) if goes_on else event.parent,
                start=event.start + at,
                tokens=event.tokens[at * size : (at + most) * size],
                media=() if at else event.media,
                layout=() if at else event.layout,
                groups=event.groups if len(others) else (),
                group_hashes=others,
            )

    def _fields(self, event: CacheEvent) -> dict[str, Any]:
        if event.kind == "cleared":
            self._copies.clear()
            return {"type": "AllBlocksCleared"}
        if event.kind == "overflow":
            raise ArgumentError("an overflow cannot be sent; send the manager's snapshot instead")
        if event.tier not in self._mediums:
            raise ArgumentError(f"tier is {event.tier!r} but must be one of {[*self._mediums]}")
        medium = self._mediums[event.tier]
        fields = (self._stored if event.kind == "stored" else self._removed)(event, medium)
        # These stay out of vLLM's fields, where a consumer that knows no groups would take a
        # window's removal for the whole block's.
        own = fields["kvcore"]
        if event.groups:
            own["groups"] = event.groups
            if not np.array_equal(event.group_hashes, event.hashes):
                own["group_hashes"] = msgspec.Raw(_pack_hashes(event.group_hashes))
        if event.layout:
            own["layout"] = [
                {name: value for name in _LAYOUT if (value := getattr(group, name))}
                for group in event.layout
            ]
        return fields

    def _removed(self, event: CacheEvent, medium: str) -> dict[str, Any]:
        hashes: msgspec.Raw | list[int] = msgspec.Raw(_pack_hashes(event.hashes))
        own: dict[str, Any] = {"tier": event.tier}
        if medium in self._shared:
            own["hashes"], hashes = hashes, self._copies.remove(medium, event.hashes.tolist())
        return {"type": "BlockRemoved", "block_hashes": hashes, "medium": medium, "kvcore": own}

    def _stored(self, event: CacheEvent, medium: str) -> dict[str, Any]:
        blocks = len(event.hashes)
        if medium in self._shared:
            self._copies.add(medium, event.hashes.tolist())
        adapter = None if event.adapter is None else spell(event.adapter)
        media = [(start, end, spell(digest)) for start, end, digest in event.media]
        fields: dict[str, Any] = {
            "type": "BlockStored",
            "block_hashes": msgspec.Raw(_pack_hashes(event.hashes)),
            "parent_block_hash": event.parent or None,
            "token_ids": msgspec.Raw(_pack_tokens(event.tokens)),
            "block_size": self._block_size,
            "lora_id": None,
            "medium": medium,
            "lora_name": adapter,
            "kvcore": {"tier": event.tier, "start": event.start, "media": media},
        }
        # vLLM's order: the adapter on every block, then media, then the salt on the very first.
        every: list[Any] = [] if adapter is None else [adapter]
        first = every + [(name, start - event.start * self._block_size) for start, _, name in media]
        if event.salt is not None:
            fields["cache_salt"] = spell(event.salt)
            if not event.parent:
                first.append(fields["cache_salt"])
        if first and blocks:
            fields["extra_keys"] = [first] + [every or None] * (blocks - 1)
        if media:
            objects = [{"mm_hash": _media_number(name), "offsets": []} for _, _, name in media]
            fields["block_mm_infos"] = [{"mm_objects": objects}] + [None] * (blocks - 1)
        return fields


def _media_number(digest: str) -> int:
    """Dynamo's 64 bits for a digest: the start of a SHA-256, which is made if it is not one."""
    if not re.fullmatch("[0-9a-f]{64}", digest):
        digest = hashlib.sha256(digest.encode()).hexdigest()
    return int(digest[:16], 16)
