"""How drops pass between one engine and the others on a shared store."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import numpy as np
from numpy.typing import NDArray

from kvcore.storage import keys
from kvcore.storage.drops import Drop, Owner
from kvcore.storage.marker import KEY_BYTES, RESET, SCOPE, Entry, Marker
from kvcore.storage.markers import Markers
from kvcore.storage.outbox import Letter


class SharedDrops:
    """It turns this engine's drops into markers' entries, and other engines' entries into drops.

    An entry has only hashes. So the drop of a prefix is recognised when a prompt that begins with
    that prefix is probed for or written.
    """

    def __init__(self, markers: Markers, root: bytes, block_size: int) -> None:
        self.markers, self._root, self._block_size = markers, root, block_size
        self._unrepeated: dict[Letter, Drop] = {}

    def names(self, marks: Mapping[int, bytes]) -> list[bytes]:
        """Those of a prompt's markers."""
        return [Marker.name(self._root, scope) for scope in Owner.of(marks).scopes()]

    def letter(self, drop: Drop) -> Letter:
        last = first = RESET if drop.is_reset else SCOPE
        if gone := drop.keys(keys.sha256, self._root, self._block_size):
            last, first = gone[-1][:KEY_BYTES], gone[0][:KEY_BYTES]
        return self.names(drop.marks)[-1], Entry(last, first, drop.time)

    def hear(
        self,
        tokens: NDArray[np.int32],
        marks: Mapping[int, bytes],
        chain: list[bytes],
        markers: Mapping[bytes, Marker],
        may_have: Callable[[Drop], bool],
    ) -> bool:
        """Notes the drops of other engines that cover a prompt, whose blocks have the keys in
        `chain`. Returns whether this engine has yet to repeat any."""
        heard: dict[Letter, Drop] = {}
        for scope, (name, marker) in zip(Owner.of(marks).scopes(), markers.items(), strict=True):
            if entry := marker.latest.get(SCOPE):
                heard[name, entry] = Drop(tokens[:0], {0: b"".join(scope)}, 0, entry.time, True)
        for end, key in enumerate(chain if marker.cuts else (), 1):
            if entry := marker.latest.get(key[:KEY_BYTES]):
                own = {depth: mark for depth, mark in marks.items() if depth < end}
                prefix = tokens[: end * self._block_size]
                heard[name, entry] = Drop(prefix, own, end - 1, entry.time, True)
        is_behind = False
        for letter, drop in heard.items():
            if self.markers.knows(*letter):
                continue
            if may_have(drop):
                self._unrepeated[letter], is_behind = drop, True
            else:
                self.markers.note(*letter)
        return is_behind

    def repeat(self, apply: Callable[[Drop], None]) -> None:
        """Calls `apply` for each drop that it has heard of, on the engine's thread."""
        for letter, drop in self._unrepeated.copy().items():
            if not self.markers.knows(*letter):
                apply(drop)
                self.markers.note(*letter)
            del self._unrepeated[letter]
