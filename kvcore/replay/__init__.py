"""Request traces, and what a manager makes of them."""

from kvcore.replay.belady import Belady, foretell
from kvcore.replay.fleet import FleetResult, replay_fleet
from kvcore.replay.latency import Slo
from kvcore.replay.recorder import Recorder
from kvcore.replay.request import Request, Trace
from kvcore.replay.sequential import ReplayResult, replay
from kvcore.replay.simulation import SimulationResult, simulate
from kvcore.replay.traces import TraceError, read_trace
from kvcore.replay.workloads import WORKLOADS

__all__ = [
    "WORKLOADS",
    "Belady",
    "FleetResult",
    "Recorder",
    "ReplayResult",
    "Request",
    "SimulationResult",
    "Slo",
    "Trace",
    "TraceError",
    "foretell",
    "read_trace",
    "replay",
    "replay_fleet",
    "simulate",
]
