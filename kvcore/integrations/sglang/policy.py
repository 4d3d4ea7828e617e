"""Turns SGLang's options for eviction into one of kvcore's policies."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from kvcore import ArgumentError, Retention
from kvcore.policy.loading import new_eviction

_NAMES = ("lru", "lfu", "slru", "priority")
_CONFIG = "--radix-eviction-policy-config"


@dataclass(frozen=True)
class Policy:
    eviction: str
    """A built-in policy's name, `MODULE:CLASS` or `FILE.py:CLASS`."""
    by_priority: bool
    """Whether the blocks of requests with a lower `priority` go first."""

    def new(self) -> Any:
        """The `eviction` for one more index. A policy has state, so no two share an object."""
        return new_eviction(self.eviction)

    def retention(self, priority: int | None) -> Retention | None:
        if not self.by_priority or not priority:
            return None
        level = min(max(Retention.decode_priority + priority, 0), 100)
        return Retention([(0, None, level)], decode_priority=level)


def choose_policy(name: str | None, config: Any) -> Policy:
    """`name` is None if the user chose no policy."""
    if name not in (None, *_NAMES):
        raise ArgumentError(
            f"kvcore has no --radix-eviction-policy {name}; choose {', '.join(_NAMES)}, "
            "or leave the option out for kvcore's adaptive policy"
        )
    if not config:
        return Policy("lru", True) if name == "priority" else Policy(name or "adaptive", False)
    eviction = config.get("eviction") if isinstance(config, dict) and len(config) == 1 else None
    if not isinstance(eviction, str):
        raise ArgumentError(
            f'{_CONFIG} is {config!r}, but kvcore takes only {{"eviction": POLICY}}, '
            "where POLICY is a name, MODULE:CLASS or FILE.py:CLASS"
        )
    if name not in (None, "priority", eviction):
        raise ArgumentError(
            f"--radix-eviction-policy is {name}, but {_CONFIG} names {eviction}; give only one"
        )
    return Policy(eviction, name == "priority")
