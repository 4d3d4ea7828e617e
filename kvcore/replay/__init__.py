"""Request traces, and what a manager makes of them."""

from kvcore.replay.belady import Belady, foretell
from kvcore.replay.fleet import FleetResult, replay_fleet
from kvcore.replay.latency import Slo
from kvcore.replay.measure.replay_watch import ReplayWatch
from kvcore.replay.measure.serving_watch import ServingWatch
from kvcore.replay.measure.survey import Survey
from kvcore.replay.page import render_page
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
    "ReplayWatch",
    "Request",
    "ServingWatch",
    "SimulationResult",
    "Slo",
    "Survey",
    "Trace",
    "TraceError",
    "foretell",
    "read_trace",
    "render_page",
    "replay",
    "replay_fleet",
    "simulate",
]
