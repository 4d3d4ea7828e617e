"""Beyond one engine: the event stream, routing, hand-off and metrics."""

from kvcore.cluster.handoff import Exporter, Import, Importer
from kvcore.cluster.handoff_messages import HandoffError, Offer, Plan
from kvcore.cluster.handoff_relay import Relay
from kvcore.cluster.router import RouterIndex

__all__ = [
    "Exporter",
    "HandoffError",
    "Import",
    "Importer",
    "Offer",
    "Plan",
    "Relay",
    "RouterIndex",
]
