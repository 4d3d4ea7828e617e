"""The records of a shared store that one engine has written or found."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from kvcore.storage.drops import Stored
from kvcore.storage.marker import Marker
from kvcore.storage.record import Header
from kvcore.storage.shared_records import Form, form_of


@dataclass(slots=True, eq=False)
class Slot(Stored):
    header: Header
    """The one that its record must have."""
    markers: Mapping[bytes, Marker]
    """By name, as they were when the record was last known to be valid."""

    def is_valid(self, markers: Mapping[bytes, Marker]) -> bool:
        """Is it certain, from the markers as they are now, that no drop has covered it?"""
        for name, then in self.markers.items():
            now = markers[name]
            if now.renewed != then.renewed or (self.header.serial and now.nonce != then.nonce):
                return False
        return now.entries == then.entries


class View:
    """An entry lasts until the manager reuses its slot, so the manager may have forgotten it."""

    def __init__(self) -> None:
        self._by_offset: dict[int, Slot] = {}
        self._by_block: dict[tuple[bytes, Form], Slot] = {}  # since the last `clear`

    def __getitem__(self, offset: int) -> Slot:
        return self._by_offset[offset]

    def __iter__(self) -> Iterator[Slot]:
        return iter(self._by_offset.copy().values())

    def find(self, key: bytes, form: Form) -> Slot | None:
        return self._by_block.get((key, form))

    def put(self, offset: int, slot: Slot) -> None:
        earlier = self._by_offset.get(offset)
        if earlier is not None and self._by_block.get(_block(earlier)) is earlier:
            self._by_block.pop(_block(earlier), None)
        self._by_offset[offset] = self._by_block[_block(slot)] = slot

    def clear(self) -> None:
        """Reads that are in flight still find their slots."""
        self._by_block.clear()


def _block(slot: Slot) -> tuple[bytes, Form]:
    return slot.key, form_of(slot.header)
