"""The bytes of one block's record. `docs/formats.md` has the format as a table."""

from __future__ import annotations

import itertools
import struct
import zlib
from dataclasses import dataclass
from typing import BinaryIO

import kvcore
from kvcore.errors import Error
from kvcore.limits import MAX_HEADER_BYTES

VERSION = 2
"""Part of every folder's and record's name, so that no release meets another version's."""
FIDELITIES = ("exact", "derived", "quantized")
"""From the best to the worst."""

_MAGIC = b"kvcblock"
_FIXED = struct.Struct("<8sHBBBIIIQQ32s32sI")
_CHECKSUM = struct.Struct("<I")
_MAX_NAME_BYTES = 255
_MAX_SERIAL = 2**63  # so that the next ones fit their field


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
        if len(codec) > _MAX_NAME_BYTES:
            raise RecordError(
                f"the codec's name has {len(codec)} bytes but a record has room for "
                f"{_MAX_NAME_BYTES}; give it a shorter one"
            )
        _check_size(len(codec), len(self.mark), len(self.tokens))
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
    _check_size(*lengths)
    codec, mark, tokens = (file.read(length) for length in lengths)
    if file.read(_CHECKSUM.size) != _CHECKSUM.pack(zlib.crc32(fixed + codec + mark + tokens)):
        raise RecordError(f"the header of {name} fails its checksum")
    try:
        codec_name = codec.decode()
    except UnicodeDecodeError:
        raise RecordError(f"{name} names no codec") from None
    if serial > _MAX_SERIAL:
        raise RecordError(f"{name} has a serial number that no store reaches")
    header = Header(
        key=key,
        parent=parent,
        serial=serial,
        depth=depth,
        mark=mark,
        tokens=tokens,
        codec=codec_name,
        fidelity=FIDELITIES[fidelity],
        payload_size=payload_size,
        payload_checksum=checksum,
        group=group,
    )
    if not _could_be_cached(header):
        raise RecordError(f"{name} has tokens or a mark that no prompt has")
    if header.name != name:
        raise RecordError(f"{name} holds the record {header.name}")
    return header


def _could_be_cached(header: Header) -> bool:
    """One record that the manager refuses would keep the whole tier from opening."""
    if header.mark:
        judge = kvcore.BlockManager(1, 1, tiers=[kvcore.Tier("judge", 1)])
        depth = min(header.depth, 1)
        try:
            judge.restore("judge", [0] * (depth + 1), {depth: header.mark}, depth)
        except kvcore.ArgumentError:
            return False
    return header.tokens[3::4].isascii()  # no token has its sign bit


def _check_size(*lengths: int) -> None:
    if (size := _FIXED.size + sum(lengths) + _CHECKSUM.size) > MAX_HEADER_BYTES:
        raise RecordError(
            f"a block's tokens and scope take {size:,} bytes but a record has room for "
            f"{MAX_HEADER_BYTES:,}; pass digests as labels, and split long documents"
        )


def read_payload(file: BinaryIO, header: Header, out: memoryview) -> None:
    """Fills `out` with what follows the header. If it raises, `out` may hold anything."""
    if header.payload_size != len(out) or file.readinto(out) != len(out):  # type: ignore[attr-defined]
        raise RecordError(f"the payload of {header.name} does not have {len(out)} bytes")
    if zlib.crc32(out) != header.payload_checksum:
        raise RecordError(f"the payload of {header.name} fails its checksum")
