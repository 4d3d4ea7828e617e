"""The private, locked folder of one identity's records."""

from __future__ import annotations

import os
import re
import weakref
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from kvcore.errors import ArgumentError, StateError
from kvcore.storage.keys import sha256

with suppress(ImportError):  # POSIX only, and the other tiers do without it
    import fcntl

_RECORD_NAME = re.compile(r"[0-9a-f]{64}-[0-9a-f]{16}\.kv")
_IDENTITY_FILE = "identity.json"


class Folder:
    """Only files with the name of a record are ever listed, and so only those are deleted."""

    def __init__(self, parent: str | os.PathLike[str], identity: bytes) -> None:
        self.path = Path(parent).expanduser() / f"kvcore-{sha256(identity).hex()[:32]}"
        self._descriptors: list[int] = []
        self._opener = os.getpid()
        # Not at exit, where it could come before a handler that still has blocks to save.
        weakref.finalize(self, _release, self._descriptors, self._opener).atexit = False
        try:
            self._enter()
            self._lock(identity)
        except OSError as error:
            self.close()
            raise ArgumentError(
                f"cannot keep a disk tier in {os.fspath(parent)!r} ({error.strerror}); give a "
                "folder that you can write to"
            ) from error
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        _release(self._descriptors, self._opener)

    def records(self) -> list[str]:
        with os.scandir(self._descriptors[0]) as entries:
            return [
                entry.name
                for entry in entries
                if _RECORD_NAME.fullmatch(entry.name) and entry.is_file(follow_symlinks=False)
            ]

    def open(self, name: str) -> BinaryIO:
        return open(name, "rb", opener=self._open)

    def create(self, name: str) -> BinaryIO:
        return open(name, "xb", opener=self._open)

    def delete(self, name: str) -> None:
        with suppress(FileNotFoundError, IsADirectoryError):
            os.unlink(name, dir_fd=self._descriptors[0])

    def sync(self) -> None:
        """Makes the deletions so far outlast a loss of power."""
        os.fsync(self._descriptors[0])

    def _open(self, name: str, flags: int) -> int:
        # Relative to the open folder, so that neither chdir nor a rename misdirects a write.
        flags |= os.O_NOFOLLOW | os.O_NONBLOCK
        return os.open(name, flags, 0o600, dir_fd=self._descriptors[0])

    def _enter(self) -> None:
        for path in (self.path.parent, self.path):
            path.mkdir(0o700, parents=True, exist_ok=True)
        self._descriptors.append(os.open(self.path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW))
        status = os.fstat(self._descriptors[0])
        if status.st_uid != os.geteuid():
            raise ArgumentError(f"{self.path} belongs to another user; give a folder of your own")
        if status.st_mode & 0o077:
            os.fchmod(self._descriptors[0], 0o700)

    def _lock(self, identity: bytes) -> None:
        self._descriptors.append(file := self._open(_IDENTITY_FILE, os.O_RDWR | os.O_CREAT))
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise StateError(
                f"another engine is using the disk tier in {self.path}; close that one, or give "
                "this one another path"
            ) from None
        # The text is only for people, so a full disk must not keep the store from opening.
        with suppress(OSError):
            os.ftruncate(file, os.write(file, identity))


def _release(descriptors: list[int], opener: int) -> None:
    """A forked child shares the lock: it would keep it after the opener's close, and must not
    lift it by its own."""
    if len(descriptors) > 1 and os.getpid() == opener:
        with suppress(OSError):
            fcntl.flock(descriptors[1], fcntl.LOCK_UN)
    while descriptors:
        os.close(descriptors.pop())
