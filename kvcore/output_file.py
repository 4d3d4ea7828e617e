"""Files that are written at the end of long work."""

from __future__ import annotations

import os
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from kvcore.errors import ArgumentError


def writable(path: str | os.PathLike[str], what: str) -> Path:
    """Checks the path now, so that a bad one does not waste the work."""
    target = Path(os.path.expanduser(path))
    try:
        if target.exists():
            target.open("ab").close()
        tempfile.TemporaryFile(dir=os.path.dirname(os.path.realpath(target))).close()
    except OSError as error:
        raise ArgumentError(
            f"cannot write the {what} to {os.fspath(path)!r} ({error.strerror}); give a file in a "
            "folder that you can write to"
        ) from error
    return target


@contextmanager
def replacing(path: str | os.PathLike[str], *, private: bool = False) -> Iterator[Path]:
    """Yields a file to write, which takes the place of `path` only if all goes well.

    A link is followed, and an old file's permissions stay. A `private` file replaces a link
    instead, and only its owner can read it.
    """
    target = Path(path if private else os.path.realpath(os.path.expanduser(path)))
    part = target.with_name(f".{secrets.token_hex(8)}.part")
    part.touch(0o600 if private else 0o666)
    try:
        mode = (target if target.exists() and not private else part).stat().st_mode
        part.chmod(0o600)
        yield part
        with part.open("rb+") as file:
            os.fsync(file.fileno())
        part.chmod(mode)
        os.replace(part, target)
    finally:
        part.unlink(missing_ok=True)


def write_whole(path: Path, content: str | bytes) -> None:
    with replacing(path) as part:
        part.write_bytes(content.encode() if isinstance(content, str) else content)
