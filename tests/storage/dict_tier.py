"""A shared tier over a dict, for engines in one process."""

from dataclasses import dataclass

from kvcore.storage import SharedTier


def is_marker(key):
    return key.startswith(b"kvcore:m:")


class DictBackend:
    """`values` has the records and `markers` the rest. `before` is called with each call's name,
    or with "markers" if it is about no record, and may raise or wait."""

    def __init__(self):
        self.values, self.markers, self.written, self.before = {}, {}, 0, lambda call: None

    def has(self, keys):
        self._begin("has", keys)
        return [key in self._place(key) for key in keys]

    def read(self, keys, take):
        self._begin("read", keys)
        for index, key in enumerate(keys):
            value = self._place(key).get(key)
            take(index, None if value is None else memoryview(value))

    def write(self, items, ttl=None):
        items = list(items)
        self._begin("write", [key for key, _ in items])
        for key, parts in items:
            assert len(key) <= 64
            self._place(key)[key] = b"".join(parts)
            self.written += not is_marker(key)

    def delete(self, keys):
        for key in keys:
            self._place(key).pop(key, None)

    def _begin(self, call, keys):
        self.before("markers" if keys and all(map(is_marker, keys)) else call)

    def _place(self, key):
        return self.markers if is_marker(key) else self.values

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
