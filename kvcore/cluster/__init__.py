"""Beyond one engine: the event stream, routing, hand-off and metrics."""

from kvcore.cluster.handoff import Exporter, Import, Importer
from kvcore.cluster.handoff_messages import HandoffError, Offer, Plan
from kvcore.cluster.handoff_relay import Relay
from kvcore.cluster.replication import Replication
from kvcore.cluster.router import IndexStats, RouterIndex
from kvcore.cluster.routing import Route, Router

__all__ = [
    "Exporter",
    "HandoffError",
    "Import",
    "Importer",
    "IndexStats",
    "Offer",
    "Plan",
    "Relay",
    "Replication",
    "Route",
    "Router",
    "RouterIndex",
]
