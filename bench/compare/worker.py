"""One contender's process: `python -m bench.compare.worker JOB RESULT`, both JSON files.

It also runs in the engines' environment, which may have no kvcore.
"""

from __future__ import annotations

import json
import os
import platform
import sys
import traceback
from collections.abc import Iterable
from contextlib import suppress
from importlib import import_module, metadata
from pathlib import Path
from typing import Any

from . import heap
from .contenders import CONTENDERS
from .drivers import Driver
from .trace import Trace
from .workloads import WORKLOADS, Workload
from .workloads.outcome import Figures

# Left alone, the engines probe for their own address, report usage and look for models.
OFFLINE = {
    "DO_NOT_TRACK": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
}
REHEARSAL_REQUESTS = 1_000  # enough to fill the pool several times


def versions(packages: Iterable[str]) -> dict[str, str]:
    found = {}
    for package in packages:
        with suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return {**found, "Python": platform.python_version()}


def measure(workload: Workload, driver: Driver, trace: Trace, rehearsal: Trace) -> Figures:
    if workload.requests:
        trace = trace.first(workload.requests)
    # The first touch of a page can cost more than the work, above all in a virtual machine, and
    # a server pays for it only once. So a discarded run, on a manager of its own, warms the heap.
    if workload.timed and workload.rehearsed:
        if workload.needs_trace:
            _ = trace.prompts  # made first, or they would take the warmed pages
        workload.run(driver, rehearsal)
    heap.settle()
    return workload.run(driver, trace)


def run(job: dict[str, Any]) -> dict[str, object]:
    # Both come before the import, which reads the environment and may start threads.
    os.environ.update(OFFLINE)
    if job["core"] is not None:
        os.sched_setaffinity(0, {job["core"]})
    driver = import_module(f".contenders.{job['contender']}", __package__)

    trace = Trace(Path(job["trace"]), job["limit"])
    rehearsal = trace.first(REHEARSAL_REQUESTS)
    with driver.configured():
        figures = {
            name: measure(WORKLOADS[name], driver, trace, rehearsal) for name in job["workloads"]
        }
    return {"figures": figures, "versions": versions(CONTENDERS[job["contender"]].packages)}


def main(job_file: Path, result_file: Path) -> None:
    try:
        reply = run(json.loads(job_file.read_text()))
    except Exception:
        reply = {"error": traceback.format_exc()}
    result_file.write_text(json.dumps(reply))


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
