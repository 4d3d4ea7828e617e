"""Names several runs by what differs between them, and lays their charts over each other."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from kvcore.replay.measure.figures import Chart, Measurements, Series


def shared_setup(runs: Sequence[Measurements]) -> dict[str, str]:
    first = runs[0].setup
    return {key: first[key] for key in first if all(r.setup.get(key) == first[key] for r in runs)}


def labels(runs: Sequence[Measurements], without: Sequence[str] = ()) -> list[str]:
    skipped = {*shared_setup(runs), *without}
    return [", ".join(v for key, v in run.setup.items() if key not in skipped) for run in runs]


def run_names(runs: Sequence[Measurements]) -> list[str]:
    names = labels(runs)
    return [
        name if name and names.count(name) == 1 else f"{name} (run {number})".strip()
        for number, name in enumerate(names, 1)
    ]


def overlays(runs: Sequence[Measurements], section: str) -> list[Chart]:
    """The charts that the runs share. A sweep of pool sizes becomes one series of points."""
    names, sweeps = run_names(runs), labels(runs, without=("pool", "eviction"))
    found: dict[tuple[str, str], list[tuple[int, Chart]]] = {}
    for number, run in enumerate(runs):
        for key, chart in run.sections[section].charts.items() if section in run.sections else ():
            if chart.overlay and not chart.categories:
                # Runs with other block sizes count capacity in other units.
                found.setdefault((key, chart.x_label), []).append((number, chart))
    return [_merged(charts, names, sweeps) for charts in found.values()]


def _merged(charts: list[tuple[int, Chart]], names: list[str], sweeps: list[str]) -> Chart:
    if len(names) == 1:
        return charts[0][1]
    curves: list[tuple[int, Series]] = []
    points: dict[str, list[tuple[float, float]]] = {}
    for number, chart in charts:
        for series in chart.series:
            if series.basis == "measured":
                name = ", ".join(filter(None, [series.name, sweeps[number]]))
                points.setdefault(name, []).extend(zip(series.x, series.y, strict=True))
            elif len(chart.series) == 1:
                curves.append((number, replace(series, name=names[number])))
            elif all(series != other for _, other in curves):
                curves.append((number, series))
    repeated = len({series.name for _, series in curves}) < len(curves)
    merged = [replace(s, name=f"{s.name}: {names[n]}") if repeated else s for n, s in curves]
    for name, pairs in points.items():
        merged.append(Series(name, [x for x, _ in pairs], [y for _, y in pairs], "measured"))
    return replace(charts[0][1], series=merged)
