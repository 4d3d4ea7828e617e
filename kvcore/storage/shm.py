"""Keys and values in shared memory, for all the processes of one machine at once.

The segment is a table of entries and a page for each. A value takes one page, or several if it is
larger. Each piece may lie in either of two buckets, chosen by its key, and evicts the oldest there.

There is no lock on the whole, and no state that a killed process could leave half changed:

- A page and its entry are filled only under that page's exclusive lock, and read under its shared
  one. The kernel drops a dead process's locks. Nobody waits for one: a reader misses, and a writer
  takes another page.
- `tag` is zeroed before anything else is written, and set after everything else. So under the lock
  a page with a tag is whole, and one without is free.
- Zeroing a tag and setting `used` need no lock, as the worst that they can do is cost a hit.
"""

from __future__ import annotations

import errno
import hashlib
import math
import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from numbers import Integral

import numpy as np
from numpy.typing import NDArray

from kvcore.errors import ArgumentError, ArgumentTypeError
from kvcore.storage.backend import Buffer
from kvcore.storage.buffers import Bytes, as_bytes
from kvcore.storage.shm_segment import ENTRY_BYTES, HEADER_BYTES, Locks, Segment, pool_path

_WAYS = 64  # pages in a bucket
_KEY_BYTES = 64
_ALIGNMENT = 64
_NEVER = 2**63 - 1
_ENTRY = np.dtype(
    [
        ("tag", "i8"),  # a hash of the key and the piece's number; 0 if the page is free
        ("used", "i8"),  # nanoseconds
        ("expires", "i8"),
        ("serial", "i8"),  # the same for all pieces of one write
        ("length", "i8"),  # of the whole value
        ("name", "V88"),  # the key and the piece's number in full
    ]
)


def segment_bytes(pages: int, page_bytes: int) -> int:
    """The `nbytes` of a pool with that many pages."""
    return HEADER_BYTES + pages * (ENTRY_BYTES + _aligned(page_bytes))


class SharedMemory:
    """A `Backend` in the pool called `name`, which is made if need be and outlives the process.

    `nbytes` bounds the whole segment. A value of at most `page_bytes` is read without a copy.
    Without `nbytes` the pool must exist. Sizes that are given must be those that it has.
    `mode` is the file's, and the most that an existing one may allow.

    Attributes:
        path: The segment's file.
        pages: How many it has.
    """

    def __init__(
        self,
        name: str | os.PathLike[str] = "default",
        nbytes: int | None = None,
        page_bytes: int | None = None,
        *,
        mode: int = 0o600,
        clock: Callable[[], float] = time.time,
    ) -> None:
        self.path = pool_path(name)
        for option, value in (("nbytes", nbytes), ("page_bytes", page_bytes)):
            if value is not None and not isinstance(value, Integral):
                raise ArgumentTypeError(f"{option} is {value!r} but must be an integer")
            if value is not None and not 0 < value < 2**62:
                raise ArgumentError(f"{option} is {value} but must be from 1 to {2**62 - 1}")
        if mode not in (0o600, 0o660, 0o666):
            raise ArgumentError(f"mode is {mode!r} but must be 0o600, 0o660 or 0o666")
        if nbytes is not None and page_bytes is None and not os.path.lexists(self.path):
            page_bytes = 2**16
        page_bytes = page_bytes and _aligned(int(page_bytes))
        if nbytes is not None and nbytes < (least := segment_bytes(1, page_bytes or 1)):
            raise ArgumentError(
                f"the pool has {nbytes} bytes but needs {least} for one page; make it larger"
            )
        self._segment = segment = Segment(self.path, nbytes and int(nbytes), page_bytes, mode)
        self.nbytes, self.page_bytes, self._clock = segment.nbytes, segment.page_bytes, clock
        self.pages = (self.nbytes - HEADER_BYTES) // (ENTRY_BYTES + self.page_bytes)
        self._table: _Table | None = _Table(segment, self.pages)

    def has(self, keys: Sequence[bytes]) -> list[bool]:
        """Counts as a use. In every call the later keys count as older, so that a prefix loses
        its tail before its head."""
        table, now, found = self._opened(), self._now(), []
        with self._segment.locks():
            for place, key in enumerate(keys):
                pages = table.value(key, now, None)
                table.used[pages] = now - place
                found.append(bool(pages))
        return found

    def read(self, keys: Sequence[bytes], take: Callable[[int, memoryview | None], None]) -> None:
        table, start = self._opened(), self._now()
        with self._segment.locks() as locks:
            for place, key in enumerate(keys):
                pages = table.value(key, self._now(), locks)
                table.used[pages] = start - place
                take(place, table.view(pages) if pages else None)
                locks.drop()

    def write(
        self, items: Iterable[tuple[bytes, Sequence[Buffer]]], ttl: float | None = None
    ) -> None:
        if ttl is not None and not 0 < ttl < math.inf:
            raise ArgumentError(f"ttl is {ttl} but must be a positive number of seconds, or None")
        table, start = self._opened(), self._now()
        with self._segment.locks() as locks:
            for place, (key, parts) in enumerate(items):
                now = self._now()
                expires = _NEVER if ttl is None else min(now + int(ttl * 1e9), _NEVER)
                flat = [as_bytes(part, "a value") for part in parts]
                table.put(key, flat, locks, now, start - place, expires)

    def delete(self, keys: Sequence[bytes]) -> None:
        table = self._opened()
        with self._segment.locks():
            for key in keys:
                table.remove(key)

    def used_pages(self) -> int:
        """Those that hold a value, or a piece of one, that has not expired."""
        table = self._opened()
        with self._segment.locks():
            return int(np.count_nonzero((table.tags != 0) & (table.expires > self._now())))

    def close(self) -> None:
        """Leaves the pool, with all that it holds, to the other processes and to later ones."""
        self._table = None
        self._segment.close()

    def __enter__(self) -> SharedMemory:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _opened(self) -> _Table:
        if (table := self._table) is None:
            raise OSError(errno.EBADF, f"the pool {self.path} is closed")
        return table

    def _now(self) -> int:
        return int(self._clock() * 1e9)


