"""The options in `--additional-config '{"kvcore": {...}}'`."""

from __future__ import annotations

from typing import Any

from kvcore import ArgumentError
from kvcore.policy.loading import new_eviction

_NAMES = ("eviction", "quota", "quotas")


def manager_options(additional_config: object) -> dict[str, Any]:
    """The keywords for `BlockManager`, which checks their values."""
    given = additional_config.get("kvcore", {}) if isinstance(additional_config, dict) else {}
    if not isinstance(given, dict):
        raise ArgumentError(
            f'"kvcore" in --additional-config is {given!r} but must be an object, such as '
            '{"eviction": "lru"}'
        )
    if unknown := [name for name in given if name not in _NAMES]:
        raise ArgumentError(
            f'"kvcore" in --additional-config has no option {unknown[0]!r}; it takes '
            f"{', '.join(_NAMES)}"
        )
    eviction = given.get("eviction", "adaptive")
    return given | {"eviction": new_eviction(eviction) if isinstance(eviction, str) else eviction}
