"""Files that a replay writes when it ends."""

from __future__ import annotations

import os
import secrets
import shutil
import tempfile
from pathlib import Path

from kvcore.errors import ArgumentError


def writable(path: str | os.PathLike[str], what: str) -> Path:
    """Checks the path now, so that a bad one does not waste a replay."""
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


def write_whole(path: Path, content: str | bytes) -> None:
    """Leaves the old file as it was, unless all of the new one is written.

    A link is followed, and an old file's permissions stay.
    """
    path = Path(os.path.realpath(path))
    part = path.with_name(f".{secrets.token_hex(8)}.part")
    try:
        part.touch()
        if path.exists():
            shutil.copymode(path, part)
        part.write_bytes(content.encode() if isinstance(content, str) else content)
        os.replace(part, path)
    finally:
        part.unlink(missing_ok=True)
