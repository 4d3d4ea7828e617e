"""Request traces, and what a manager makes of them."""

from kvcore.replay.belady import Belady, foretell
from kvcore.replay.disk_index import DiskIndex
from kvcore.replay.fleet import ROUTINGS, FleetResult, replay_fleet
from kvcore.replay.latency import Slo
from kvcore.replay.recorder import Recorder
from kvcore.replay.request import Request, Trace
from kvcore.replay.sequential import ReplayResult, replay
from kvcore.replay.simulation import SimulationResult, simulate
from kvcore.replay.traces import TraceError, read_trace
from kvcore.replay.workloads import WORKLOADS, chat_workload

__all__ = [
    "ROUTINGS",
    "WORKLOADS",
    "Belady",
    "DiskIndex",
    "FleetResult",
    "Recorder",
    "ReplayResult",
    "Request",
    "SimulationResult",
    "Slo",
    "Trace",
    "TraceError",
    "chat_workload",
    "foretell",
    "read_trace",
    "replay",
    "replay_fleet",
    "simulate",
]
