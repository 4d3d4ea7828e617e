"""Moves blocks between a pool and byte buffers, with a codec on the way, and slots within a pool.

A built-in codec runs in C++, in one pass with the move and without the GIL. A call that raises has
written nothing. `path` forces one of `paths()`, which all give the same bits.
"""

from __future__ import annotations

from numbers import Integral
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from kvcore._core import kernels
from kvcore.errors import ArgumentError, ArgumentTypeError
from kvcore.storage.buffers import Bytes, as_bytes, as_offsets
from kvcore.storage.codecs import BuiltinCodec, CodecLike, PythonCodec, encodable, get_codec
from kvcore.storage.layout import BlockShape, Shape, interpreted, is_raw, native_shape
from kvcore.storage.pool import Pool
from kvcore.storage.rope import Rope

_PATHS = {
    name: path
    for name in ("avx512", "avx2", "neon", "portable")
    if kernels.is_supported(path := getattr(kernels.Path, name))
}


def paths() -> list[str]:
    """The instruction sets that this CPU can run the kernels with, best first."""
    return list(_PATHS)


def gather(
    pool: Pool,
    blocks: Any,
    codec: CodecLike,
    out: Any,
    offsets: Any,
    filled: int | None = None,
    *,
    path: str | None = None,
) -> None:
    """Encodes `blocks` of the pool into the buffer `out`, each at its byte offset.

    `filled` is the number of written slots in the last block. The rest are stored as zeros. A raw
    pool's blocks are moved only whole.
    """
    _check_pool(pool)
    codec, chosen = get_codec(codec), _path(path)
    out, offsets = as_bytes(out, "out", writable=True), as_offsets(offsets, "offsets")
    filled = _filled(filled, pool.shape)
    if isinstance(pool.native, kernels.RawPool) and codec.exact:
        kernels.gather_raw(pool.native, blocks, out, offsets)
        return
    shape, native = encodable(codec, pool.shape), cast(kernels.Pool, pool.native)
    if isinstance(codec, BuiltinCodec):
        kernels.gather(native, blocks, codec.native, out, offsets, filled, chosen)
        return
    blocks = kernels.check_blocks(native, blocks, False)
    kernels.check_offsets(out.size, offsets, codec.nbytes(shape), True)
    packed, starts = _scratch(len(offsets), shape)
    gather(pool, blocks, "none", packed, starts, filled)
    _encode(codec, shape, packed, out, offsets)


def scatter(
    data: Any, offsets: Any, codec: CodecLike, pool: Pool, blocks: Any, *, path: str | None = None
) -> None:
    """Decodes the blocks at these byte offsets of the buffer `data` into `blocks` of the pool."""
    _check_pool(pool, writable=True)
    codec, chosen = get_codec(codec), _path(path)
    data, offsets = as_bytes(data, "data"), as_offsets(offsets, "offsets")
    if isinstance(pool.native, kernels.RawPool) and codec.exact:
        kernels.scatter_raw(data, offsets, pool.native, blocks)
        return
    shape, native = encodable(codec, pool.shape), cast(kernels.Pool, pool.native)
    if isinstance(codec, BuiltinCodec):
        kernels.scatter(data, offsets, codec.native, native, blocks, chosen)
        return
    blocks = kernels.check_blocks(native, blocks, True)
    scatter(*_decode(codec, shape, data, offsets), "none", pool, blocks)


def recode(
    shape: Shape,
    source: Any,
    source_offsets: Any,
    source_codec: CodecLike,
    target: Any,
    target_offsets: Any,
    target_codec: CodecLike,
    filled: int | None = None,
    *,
    path: str | None = None,
) -> None:
    """Moves blocks between two buffers, or between two places in one.

    With one codec it copies; from "none" it encodes, and to "none" it decodes. Two different lossy
    codecs raise. `filled` is as in `gather`; a copy of lossy blocks is of all their bytes.
    """
    raw, chosen = is_raw(shape), _path(path)
    old, new = get_codec(source_codec), get_codec(target_codec)
    if old.name != new.name and not old.exact and not new.exact:
        raise ArgumentError(
            f"blocks in {old.name!r} cannot be recoded to {new.name!r}: a block is never quantized "
            f"twice; keep {old.name!r}, or decode to 'none'"
        )
    data, starts = as_bytes(source, "source"), as_offsets(source_offsets, "source_offsets")
    out = as_bytes(target, "target", writable=True)
    offsets, filled = as_offsets(target_offsets, "target_offsets"), _filled(filled, shape)
    if raw and old.exact and new.exact:
        kernels.copy_records(shape.nbytes, data, starts, out, offsets)
        return
    shape = encodable(new if old.exact else old, shape)
    if isinstance(old, BuiltinCodec) and isinstance(new, BuiltinCodec):
        native = native_shape(shape)
        kernels.recode(native, data, starts, old.native, out, offsets, new.native, filled, chosen)
        return
    if len(starts) != len(offsets):
        raise ArgumentError(
            f"there are {len(starts)} sources but {len(offsets)} targets; "
            "give one offset for each block"
        )
    kernels.check_offsets(out.size, offsets, new.nbytes(shape), True)
    if old.name == new.name:
        size = new.nbytes(shape)
        kernels.check_offsets(data.size, starts, size, False)
        _write([data[start : start + size].copy() for start in starts], out, offsets)
    elif isinstance(old, PythonCodec):
        recode(shape, *_decode(old, shape, data, starts), "none", out, offsets, "none", filled)
    elif isinstance(new, PythonCodec):
        packed, places = _scratch(len(starts), shape)
        recode(shape, data, starts, "none", packed, places, "none", filled)
        _encode(new, shape, packed, out, offsets)


