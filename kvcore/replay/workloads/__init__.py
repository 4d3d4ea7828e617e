"""Generated workloads. Each takes its size and a `seed`, which decide the trace."""

from collections.abc import Callable
from functools import partial

from kvcore.replay.request import Trace
from kvcore.replay.workloads.agent import agent_workload
from kvcore.replay.workloads.chat import chat_workload
from kvcore.replay.workloads.retrieval import retrieval_workload
from kvcore.replay.workloads.scans import loop_workload, scan_workload
from kvcore.replay.workloads.shift import shift_workload
from kvcore.replay.workloads.system_prompts import system_prompts_workload

WORKLOADS: dict[str, Callable[..., Trace]] = {
    "chat": chat_workload,
    "agent": agent_workload,
    "retrieval": retrieval_workload,
    "loop": loop_workload,
    "scan": scan_workload,
    "shift": shift_workload,
    "system-prompts": system_prompts_workload,
    "system-prompts-prioritized": partial(system_prompts_workload, priorities=True),
}

__all__ = ["WORKLOADS"]
