"""The files behind a publisher's `ipc://` endpoints."""

from __future__ import annotations

import secrets
import socket
import tempfile
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from kvcore.errors import ArgumentError
from kvcore.forks import ProcessGuard

_SCHEME = "ipc://"


class SocketFiles:
    """Prepares the paths to bind, and removes what it has made at `remove` or at exit.

    ZeroMQ deletes whatever is at a path that it binds, and leaves its socket behind when it closes.
    """

    def __init__(self, guard: ProcessGuard) -> None:
        self._folder = Path(tempfile.gettempdir(), f"kvcore-{secrets.token_hex(6)}")
        self._removals: list[Callable[[], None]] = []
        self.remove = weakref.finalize(self, _remove, guard, self._removals)

    def prepare(self, endpoint: str | None, name: str) -> str:
        """The endpoint to bind. For `None` that is `name`, in a folder of this user's alone."""
        if endpoint is None:
            endpoint = f"{_SCHEME}{self._folder / name}"
        # After the scheme, "@" begins an abstract name and "*" asks ZeroMQ to choose a path.
        is_ipc = isinstance(endpoint, str) and endpoint.startswith(_SCHEME)
        if not is_ipc or endpoint.startswith(("@", "*"), len(_SCHEME)):
            return endpoint
        path = Path(endpoint.removeprefix(_SCHEME)).absolute()
        try:
            if not path.parent.exists():
                path.parent.mkdir(0o700)
                self._removals.append(path.parent.rmdir)
            with socket.socket(socket.AF_UNIX) as probe:
                probe.setblocking(False)
                answers = probe.connect_ex(endpoint.removeprefix(_SCHEME)) == 0
            if answers or (path.exists() and not path.is_socket()):
                raise OSError("the path is in use")
        except (OSError, ValueError) as error:
            raise ArgumentError(
                f"cannot bind {endpoint!r} ({error}); give 'ipc://' and a short, unused path"
            ) from error
        self._removals.append(path.unlink)
        return endpoint


def _remove(guard: ProcessGuard, removals: list[Callable[[], None]]) -> None:
    if not guard.forked:
        for removal in reversed(removals):
            with suppress(OSError):
                removal()
