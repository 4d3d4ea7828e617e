"""Measure kvcore beside the block managers of vLLM and SGLang.

The exit status is 1 if a contender fails or gives a wrong outcome. A missed target is only shown.
"""

from __future__ import annotations

import argparse
import os
import sys
from pathlib import Path

from . import machine, runner
from .contenders import CONTENDERS, OURS
from .report import Report
from .runner import ROOT, Plan
from .trace import Trace, TraceError
from .workloads import WORKLOADS

DEFAULT_TRACE = ROOT.parent / "shared" / "traces" / "mooncake_conversation.jsonl"
DEFAULT_PEERS_PYTHON = ROOT / ".venv-engines" / "bin" / "python"


def positive(text: str) -> int:
    if (value := int(text)) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {value}")
    return value


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m bench.compare", description=__doc__)
    option, cores = parser.add_argument, machine.usable_cores()
    option("--trace", type=Path, default=DEFAULT_TRACE, metavar="FILE", help="a Mooncake trace")
    for flag, names in (("--only", list(WORKLOADS)), ("--contenders", list(CONTENDERS))):
        option(flag, nargs="+", choices=names, default=names, metavar="NAME", help=", ".join(names))
    option("--repeat", type=positive, default=3, metavar="N", help="runs per timing (%(default)s)")
    option("--limit", type=positive, metavar="N", help="use only the trace's first N requests")
    option("--json", type=Path, metavar="FILE", help="also save the rows and every run's figures")
    option(
        "--peers-python",
        type=Path,
        default=DEFAULT_PEERS_PYTHON,
        metavar="PATH",
        help="the interpreter that has vLLM and SGLang (.venv-engines/bin/python)",
    )
    # Interrupts tend to land on the first core.
    option(
        "--core",
        type=int,
        choices=cores,
        default=max(cores, default=None),
        metavar="N",
        help="the core to run on (%(default)s)",
    )
    return parser


def obstacle(plan: Plan, json_file: Path | None) -> str | None:
    """Whatever would otherwise stop the run after minutes of work."""
    running = {contender for contender, _ in plan.jobs()}
    if not running:
        return "none of these contenders runs any of these workloads"
    python = plan.peers_python
    if running != {OURS} and not (python.is_file() and os.access(python, os.X_OK)):
        return (
            f"no interpreter for the peers at {python}; run `make bench` to create one, "
            f"pass --peers-python PATH, or leave them out with --contenders {OURS}"
        )
    if json_file and (json_file.is_dir() or not os.access(json_file.parent, os.W_OK)):
        return f"cannot write {json_file}; give --json a file in a writable folder"
    if plan.needs_trace:
        try:
            _ = plan.trace.requests
        except TraceError as error:
            return str(error)
        except OSError as error:
            others = " ".join(name for name, work in WORKLOADS.items() if not work.needs_trace)
            return (
                f"cannot read the trace {plan.trace.path}: {error.strerror}\n"
                "Mooncake's public trace is FAST25-release/traces/conversation_trace.jsonl in "
                "https://github.com/kvcache-ai/Mooncake\n"
                f"Download it and pass --trace FILE, or do without: --only {others}"
            )
    return None


def main() -> int:
    parser = make_parser()
    args = parser.parse_args()
    plan = Plan(
        contenders=[name for name in CONTENDERS if name in args.contenders],
        workloads=[name for name in WORKLOADS if name in args.only],
        repeat=args.repeat,
        trace=Trace(args.trace, args.limit),
        core=args.core,
        peers_python=args.peers_python,
    )
    if message := obstacle(plan, args.json):
        parser.exit(2, f"error: {message}\n")

    results = runner.run(plan)
    report = Report(plan, results)
    print(report.text())
    if args.json:
        args.json.write_text(report.json())
    return 1 if results.failures else 0


if __name__ == "__main__":
    sys.exit(main())
