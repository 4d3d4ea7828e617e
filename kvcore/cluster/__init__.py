"""Beyond one engine: the event stream, routing, hand-off and metrics."""

from kvcore.cluster.router import RouterIndex

__all__ = ["RouterIndex"]
