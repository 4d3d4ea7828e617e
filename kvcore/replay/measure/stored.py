"""Reads the measurements in the output of `kvcore replay --json --measure`."""

from __future__ import annotations

import os
from dataclasses import fields, is_dataclass
from functools import cache
from types import UnionType
from typing import Any, Literal, get_args, get_origin, get_type_hints

from kvcore.limits import MAX_LINE
from kvcore.replay.measure.figures import VERSION, Measurements
from kvcore.replay.traces.errors import TraceError, quoted
from kvcore.replay.traces.json_values import json_values
from kvcore.replay.traces.text import Lines, open_lines

_WAY_OUT = "give the output of kvcore replay --json --measure"
_LARGEST, _SMALLEST = 1e30, 1e-30
_hints = cache(get_type_hints)


def read_measurements(path: str | os.PathLike[str]) -> list[Measurements]:
    """Objects may be on a line each, indented, or in an array. Raises `TraceError`."""
    with open_lines(path) as (lines, _):
        runs = [_run(value, line) for line, value in json_values(_bounded(lines))]
        if not runs:
            raise TraceError(f"the file has no runs; {_WAY_OUT}")
        return runs


def _bounded(lines: Lines) -> Lines:
    size = 0
    for number, line in lines:
        if (size := size + len(line)) > MAX_LINE:
            raise TraceError(f"the file has more than {MAX_LINE:,} characters; {_WAY_OUT}", number)
        yield number, line


def _run(result: object, line: int) -> Measurements:
    found = result.get("measurements") if isinstance(result, dict) else None
    if not isinstance(found, dict):
        raise TraceError(f"there are no measurements; {_WAY_OUT}", line)
    if found.get("version") != VERSION:
        cause = f"the measurements have version {quoted(found.get('version'))}, not {VERSION}"
        raise TraceError(f"{cause}; run that replay again", line)
    try:
        run: Measurements = _built(Measurements, found, "measurements")
    except ValueError as error:
        raise TraceError(f"{error}; {_WAY_OUT}", line) from None
    for section in run.sections.values():
        for name, chart in section.charts.items():
            if any(len(x.y) != len(chart.categories or x.x) for x in chart.series):
                raise TraceError(f"the chart {quoted(name)} lacks points; {_WAY_OUT}", line)
    return run


def _built(kind: Any, value: Any, place: str) -> Any:
    """`value` as an instance of the annotation `kind`."""
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is UnionType:
        return None if value is None else _built(arguments[0], value, place)
    if isinstance(kind, type) and is_dataclass(kind) and isinstance(value, dict):
        names, hints = [each.name for each in fields(kind)], _hints(kind)
        if absent := [name for name in names if name not in value]:
            raise ValueError(f"{place}.{absent[0]} is missing")
        return kind(*(_built(hints[name], value[name], f"{place}.{name}") for name in names))
    if origin is dict and isinstance(value, dict):
        return {key: _built(arguments[1], item, f"{place}.{key}") for key, item in value.items()}
    if origin is list and isinstance(value, list):
        return [_built(arguments[0], item, f"{place}[{i}]") for i, item in enumerate(value)]
    if kind is float and type(value) in (int, float) and abs(value) < _LARGEST:
        return value if abs(value) > _SMALLEST else 0
    if (origin is Literal and value in arguments) or (kind is not float and type(value) is kind):
        return value
    raise ValueError(f"{place} cannot be {quoted(value)}")
