"""Draws a chart as inline SVG. Colours are the style sheet's, so that they follow the theme."""

from __future__ import annotations

from collections.abc import Iterator

from kvcore.replay.measure.figures import Chart, Series, written
from kvcore.replay.page.axes import Axis
from kvcore.replay.page.markup import Markup, tag

_WIDTH, _HEIGHT = 520, 250
_LEFT, _RIGHT, _TOP, _BOTTOM = 56, 22, 10, 42
_BAR, _BAR_LEFT, _BAR_RIGHT = 13, 160, 62
_COLOURS = 8
_MOST_MARKED = 16
_LONGEST_CATEGORY = 25


def draw(chart: Chart) -> Markup:
    """With its title and legend."""
    if chart.categories:
        height = len(chart.categories) * (_BAR * len(chart.series) + 12) + 4
        shapes = _bars(chart)
    else:
        height, shapes = _HEIGHT, _lines(chart)
    legend = (
        tag("li", tag("i", class_=_colour(i)), each.name, " ", tag("small", each.basis))
        for i, each in enumerate(chart.series)
    )
    return tag(
        "figure",
        tag("figcaption", chart.title),
        tag("svg", shapes, viewBox=f"0 0 {_WIDTH} {height}", role="img", aria_label=chart.title),
        tag("ul", legend, class_="legend"),
    )


def _colour(index: int) -> str:
    return f"c{index % _COLOURS}" + (" dashed" if index // _COLOURS % 2 else "")


def _points(chart: Chart, series: Series) -> list[tuple[float, float]]:
    return [
        (x, y)
        for x, y in zip(series.x, series.y, strict=True)
        if (x > 0 or not chart.log_x) and (y > 0 or not chart.log_y)
    ]


def _lines(chart: Chart) -> Iterator[Markup]:
    lines = [_points(chart, each) for each in chart.series]
    if not any(lines):
        return
    xs, ys = zip(*(point for line in lines for point in line), strict=True)
    right, bottom = _WIDTH - _RIGHT, _HEIGHT - _BOTTOM
    across = Axis(xs, chart.x_unit, chart.log_x, _LEFT, right)
    up = Axis(ys, chart.y_unit, chart.log_y, bottom, _TOP)
    for tick in up.ticks:
        yield tag("line", x1=_LEFT, x2=right, y1=up(tick), y2=up(tick))
        yield tag("text", up.label(tick), x=_LEFT - 8, y=up(tick) + 4, text_anchor="end")
    for tick in across.ticks:
        yield tag("line", x1=across(tick), x2=across(tick), y1=_TOP, y2=bottom)
        yield tag("text", across.label(tick), x=across(tick), y=bottom + 17, text_anchor="middle")
    yield tag("text", chart.x_label, x=(_LEFT + right) / 2, y=_HEIGHT - 5, text_anchor="middle")

    for index, (series, line) in enumerate(zip(chart.series, lines, strict=True)):
        style = f"mark {_colour(index)}"
        # Sizes that were run are not joined: a line would claim the ones between them.
        if len(line) > 1 and not (chart.overlay and series.basis == "measured"):
            points = " ".join(f"{across(x):.1f},{up(y):.1f}" for x, y in line)
            yield tag("polyline", points=points, class_=style)
        if len(line) <= _MOST_MARKED or (chart.overlay and series.basis == "measured"):
            for x, y in line:
                tip = f"{series.name}: {written(y, chart.y_unit)} at {written(x, chart.x_unit)}"
                yield tag("circle", tag("title", tip), cx=across(x), cy=up(y), r=4, class_=style)


def _bars(chart: Chart) -> Iterator[Markup]:
    most = max((y for each in chart.series for y in each.y), default=0)
    scale = (_WIDTH - _BAR_LEFT - _BAR_RIGHT) / most if most > 0 else 0
    group = _BAR * len(chart.series)
    for row, name in enumerate(chart.categories):
        top = row * (group + 12) + 6
        short = name if len(name) <= _LONGEST_CATEGORY else name[: _LONGEST_CATEGORY - 1] + "…"
        middle = top + group / 2 + 3
        yield tag("text", short, tag("title", name), x=_BAR_LEFT - 8, y=middle, text_anchor="end")
        for index, series in enumerate(chart.series):
            value, y = series.y[row], top + index * _BAR
            length, style = max(value * scale, 1), f"mark {_colour(index)}"
            yield tag("rect", x=_BAR_LEFT, y=y, width=length, height=_BAR - 2, rx=2, class_=style)
            yield tag("text", written(value, chart.y_unit), x=_BAR_LEFT + length + 6, y=y + 10)
