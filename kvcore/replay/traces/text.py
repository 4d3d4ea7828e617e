"""Turns a file or pipe into numbered lines, whatever its compression and encoding."""

from __future__ import annotations

import codecs
import gzip
import io
import os
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Protocol

from kvcore.limits import GZIP_ALLOWANCE, MAX_GZIP_RATIO, MAX_LINE
from kvcore.replay.traces.errors import TraceError, printable

Lines = Iterator[tuple[int, str]]

_HEAD_BYTES = 64
_GZIP = b"\x1f\x8b"
# A browser or server sometimes gzips a .gz file again.
_MAX_GZIP_LAYERS = 2
# UTF-32 comes first because its little-endian mark begins with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}
_FOREIGN = {
    b"PK\x03\x04": "a zip archive or a workbook; unpack it, or save the sheet as CSV",
    b"\xd0\xcf\x11\xe0": "a workbook; save the sheet as CSV",
    b"\x28\xb5\x2f\xfd": "compressed with zstd; pipe it in from zstdcat",
    b"\xfd7zXZ": "compressed with xz; pipe it in from xzcat",
    b"BZh": "compressed with bzip2; pipe it in from bzcat",
    b"PAR1": "a Parquet file; export it as CSV or JSONL",
    b"version https://git-lfs": "a Git LFS pointer; fetch the trace with git lfs pull",
}


class Readable(Protocol):
    def read(self, size: int, /) -> bytes: ...


class _Peeked(io.RawIOBase):
    """A stream whose first bytes can be seen without seeking, which a pipe cannot do.

    `packed` is the file that it is unpacked from, if any.
    """

    def __init__(self, stream: Readable, packed: _Peeked | None = None) -> None:
        self._stream, self._packed, self.taken = stream, packed, 0
        self.head = self._unread = stream.read(_HEAD_BYTES)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._unread[: len(buffer)] or self._stream.read(len(buffer))
        self._unread = self._unread[len(data) :]
        buffer[: len(data)] = data
        self.taken += len(data)
        if self._packed and self.taken > max(GZIP_ALLOWANCE, MAX_GZIP_RATIO * self._packed.taken):
            raise TraceError(
                f"the gzip data unpacks to more than {MAX_GZIP_RATIO} times its size; if it is a "
                "trace, pipe it in from zcat"
            )
        return len(data)


@contextmanager
def open_lines(path: str | os.PathLike[str]) -> Iterator[tuple[Lines, str]]:
    """The lines of a file, or of standard input if `path` is "-", and a name that is safe to print.

    A `TraceError` raised inside gains that name.
    """
    name = "standard input" if path == "-" else printable(os.fspath(path))
    try:
        if path != "-":
            with open(path, "rb") as file:
                yield _read_lines(file), name
        elif sys.stdin is None:
            raise TraceError("it is closed")
        else:
            yield _read_lines(sys.stdin.buffer), name
    except OSError as error:
        raise TraceError((error.strerror or str(error)).lower(), file=name) from error
    except TraceError as error:
        error.file = name
        raise


def _read_lines(stream: Readable) -> Lines:
    """Yields each line with its number. Line ends become LF and byte-order marks go."""
    number = 0
    try:
        text = _decode(stream)
        for number, line in enumerate(iter(partial(text.readline, MAX_LINE + 1), ""), 1):
            if len(line) > MAX_LINE:
                cause = f"the line has more than {MAX_LINE:,} characters; give each request its own"
                raise TraceError(cause, number)
            # Files that were joined have a mark at the start of each part.
            yield number, line.lstrip("\ufeff")
    except EOFError:
        cause = "the gzip data is cut short at or after this line; fetch the file again"
        raise TraceError(cause, number + 1) from None
    except (gzip.BadGzipFile, zlib.error) as error:
        cause = f"the gzip data is damaged ({error}); fetch the file again"
        raise TraceError(cause, number + 1) from None
    except UnicodeDecodeError as error:
        cause = f"damaged {error.encoding} text from about here ({error.reason}); save it as UTF-8"
        raise TraceError(cause, number + 1) from None


def _decode(stream: Readable) -> io.TextIOWrapper:
    file = peeked = _Peeked(stream)
    for _ in range(_MAX_GZIP_LAYERS):
        if peeked.head.startswith(_GZIP):
            peeked = _Peeked(gzip.GzipFile(fileobj=io.BufferedReader(peeked)), file)
    # Bytes of a legacy code page are harmless in a title or an unused column, so they pass here.
    return io.TextIOWrapper(
        io.BufferedReader(peeked), _encoding(peeked.head), errors="surrogateescape"
    )


def _encoding(head: bytes) -> str:
    for magic, kind in _FOREIGN.items():
        if head.startswith(magic):
            raise TraceError(f"this is {kind}")
    for mark, encoding in _MARKS.items():
        if head.startswith(mark):
            return encoding
    if b"\0" not in head:
        return "utf-8"
    even, odd = head[::2], head[1::2]
    if all(even) and not any(odd):
        return "utf-16-le"
    if all(odd) and not any(even):
        return "utf-16-be"
    raise TraceError("this is binary data, but a trace is JSONL or CSV text, plain or gzipped", 1)
