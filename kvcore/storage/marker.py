"""The value that says which of a scope's records in a shared store are valid.

A backend cannot list its keys, so a drop cannot delete what it covers. Instead a record's name
includes a generation, which is derived from the markers of its scope, and a drop changes a marker.
A marker that is lost is replaced by a new random one. So its loss costs hits, and never brings
dropped records back.
"""

from __future__ import annotations

import base64
import functools
import hashlib
import os
import struct
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from kvcore.storage.drops import Owner

KEY_BYTES = 16
SCOPE = bytes(KEY_BYTES)
"""In place of an entry's key, where a drop covers the marker's whole scope."""
ENTRY = struct.Struct(f"<{KEY_BYTES}sQ")

_MAGIC = b"kvcmark1"
_HEAD = struct.Struct("<8s8sQ")
_MOST_ENTRIES = 512


class Entry(NamedTuple):
    """One drop."""

    key: bytes
    """The head of the key of the first block that has gone."""
    time: int


@dataclass(frozen=True)
class Marker:
    nonce: bytes = field(default_factory=lambda: os.urandom(8))
    """Empty in the stand-in for a marker that the store does not have."""
    renewed: int = 0
    """The nonce is younger than every drop up to this time."""
    entries: tuple[Entry, ...] = ()

    @staticmethod
    def name(root: bytes, scope: Owner) -> bytes:
        digest = hashlib.sha256(root + scope.salt + scope.adapter).digest()
        return b"kvcore:m:" + base64.urlsafe_b64encode(digest).rstrip(b"=")

    @staticmethod
    @functools.lru_cache(256)
    def unpack(value: bytes) -> Marker:
        """A damaged one is as good as lost."""
        body, size = value[:-4], len(value) - 4 - _HEAD.size
        is_whole = size >= 0 and size % ENTRY.size == 0 and value[-4:] == _checksum(body)
        if not is_whole or not body.startswith(_MAGIC):
            return MISSING
        _, nonce, renewed = _HEAD.unpack_from(body)
        return Marker(
            nonce, renewed, tuple(map(Entry._make, ENTRY.iter_unpack(body[_HEAD.size :])))
        )

    def pack(self) -> bytes:
        body = _HEAD.pack(_MAGIC, self.nonce, self.renewed)
        body += b"".join(ENTRY.pack(*entry) for entry in self.entries)
        return body + _checksum(body)

    @functools.cached_property
    def latest(self) -> dict[bytes, Entry]:
        """The latest entry for each key."""
        return {entry.key: entry for entry in sorted(self.entries, key=lambda each: each.time)}

    @property
    def has_cuts(self) -> bool:
        """Was a prefix dropped?"""
        return len(self.latest) > (SCOPE in self.latest)

    def lacks(self, entry: Entry) -> bool:
        listed = self.latest.get(entry.key)
        return entry.time > max(self.renewed, listed.time if listed else 0)

    def after(self, entry: Entry) -> Marker:
        if entry.key == SCOPE:
            later = [each for each in self.entries if each.time > entry.time]
            return Marker(renewed=entry.time, entries=(entry, *later))
        if len(self.entries) < _MOST_ENTRIES:
            return replace(self if self.nonce else Marker(), entries=(*self.entries, entry))
        # A new nonce covers them all. The newer half stays, for engines that have yet to see it.
        entries = sorted((*self.entries, entry), key=lambda each: (each.key == SCOPE, each.time))
        half = len(entries) // 2
        return Marker(renewed=max(self.renewed, entries[half].time), entries=tuple(entries[half:]))


MISSING = Marker(b"")


def generations(markers: Sequence[Marker], keys: Sequence[bytes]) -> list[tuple[int, ...]]:
    """For each of a prompt's blocks, the generations that a valid record may have, the one to write
    first. If no marker has cuts, the keys need not begin with the first block's.

    Generation 0 has the records of kvcore 0.1.0, which are valid until any drop covers them.
    """
    seed = b"".join(marker.nonce for marker in markers)
    has_all, is_first = all(m.nonce for m in markers), not any(m.renewed for m in markers)
    cuts, valid = markers[-1].latest, []
    current = (_number(seed),) * has_all + (0,) * is_first
    for key in keys:
        if cuts and (cut := cuts.get(key[:KEY_BYTES])):
            seed += key + cut.time.to_bytes(8, "little")
            current = (_number(seed),) * has_all
        valid.append(current)
    return valid


def _number(seed: bytes) -> int:
    return int.from_bytes(hashlib.sha256(seed).digest()[:8], "little") >> 1 | 1


def _checksum(body: bytes) -> bytes:
    return zlib.crc32(body).to_bytes(4, "little")
