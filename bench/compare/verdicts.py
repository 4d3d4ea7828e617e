"""Turns figures into ratios, and holds them against the targets."""

from __future__ import annotations

from dataclasses import dataclass

from .contenders import CONTENDERS, OURS
from .results import Results
from .rows import ROWS, Row
from .workloads import WORKLOADS


@dataclass(frozen=True)
class Verdict:
    target: str
    met: bool | None  # None when this run cannot tell


@dataclass(frozen=True)
class JudgedRow:
    title: str
    medians: dict[str, float]
    leads: dict[str, float]  # how many times better than each peer kvcore is
    verdicts: list[Verdict]


def judge(results: Results, *, whole_trace: bool) -> list[JudgedRow]:
    """The rows that have any figure."""
    rows = (_judge_row(row, results, whole_trace) for row in ROWS)
    return [row for row in rows if row.medians]


def _judge_row(row: Row, results: Results, whole_trace: bool) -> JudgedRow:
    found = {name: _median(row, results, name) for name in CONTENDERS}
    medians = {name: value for name, value in found.items() if value is not None}
    ours = medians.get(OURS)
    leads = {
        peer: ours / theirs if row.more_is_better else theirs / ours
        for peer, theirs in medians.items()
        if peer != OURS and ours is not None and (theirs if row.more_is_better else ours)
    }

    # Part of a trace may never fill the pool, and so spare every contender its evictions.
    tells = whole_trace or not WORKLOADS[row.workload].needs_trace
    verdicts = [
        Verdict(
            f"≥ {lead:g}\N{MULTIPLICATION SIGN} {CONTENDERS[peer].title}",
            leads[peer] >= lead if tells and peer in leads else None,
        )
        for peer, lead in row.leads.items()
    ]
    if row.at_most is not None:
        met = ours <= row.at_most if tells and ours is not None else None
        verdicts.append(Verdict(f"≤ {row.at_most:g}", met))
    return JudgedRow(row.title, medians, leads, verdicts)


def _median(row: Row, results: Results, contender: str) -> float | None:
    value = results.median(contender, row.same_as.get(contender, row.workload), row.figure)
    if value is None or row.over is None:
        return value
    if contender != OURS:
        return None  # a lead in such a ratio would mean nothing
    divisor = results.median(contender, row.over, row.figure)
    return value / divisor if divisor else None
