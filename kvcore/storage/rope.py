"""Rotary positions: how a model's keys turn when they move."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from kvcore.errors import ArgumentError, ArgumentTypeError

BY_LENGTH = ("dynamic", "longrope")
"""The types whose frequencies depend on a sequence's length, so that no key can be moved."""


@dataclass(frozen=True, slots=True)
class Rope:
    """Pair `i` of a key turns by `frequencies[i]` radians a position. It is the numbers `i` and
    `i + len(frequencies)`, or if `interleaved`, `2i` and `2i + 1`. The rest of the key stays.

    Any sequence of numbers will do, such as a model's `inv_freq`.
    """

    frequencies: tuple[float, ...]
    interleaved: bool = False

    def __post_init__(self) -> None:
        try:
            frequencies = tuple(map(float, self.frequencies))
        except (TypeError, ValueError):
            raise ArgumentTypeError(
                f"frequencies is {self.frequencies!r} but must be a flat list of numbers"
            ) from None
        if not all(map(math.isfinite, frequencies)):
            raise ArgumentError(f"frequencies is {frequencies} but all must be finite")
        object.__setattr__(self, "frequencies", frequencies)
        object.__setattr__(self, "interleaved", bool(self.interleaved))

    @classmethod
    def from_parameters(
        cls, head_dim: int, parameters: Mapping[str, Any], *, interleaved: bool = False
    ) -> Rope:
        """From a config's `rope_parameters`: `rope_theta`, `partial_rotary_factor`, and a
        `rope_type` of "default", "linear" or "llama3" with its factors."""

        def positive(name: str, default: float | None = None) -> float:
            value = parameters.get(name, default)
            if not isinstance(value, Real) or not 0 < float(value) < math.inf:
                raise ArgumentError(f"{name} is {value!r} but must be a number above 0")
            return float(value)

        kind = parameters.get("rope_type") or parameters.get("type") or "default"
        if kind in BY_LENGTH:
            raise ArgumentError(
                f"the frequencies of {kind} RoPE depend on the sequence's length, so its keys "
                "cannot be moved; use a model with fixed frequencies"
            )
        if kind not in ("default", "linear", "llama3"):
            raise ArgumentError(
                f"rope_type is {kind!r}, not default, linear or llama3; give Rope the model's own "
                "frequencies"
            )
        width = int(head_dim * positive("partial_rotary_factor", 1.0))
        if not 2 <= width <= head_dim or width % 2:
            raise ArgumentError(
                f"head_dim and partial_rotary_factor turn {width} of {head_dim} numbers; that must "
                "be an even count, from 2 to head_dim"
            )
        frequencies = positive("rope_theta") ** -(np.arange(0, width, 2) / width)
        if kind == "linear":
            frequencies /= positive("factor")
        elif kind == "llama3":
            low, high = positive("low_freq_factor"), positive("high_freq_factor")
            if high <= low:
                raise ArgumentError(f"high_freq_factor is {high} but must be above {low}")
            # Pairs that turn often within the original context stay, and the slow ones are slowed.
            turns = positive("original_max_position_embeddings") * frequencies / math.tau
            frequencies *= np.interp(turns, [low, high], [1 / positive("factor"), 1])
        return cls(tuple(frequencies), interleaved)
