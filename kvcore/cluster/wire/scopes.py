"""Gives vLLM's offloaded blocks the scope that their events leave out."""

from __future__ import annotations

from collections.abc import Container

from kvcore.cluster.wire.labels import Label
from kvcore.results import CacheEvent

Scope = tuple[Label | None, Label | None]
"""A salt and an adapter."""

_RECENT = 1 << 14


class Scopes:
    """Remembers the blocks at which a scope begins. The blocks after them inherit it.

    Such a block is a prompt's first, with its salt and adapter, or its first with media, which has
    the scope `None` because no lookup can name it. It is remembered while it is `held` or among
    the most recent, since an offload may be announced after the device's copy has gone.
    """

    def __init__(self, held: Container[int]) -> None:
        self._held, self._limit = held, 2 * _RECENT
        self._scopes: dict[int, Scope | None] = {}

    def __contains__(self, block: int) -> bool:
        return block in self._scopes

    def note(self, block: int, scope: Scope | None) -> None:
        self._scopes.pop(block, None)
        self._scopes[block] = scope
        if len(self._scopes) > self._limit:
            for old in list(self._scopes)[:-_RECENT]:
                if old not in self._held:
                    del self._scopes[old]
            self._limit = 2 * len(self._scopes)

    def restore(self, event: CacheEvent) -> int:
        """Sets an event's salt and adapter, and returns how many blocks come before any media."""
        for count, block in enumerate(event.hashes.tolist()):
            if block in self._scopes:
                if (scope := self._scopes[block]) is None:
                    return count
                event.salt, event.adapter = scope
        return len(event.hashes)
