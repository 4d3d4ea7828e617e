"""Threads, sockets and locks do not survive `fork`, so what owns them refuses a child's calls."""

import os

from kvcore.errors import StateError


class ProcessGuard:
    """Remembers the process that made its owner, which errors call `name`."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._pid = os.getpid()

    @property
    def forked(self) -> bool:
        """Whether this is a child of that process."""
        return os.getpid() != self._pid

    def check(self) -> None:
        """Raises `StateError` in a child."""
        if self.forked:
            raise StateError(
                f"this {self._name} belongs to process {self._pid} and cannot be used after a "
                f"fork; make a new {self._name} in the child"
            )
