"""Hit rate against capacity, as a picture."""

from __future__ import annotations

import io
import os
from itertools import cycle
from typing import TYPE_CHECKING

from kvcore.errors import ArgumentError
from kvcore.extras import require
from kvcore.output_file import writable, write_whole
from kvcore.replay.report import Results
from kvcore.replay.request import Trace
from kvcore.replay.traces.errors import printable
from kvcore.replay.wording import counted

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_SUFFIXES = (".png", ".svg", ".pdf")
_MOST_LABELLED_SIZES = 10


class CurvePlot:
    """Made before a replay, so that a missing extra or a bad path does not waste one."""

    def __init__(self, path: str) -> None:
        if os.path.splitext(path)[1].lower() not in _SUFFIXES:
            raise ArgumentError(f"the plot is {path!r}, but must end in {', '.join(_SUFFIXES)}")
        self._path = writable(path, "plot")
        require("plot", "matplotlib")

    def save(self, trace: Trace, results: Results) -> None:
        """Draws a line for each policy."""
        import matplotlib

        picture = io.BytesIO()
        # Names are the user's: a $ in one starts no formula. In an SVG they stay text.
        with matplotlib.rc_context({"text.parse_math": False, "svg.fonttype": "none"}):
            _figure(trace, results).savefig(picture, format=self._path.suffix[1:].lower(), dpi=120)
        write_whole(self._path, picture.getvalue())


def _figure(trace: Trace, results: Results) -> Figure:
    from matplotlib.figure import Figure
    from matplotlib.ticker import NullFormatter, NullLocator, PercentFormatter, StrMethodFormatter

    figure = Figure(figsize=(8, 5), layout="constrained")
    axes = figure.subplots()
    # Hollow markers of different shapes keep equal lines visible.
    for sweep, marker in zip(results.values(), cycle("os^Dv<>p")):
        sizes, rates = zip(*sorted((r.blocks, r.hit_rate) for r in sweep), strict=True)
        axes.plot(sizes, rates, marker=marker, fillstyle="none", clip_on=False)
    names = list(map(printable, results))
    figure.legend(axes.lines, names, loc="outside lower center", ncols=3, frameon=False)

    axes.set_xscale("log")
    if len(sizes) <= _MOST_LABELLED_SIZES:
        axes.set_xticks(sizes)
        axes.xaxis.set_minor_locator(NullLocator())
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.set_xlabel(f"capacity, in blocks of {counted(sweep[0].block_size, 'token')}")
    axes.set_ylim(0, min(1, max(0.01, axes.get_ylim()[1])))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.set_ylabel("prompt tokens hit")
    axes.set_title(f"{os.path.basename(trace.name)}, {counted(sweep[0].requests, 'request')}")
    axes.grid(alpha=0.3)
    return figure