class _Piece:
    """Where one page of a value is looked for."""

    def __init__(self, key: bytes, number: int) -> None:
        if len(key) > _KEY_BYTES:
            raise ArgumentError(f"a key has {len(key)} bytes but may have {_KEY_BYTES}")
        name = bytes([len(key)]) + key + number.to_bytes(8, "little")
        self.name = name.ljust(_ENTRY["name"].itemsize, b"\0")
        self.hash = int.from_bytes(hashlib.blake2b(name, digest_size=16).digest(), "little")
        self.tag = self.hash >> 65 | 1


class _Table:
    def __init__(self, segment: Segment, pages: int) -> None:
        entries = np.frombuffer(segment.memory, _ENTRY, pages, HEADER_BYTES)
        self.tags, self.used, self.expires = entries["tag"], entries["used"], entries["expires"]
        self._serials, self._lengths = entries["serial"], entries["length"]
        self._names, self._width = entries["name"], segment.page_bytes
        start = HEADER_BYTES + entries.nbytes
        data = np.frombuffer(segment.memory, np.uint8, pages * self._width, start)
        self._data = data.reshape(pages, self._width)
        self._buckets = np.array_split(np.arange(pages), max(1, pages // _WAYS))

    def value(self, key: bytes, now: int, locks: Locks | None) -> list[int]:
        """The pages of a whole value, or none. With `locks`, they stay as they are until those
        are dropped; without, the answer is only likely."""
        pages: list[int] = []
        while not pages or len(pages) < self._count(int(self._lengths[pages[0]])):
            piece = _Piece(key, len(pages))
            for page in self._matches(piece):
                if locks is not None and not locks.take(page, exclusive=False):
                    if self.tags[page] == piece.tag:  # it is being evicted, perhaps very slowly
                        self.tags[page] = 0
                    continue
                same = not pages or self._serials[page] == self._serials[pages[0]]
                live = self.tags[page] == piece.tag and self.expires[page] > now
                named = self._names[page].tobytes() == piece.name
                if same and live and named and self._lengths[page] >= 0:
                    pages.append(page)
                    break
            else:
                return []
        return pages

    def view(self, pages: list[int]) -> memoryview:
        data = self._data[pages[0]] if len(pages) == 1 else self._data[pages].reshape(-1)
        return data[: self._lengths[pages[0]]].data.toreadonly()

    def put(
        self, key: bytes, parts: list[Bytes], locks: Locks, now: int, used: int, expires: int
    ) -> None:
        length, serial = sum(map(len, parts)), int.from_bytes(os.urandom(7), "little")
        if self._count(length) > len(self._data):
            raise OSError(errno.ENOSPC, f"a value of {length} bytes is larger than the pool")
        self.remove(key)
        written: list[tuple[int, _Piece]] = []
        for number in range(self._count(length)):
            piece = _Piece(key, number)
            page = self._claim(piece, locks, now, [page for page, _ in written])
            self.tags[page] = 0
            _copy(parts, number * self._width, self._data[page])
            self.used[page], self.expires[page] = used, expires
            self._serials[page], self._lengths[page] = serial, length
            self._names[page] = np.void(piece.name)
            written.append((page, piece))
        for page, piece in written:
            locks.take(page, exclusive=False)  # so it can be read even if this process stops here
            self.tags[page] = piece.tag
        locks.drop()
        # Others may have written this key at the same time. All agree on which copy stays.
        for _, piece in written:
            self.tags[sorted(self._matches(piece), key=self._serials.item)[:-1]] = 0

    def remove(self, key: bytes) -> None:
        for page in self._matches(_Piece(key, 0)):
            count = min(self._count(int(self._lengths[page])), len(self._data))
            self.tags[page] = 0
            for number in range(1, count):
                self.tags[self._matches(_Piece(key, number))] = 0

    def _count(self, length: int) -> int:
        return max(1, -(-length // self._width))

    def _homes(self, piece: _Piece) -> list[NDArray[np.intp]]:
        count = len(self._buckets)
        if count == 1:
            return self._buckets
        rest, first = divmod(piece.hash, count)
        return [self._buckets[first], self._buckets[(first + 1 + rest % (count - 1)) % count]]

    def _matches(self, piece: _Piece) -> list[int]:
        homes = self._homes(piece)
        return [page for home in homes for page in home[self.tags[home] == piece.tag].tolist()]

    def _claim(self, piece: _Piece, locks: Locks, now: int, own: list[int]) -> int:
        """Locks a page. Another writer may have filled the chosen one just before, so the choice is
        checked under the lock, and made anew if it no longer holds."""
        while True:
            for page, serial in self._victims(piece, now):
                if page not in own and locks.take(page, exclusive=True):
                    if self.tags[page] == 0 or self._serials[page] == serial:
                        return page
                    locks.give_back(page)
                    break
            else:
                raise OSError(
                    errno.EBUSY, "every page of the pool that could take the value is in use"
                )

    def _victims(self, piece: _Piece, now: int) -> Iterator[tuple[int, int | None]]:
        """Free pages, those of the emptier bucket first, and then the least recently used. Each
        comes with the serial of the value that may be evicted from it."""
        homes = self._homes(piece)
        pages = np.concatenate(homes)
        # First, and only of whole pages: a value that is written from here on is not among them.
        serials, tags = self._serials[pages], self.tags[pages]
        evictable = dict(zip(pages[tags != 0].tolist(), serials[tags != 0].tolist(), strict=True))
        free = [home[(self.tags[home] == 0) | (self.expires[home] <= now)] for home in homes]
        for choice in sorted(free, key=len, reverse=True):
            yield from ((page, evictable.get(page)) for page in choice.tolist())
        used = self.used[pages]
        used[used > now + 60 * 10**9] = 0  # damaged, or the clock was set back
        for page in pages[np.argsort(used, kind="stable")].tolist():
            yield page, evictable.get(page)


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def _copy(parts: list[Bytes], skip: int, page: Bytes) -> None:
    """Fills `page` from the concatenated parts, less their first `skip` bytes."""
    for part in parts:
        chunk = part[skip : skip + len(page)]
        page[: len(chunk)] = chunk
        skip, page = max(0, skip - len(part)), page[len(chunk) :]
