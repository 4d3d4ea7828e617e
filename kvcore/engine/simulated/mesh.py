"""Collectives on a square mesh of cubes, made one dimension at a time."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple


class Line(NamedTuple):
    """The cubes of a collective along one dimension, `stride` hops apart."""

    cubes: int
    stride: int = 1


Span = tuple[Line, Line]


@dataclass(frozen=True)
class Mesh:
    """Links carry both directions at once. Sizes are the bytes of the whole vector."""

    side: int
    bytes_per_s: float
    hop_s: float

    @property
    def whole(self) -> Span:
        return Line(self.side), Line(self.side)

    def tile(self, cubes: int) -> tuple[Span, Span]:
        """Cuts the mesh into the squarest groups of that many cubes, which must divide it.

        Returns a group, and the cubes that have the same place in every group.
        """
        sides = [n for n in range(1, self.side + 1) if not self.side % n]
        width, height = min(((w, h) for w in sides for h in sides if w * h == cubes), key=sum)
        across = Line(self.side // width, width), Line(self.side // height, height)
        return (Line(width), Line(height)), across

    def reduce_scatter(self, span: Span, size: float) -> float:
        """Each slice travels to its owner from both ends of a line, and is summed on the way."""
        seconds = 0.0
        for cubes, stride in span:
            size /= cubes
            # A step takes `stride` hops, over links that `stride` such lines share.
            seconds += (cubes - 1) * stride * (self.hop_s + size / self.bytes_per_s)
        return seconds

    def all_gather(self, span: Span, size: float) -> float:
        """The same steps, backwards."""
        return self.reduce_scatter(span, size)

    def all_reduce(self, span: Span, size: float) -> float:
        return self.reduce_scatter(span, size) + self.all_gather(span, size)

    def reduce(self, size: float) -> float:
        """From every cube to a corner. The sum streams along the rows and down a column."""
        return 2 * (self.side - 1) * self.hop_s + (self.side > 1) * size / self.bytes_per_s
