"""A shared tier over a dict, for engines in one process."""

from dataclasses import dataclass

from kvcore.storage import SharedTier


class DictBackend:
    """`before` is called with each call's name, and may raise or wait."""

    def __init__(self):
        self.values, self.written, self.before = {}, 0, lambda call: None

    def has(self, keys):
        self.before("has")
        return [key in self.values for key in keys]

    def read(self, keys, take):
        self.before("read")
        for index, value in enumerate(map(self.values.get, keys)):
            take(index, None if value is None else memoryview(value))

    def write(self, items, ttl=None):
        self.before("write")
        for key, parts in items:
            assert len(key) <= 64
            self.values[key], self.written = b"".join(parts), self.written + 1

    def delete(self, keys):
        for key in keys:
            self.values.pop(key, None)

    def close(self):
        pass


@dataclass(frozen=True, kw_only=True)
class DictTier(SharedTier):
    backend: DictBackend
    identity: str = "model"
    timeout: float = 60
    retry: float = 0.01

    def connect(self):
        return self.backend
