"""Time kvcore's RouterIndex beside Dynamo's RadixTree, both from Python and from tokens.

The exit status is 1 if a contender fails or gives a wrong overlap.
"""

from __future__ import annotations

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from ..compare import machine
from ..compare.__main__ import DEFAULT_TRACE, positive
from ..compare.drivers import Tokens
from ..compare.runner import LOG_TAIL_LINES, ROOT
from ..compare.trace import Trace, TraceError
from .script import BLOCK_SIZE, WORKERS, record
from .worker import CONTENDERS, PEER_FOLDER

PEER = "Dynamo"
EVICTING_BLOCKS = 25_000


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m bench.router", description=__doc__)
    option = parser.add_argument
    option("--trace", type=Path, default=DEFAULT_TRACE, metavar="FILE", help="a Mooncake trace")
    option("--limit", type=positive, default=3000, metavar="N", help="requests (%(default)s)")
    option("--repeat", type=positive, default=3, metavar="N", help="runs of each (%(default)s)")
    option("--no-peer", action="store_true", help="time kvcore alone")
    option("--unpinned", action="store_true", help="let Dynamo's thread have a core of its own")
    return parser


def prepare(prompts: list[Tokens], folder: Path) -> dict[str, Any]:
    """Writes what every contender reads, and returns the job that names it."""
    lengths = [len(prompt) for prompt in prompts]
    np.savez(folder / "prompts.npz", tokens=np.concatenate(prompts), ends=np.cumsum(lengths))
    pools = {
        "growing": sum(lengths) // BLOCK_SIZE + len(prompts),
        "evicting": max(EVICTING_BLOCKS, max(lengths) // BLOCK_SIZE + 1),
    }
    scripts = {name: folder / f"{name}.npz" for name in pools}
    for name, blocks in pools.items():
        record(prompts, blocks, scripts[name])
    return {"prompts": folder / "prompts.npz", "scripts": scripts, "result": folder / "result.json"}


def run(job: dict[str, Any]) -> dict[str, Any]:
    job_file = job["result"].with_name("job.json")
    job_file.write_text(json.dumps(job, default=str))
    command = [sys.executable, "-m", f"{__package__}.worker", job_file]
    worker = subprocess.run(command, cwd=ROOT, capture_output=True, errors="replace")
    if worker.returncode:
        tail = worker.stderr.splitlines()[-LOG_TAIL_LINES:]
        sys.exit("\n".join([f"{job['contender']} failed:", *tail]))
    return json.loads(job["result"].read_text())


def table(runs: dict[str, list[dict[str, float]]]) -> str:
    ours = [name for name in runs if name != PEER and PEER in runs]
    rows = [["work", *runs, *(name.replace("kvcore", "lead") for name in ours)]]
    rows.append(["---", *["--:"] * (len(rows[0]) - 1)])
    for row in next(iter(runs.values()))[0]:
        value = {name: median(figures[row] for figures in each) for name, each in runs.items()}
        leads = (f"{value[PEER] / value[name]:.1f}x" for name in ours)
        rows.append([row, *(f"{figure:,.1f}" for figure in value.values()), *leads])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def main() -> None:
    parser = make_parser()
    args = parser.parse_args()
    if not args.no_peer and not (PEER_FOLDER / "dynamo").is_dir():
        parser.error(
            f"no Dynamo in {PEER_FOLDER}; run `make .venv/interop/installed`, or pass --no-peer"
        )
    try:
        prompts = Trace(args.trace, args.limit).prompts
    except (OSError, TraceError) as error:
        parser.error(f"{error}; pass --trace with Mooncake's conversation_trace.jsonl")
    core = None if args.unpinned else max(machine.usable_cores(), default=None)
    runs = {name: [] for name in CONTENDERS if name != PEER or not args.no_peer}
    with tempfile.TemporaryDirectory(prefix="kvcore-bench-") as folder:
        job = prepare(prompts, Path(folder))
        # They take turns, so that a slow spell of the machine falls on all of them.
        for name in [*runs] * args.repeat:
            reply = run({**job, "contender": name, "core": core})
            runs[name].append(reply["figures"])
    versions = ", ".join(f"{name} {version}" for name, version in reply["versions"].items())
    print(f"{len(prompts):,} requests on {WORKERS} workers; medians of {args.repeat} runs")
    print(f"{machine.cpu_model()}; {versions}\n\n{table(runs)}")


if __name__ == "__main__":
    main()
