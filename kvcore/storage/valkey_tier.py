"""A shared tier on Valkey or Redis."""

from __future__ import annotations

from dataclasses import dataclass, field

from kvcore.extras import require
from kvcore.storage.backend import Backend
from kvcore.storage.shared import SharedTier
from kvcore.storage.valkey_url import parse_url


@dataclass(frozen=True)
class ValkeyTier(SharedTier):
    url: str = field(repr=False)
    """Of a single server, or of any node of a cluster. It may hold a password."""

    def connect(self) -> Backend:
        self._check_seconds()
        endpoint = parse_url(self.url)
        require("valkey", "valkey")
        from kvcore.storage.valkey_backend import ValkeyBackend

        return ValkeyBackend(endpoint, self.timeout)

    def _address(self) -> str:
        endpoint = parse_url(self.url)
        return f"{endpoint.address} {endpoint.options['db']}"
