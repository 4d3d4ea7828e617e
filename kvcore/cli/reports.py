"""`kvcore replay --report` and `--measure`: their options, and the runs that they collect."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import click

from kvcore.cli.exits import Refusal
from kvcore.cli.options import given_options, listed, together
from kvcore.output_file import writable, write_whole
from kvcore.replay.measure.figures import Measurements
from kvcore.replay.measure.stored import read_measurements
from kvcore.replay.page import render_page

_LEAST_LOAD, _MOST_LOAD = 0.01, 1000


report_options = together(
    click.option(
        "--report",
        "report_path",
        metavar="FILE.html",
        help="Write one page of charts that says what limits the workload.",
    ),
    click.option("--measure", is_flag=True, help="Add the report's figures to the JSON."),
    click.option(
        "--compare",
        metavar="FILE",
        multiple=True,
        help="Put the runs of an earlier --json --measure in the report too. Repeatable.",
    ),
    click.option(
        "--loads",
        metavar="X[,X...]",
        default="0.5,2,4",
        show_default=True,
        callback=listed(click.FloatRange(_LEAST_LOAD, _MOST_LOAD)),
        help="For latency against load, also simulate these multiples of the arrival rate.",
    ),
)


@dataclass
class Report:
    """The options of a report, and then its runs."""

    report_path: str | None
    measure: bool
    compare: Sequence[str]
    loads: Sequence[float]
    _runs: list[Measurements] = field(default_factory=list, init=False)
    _earlier: list[Measurements] = field(default_factory=list, init=False)

    @property
    def wanted(self) -> bool:
        return self.measure or self.report_path is not None

    def prepare(self, params: dict[str, Any]) -> None:
        """Refuses what would fail or have no effect, and reads the runs to compare."""
        if self.measure and not params["as_json"]:
            raise Refusal("--measure adds figures to the JSON; add --json, or use --report")
        if self.compare and self.report_path is None:
            raise Refusal("--compare is for a report; add --report FILE.html")
        if "loads" in given_options():
            if not self.wanted or params["hardware"] is None:
                raise Refusal("--loads needs --hardware, and --report or --measure")
            if not all(_LEAST_LOAD <= load <= _MOST_LOAD for load in self.loads):
                raise Refusal(f"--loads must be numbers from {_LEAST_LOAD} to {_MOST_LOAD}")
        if self.wanted and params["workers"]:
            flag = "--measure" if self.measure else "--report"
            raise Refusal(f"{flag} is for one engine; drop it or --workers")
        if self.report_path is not None:
            # Or `--report trace.jsonl`, with the page's name forgotten, would replace the trace.
            if os.path.splitext(self.report_path)[1].lower() not in (".html", ".htm"):
                raise Refusal(f"the report is {self.report_path!r}, but must end in .html")
            writable(self.report_path, "report")
        self._earlier = [run for path in self.compare for run in read_measurements(path)]

    def add(self, run: Measurements) -> dict[str, object]:
        """Returns its field of the JSON."""
        self._runs.append(run)
        return {"measurements": asdict(run)}

    def save(self) -> None:
        if self.report_path is not None:
            page = render_page([*self._runs, *self._earlier])
            write_whole(writable(self.report_path, "report"), page)
