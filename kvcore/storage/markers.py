"""One engine's reading and writing of a shared store's markers."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Sequence
from dataclasses import replace

from kvcore.storage.backend import Backend
from kvcore.storage.marker import MISSING, RESET, Entry, Marker
from kvcore.storage.outbox import Outbox

_LIFETIMES = 64  # of a record, for which a marker lasts


class Markers:
    """Any thread may call it. A backend has no transactions, so one engine may overwrite another's
    change, or the marker may be lost. Each engine therefore remembers the drops that it has made or
    repeated, and adds them again to a marker that it finds without them.
    """

    def __init__(self, outbox: Outbox, ttl: float | None) -> None:
        self.outbox, self._ttl = outbox, ttl and ttl * _LIFETIMES
        self._lock = threading.Lock()  # around every change of a marker
        self._known: dict[bytes, dict[bytes, Entry]] = {}  # by the marker's name, and by `last`
        self._reset: tuple[bytes, Marker, bytes] | None = None  # name, marker before, nonce after

    def read(
        self, backend: Backend, names: Iterable[bytes], *, create: bool = False
    ) -> dict[bytes, Marker]:
        self.deliver(backend)
        found = _fetch(backend, list(names))
        for name, marker in found.items():
            if (create and not marker.nonce) or self.lacking(name, marker):
                with self._lock:
                    found[name] = self._mend(backend, name)
        return found

    def lacking(self, name: bytes, marker: Marker) -> list[Entry]:
        """The drops that this engine knows and that marker does not."""
        return [entry for entry in list(self._known.get(name, {}).values()) if marker.lacks(entry)]

    def knows(self, name: bytes, entry: Entry) -> bool:
        known = self._known.get(name, {}).get(entry.last)
        return known is not None and known.time >= entry.time

    def note(self, name: bytes, entry: Entry) -> None:
        """This engine has nothing left that the drop covers."""
        if not self.knows(name, entry):
            self._known.setdefault(name, {})[entry.last] = entry

    def deliver(self, backend: Backend) -> None:
        """Empties the outbox, or raises."""
        if not self.outbox.letters:
            return
        with self._lock:
            for letter in list(self.outbox.letters):
                name, entry = letter
                before = _fetch(backend, [name])[name]
                # Another engine's clock may be ahead.
                latest = max([before.renewed, *(each.time for each in before.entries)])
                entry = entry._replace(time=max(entry.time, latest + 1))
                after = before.after(entry)
                if entry.last == RESET:
                    self._reset = name, self._before_reset(name, before) or before, after.nonce
                else:
                    self.note(name, entry)
                try:
                    self._write(backend, name, after)
                except (ConnectionError, TimeoutError):
                    raise
                except OSError:  # a store that is full can still delete
                    backend.delete([name])
                self.outbox.remove(letter)

    def undo_reset(self, backend: Backend, name: bytes) -> None:
        """Gives the records from before this engine's reset back to the engines that still have
        those weights, unless another has renewed the marker since."""
        with self._lock:
            marker = _fetch(backend, [name])[name]
            if (before := self._before_reset(name, marker)) is not None:
                nonce = before.nonce or marker.nonce
                self._write(backend, name, replace(marker, nonce=nonce, renewed=before.renewed))

    def end_reset(self) -> None:
        """The last reset can no longer be undone."""
        self._reset = None

    def _before_reset(self, name: bytes, marker: Marker) -> Marker | None:
        if self._reset is None or (self._reset[0], self._reset[2]) != (name, marker.nonce):
            return None
        return self._reset[1]

    def _mend(self, backend: Backend, name: bytes) -> Marker:
        marker = found = _fetch(backend, [name])[name]
        for entry in sorted(self.lacking(name, marker), key=lambda each: each.time):
            marker = marker.after(entry)
        if marker is found and marker.nonce:
            return marker
        self._write(backend, name, marker := marker if marker.nonce else Marker())
        # If another engine has made it at the same time, both should go on with the one that stays.
        stayed = _fetch(backend, [name])[name]
        return stayed if stayed.nonce and not self.lacking(name, stayed) else marker

    def _write(self, backend: Backend, name: bytes, marker: Marker) -> None:
        backend.write([(name, [marker.pack()])], self._ttl)
        known = self._known.get(name, {})
        for last, entry in list(known.items()):
            if entry.time < marker.renewed and last not in marker.latest:
                known.pop(last, None)


def _fetch(backend: Backend, names: Sequence[bytes]) -> dict[bytes, Marker]:
    found = dict.fromkeys(names, MISSING)

    def take(index: int, value: memoryview | None) -> None:
        found[names[index]] = Marker.unpack(bytes(value or b""))

    backend.read(names, take)
    return found
