"""One piece of work on which contenders are compared."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

Run = Callable[[], None]


@dataclass(frozen=True)
class Case:
    prepare: Callable[[Any, int, int], Run]  # from a new instance, a size and a number of steps
    needs: str | None = None  # a capability
    options: dict[str, Any] = field(default_factory=dict)  # of the contender's constructor

    @property
    def name(self) -> str:
        return self.prepare.__name__
