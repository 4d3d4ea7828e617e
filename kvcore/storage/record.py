"""The bytes of one block's record. `docs/storage.md` has the format as a table."""

from __future__ import annotations

import itertools
import struct
import zlib
from dataclasses import dataclass
from typing import BinaryIO

from kvcore.errors import Error

VERSION = 2
FIDELITIES = ("exact", "derived", "quantized")
"""From the best to the worst."""

_MAGIC = b"kvcblock"
_FIXED = struct.Struct("<8sHBBBIIIQQ32s32sI")
_CHECKSUM = struct.Struct("<I")


class RecordError(Error):
    """A block's record is not what was written, or cannot be written."""


@dataclass(frozen=True, slots=True)
class Header:
    key: bytes
    parent: bytes
    serial: int
    """Counts a store's writes, so that two copies of a block never share a file."""
    depth: int
    mark: bytes
    tokens: bytes
    codec: str
    fidelity: str
    payload_size: int
    payload_checksum: int
    group: int = 0
    """The groups' records of one block have the same key."""

    @property
    def name(self) -> str:
        return f"{self.key.hex()}-{self.serial:016x}.kv"

    def pack(self) -> bytes:
        codec = self.codec.encode()
        fixed = _FIXED.pack(
            _MAGIC,
            VERSION,
            self.group,
            FIDELITIES.index(self.fidelity),
            len(codec),
            len(self.mark),
            len(self.tokens),
            self.depth,
            self.payload_size,
            self.serial,
            self.key,
            self.parent,
            self.payload_checksum,
        )
        body = fixed + codec + self.mark + self.tokens
        return body + _CHECKSUM.pack(zlib.crc32(body))


def stretches(headers: list[Header]) -> list[list[Header]]:
    """Divides one group's blocks at each gap, and where the codec or the fidelity changes."""
    alike = itertools.groupby(
        enumerate(headers), lambda item: (item[1].depth - item[0], item[1].codec, item[1].fidelity)
    )
    return [[header for _, header in items] for _, items in alike]


def header_size(codec: str, block_size: int) -> int:
    """Without a mark."""
    return _FIXED.size + len(codec.encode()) + 4 * block_size + _CHECKSUM.size


def read_header(file: BinaryIO, name: str, size: int) -> Header:
    """Reads the header of the file called `name`, and checks that `size` bytes is all of it."""
    fixed = file.read(_FIXED.size)
    if len(fixed) < _FIXED.size:
        raise RecordError(f"{name} is cut short")
    magic, version, group, fidelity, *rest = _FIXED.unpack(fixed)
    *lengths, depth, payload_size, serial, key, parent, checksum = rest
    if (magic, version) != (_MAGIC, VERSION) or fidelity >= len(FIDELITIES):
        raise RecordError(f"{name} is not a record of version {VERSION}")
    # Before the lengths are used, so that a damaged one cannot ask for gigabytes.
    if (expected := _FIXED.size + sum(lengths) + _CHECKSUM.size + payload_size) != size:
        raise RecordError(f"{name} has {size} bytes but its header says {expected}")
    codec, mark, tokens = (file.read(length) for length in lengths)
    if file.read(_CHECKSUM.size) != _CHECKSUM.pack(zlib.crc32(fixed + codec + mark + tokens)):
        raise RecordError(f"the header of {name} fails its checksum")
    header = Header(
        key=key,
        parent=parent,
        serial=serial,
        depth=depth,
        mark=mark,
        tokens=tokens,
        codec=codec.decode(errors="replace"),
        fidelity=FIDELITIES[fidelity],
        payload_size=payload_size,
        payload_checksum=checksum,
        group=group,
    )
    if header.name != name:
        raise RecordError(f"{name} holds the record {header.name}")
    return header


def read_payload(file: BinaryIO, header: Header, out: memoryview) -> None:
    """Fills `out` with what follows the header. If it raises, `out` may hold anything."""
    if header.payload_size != len(out) or file.readinto(out) != len(out):  # type: ignore[attr-defined]
        raise RecordError(f"the payload of {header.name} does not have {len(out)} bytes")
    if zlib.crc32(out) != header.payload_checksum:
        raise RecordError(f"the payload of {header.name} fails its checksum")
