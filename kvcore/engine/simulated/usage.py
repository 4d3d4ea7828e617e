"""What a run takes besides time."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field


@dataclass(slots=True)
class Usage:
    """Totals that a machine adds to with each step. A plain GPU counts neither."""

    energy_j: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    """By what it was spent on."""
    attended_bytes: defaultdict[str, int] = field(default_factory=lambda: defaultdict(int))
    """The KV that attention read, by the way that it took."""