def move_slots(pool: Pool, moves: Any, rope: Rope | None, *, path: str | None = None) -> None:
    """Makes `Tables.moves`, rows of `(source slot, target slot, shift)` that may be padded with -1.

    Values are copied, and keys are rotated by `shift` positions on the way. A target may be its own
    source, but no other move's source or target. Without a rope, every shift must be 0.
    """
    _check_pool(pool, writable=True)
    interpreted(pool.shape, "move_slots", "compute those tokens in place")
    rope = Rope(()) if rope is None else rope
    if not isinstance(rope, Rope):
        raise ArgumentTypeError(f"rope must be a Rope, not {type(rope).__name__}")
    native = cast(kernels.Pool, pool.native)
    kernels.move_slots(native, _triples(moves), rope.frequencies, rope.interleaved, _path(path))


def _triples(moves: Any) -> NDArray[np.int64]:
    expected = "moves must be signed integers in rows of (source, target, shift)"
    try:
        rows = np.asarray(moves)
    except (TypeError, ValueError) as error:
        raise ArgumentTypeError(f"{expected}: {error}") from None
    if rows.size and (rows.shape[1:] != (3,) or rows.dtype.kind != "i"):
        raise ArgumentTypeError(f"{expected}, not {rows.dtype} of shape {rows.shape}")
    return np.ascontiguousarray(rows, np.int64)


def _check_pool(pool: Pool, writable: bool = False) -> None:
    if not isinstance(pool, Pool):
        raise ArgumentTypeError(f"pool must be a Pool, not {type(pool).__name__}; use Pool(kv)")
    if writable and not pool.writable:
        raise ArgumentError("the pool's arrays are read-only; make the Pool from writable ones")


def _path(name: str | None) -> Any:
    if name is not None and name not in paths():
        raise ArgumentError(f"path is {name!r} but this CPU has only {', '.join(_PATHS)}")
    return getattr(kernels.Path, name or "best")


def _filled(filled: int | None, shape: Shape) -> int | None:
    if filled is None:
        return None
    if isinstance(filled, bool) or not isinstance(filled, Integral):
        raise ArgumentTypeError(f"filled must be an integer, not {type(filled).__name__}")
    if not 0 <= filled <= shape.block_size:
        raise ArgumentError(
            f"filled is {filled} but must be from 0 to the block size, {shape.block_size}"
        )
    if filled < shape.block_size:
        interpreted(shape, "clearing unwritten slots", "leave filled out")
    return int(filled)


def _scratch(count: int, shape: BlockShape) -> tuple[Bytes, NDArray[np.int64]]:
    """Room for "none" blocks. A Python codec works there, so that its failure writes nothing."""
    starts = np.arange(count, dtype=np.int64) * shape.nbytes
    return np.empty((count, shape.nbytes), np.uint8), starts


def _encode(
    codec: PythonCodec, shape: BlockShape, packed: Bytes, out: Bytes, offsets: NDArray[np.int64]
) -> None:
    # Copied, because a codec may return the same buffer every time.
    _write([codec.encode_packed(block, shape).copy() for block in packed], out, offsets)


def _decode(
    codec: PythonCodec, shape: BlockShape, data: Bytes, offsets: NDArray[np.int64]
) -> tuple[Bytes, NDArray[np.int64]]:
    size = codec.nbytes(shape)
    kernels.check_offsets(data.size, offsets, size, False)
    packed, starts = _scratch(len(offsets), shape)
    for block, offset in zip(packed, offsets, strict=True):
        block[:] = codec.decode_packed(data[offset : offset + size], shape)
    return packed, starts


def _write(records: list[Bytes], out: Bytes, offsets: NDArray[np.int64]) -> None:
    for record, offset in zip(records, offsets, strict=True):
        out[offset : offset + record.size] = record
