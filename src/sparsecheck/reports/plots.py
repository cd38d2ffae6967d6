"""The plots, as inline SVG. No one else's text enters them: legends and captions are HTML."""

import io
import re
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib as mpl
import numpy as np
from markupsafe import Markup
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from sparsecheck.properties.diagnosis.pictures import Picture
from sparsecheck.reports.colours import MASK_COLOURS, SHARE_COLOURS, Pen
from sparsecheck.reports.tally import TensorTally
from sparsecheck.spec.arrays import Floats

_RED = "#c62828"
_LEAST, _MOST = 1e-3, 10.0  # shares beyond these are drawn at the edge
# In inches. Each plot is a picture of its own, so that they wrap to any width unstretched.
_THIRD, _QUARTER = 4.1, 3.1  # of the page
_TRAITS = "keys in the longest sequence", "most keys that a query sees", "logit range in a row"
_STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "sparsecheck",
    "savefig.transparent": True,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#8a9199",
    "xtick.color": "#8a9199",
    "ytick.color": "#8a9199",
    "axes.titlesize": 10,
}
_PLAIN = FuncFormatter(
    lambda value, _: f"{value:,g}" if value < 1e5 else f"1e{np.log10(value):.0f}"
)


def distribution(tensor: str, by_pen: Mapping[Pen, Sequence[TensorTally]]) -> Markup:
    """The share of cases whose worst element is below each level."""
    levels = np.geomspace(_LEAST, _MOST, 121)
    with mpl.rc_context(_STYLE):
        figure, (axes,) = _figure(1, _QUARTER, 2.1)
        for number, (pen, tallies) in enumerate(by_pen.items()):
            shares = np.sort(np.concatenate([tally.shares for tally in tallies]))
            below = np.searchsorted(shares, levels, side="right") / len(shares)
            staggered = 7 * number % 24, 24
            axes.plot(levels, 100 * below, linewidth=1.3, markevery=staggered, **_marks(pen))
        axes.axvline(1, color=_RED, linewidth=1, linestyle="--")
        axes.set(title=tensor, xscale="log", xlabel="share of tolerance")
        axes.set(ylabel="% of cases below", ylim=(-3, 104))
        _plain(axes.xaxis)
        return _svg(figure)


def trends(points: Mapping[Pen, Floats]) -> list[Markup]:
    """points: [cases, 4], as `KernelTally.points`. Cases are binned by powers of two."""
    return [_trend(points, column, title) for column, title in enumerate(_TRAITS, start=1)]


def _trend(points: Mapping[Pen, Floats], column: int, title: str) -> Markup:
    with mpl.rc_context(_STYLE):
        figure, (axes,) = _figure(1, _THIRD, 2.6)
        for pen, cases in points.items():
            cases = cases[np.isfinite(cases[:, column])]
            bins = np.round(np.log2(np.maximum(cases[:, column], 0.5)))
            shares, used = np.clip(cases[:, 0], _LEAST, _MOST), np.unique(bins)
            medians = [np.median(shares[bins == one]) for one in used]
            worst = [shares[bins == one].max() for one in used]
            axes.plot(2**used, medians, color=pen.colour, linewidth=1.3, marker=".", markersize=2)
            axes.plot(2**used, worst, linestyle="", **_marks(pen))
        axes.axhline(1, color=_RED, linewidth=1, linestyle="--")
        axes.set_xlim(0.4, max(1.3 * axes.get_xlim()[1], 10))
        axes.set(xscale="log", yscale="log", xlabel=title, ylabel="share of tolerance")
        axes.set_ylim(0.7 * _LEAST, 1.4 * _MOST)
        _plain(axes.xaxis)
        _plain(axes.yaxis)
        return _svg(figure)


def error_map(picture: Picture) -> Markup:
    with mpl.rc_context(_STYLE):
        figure, (axes,) = _figure(1, _THIRD, 2.0)
        _draw(axes, picture, SHARE_COLOURS)
        axes.set(xlabel="token", ylabel="head")
        return _svg(figure)


def masks(picture: Picture) -> Markup:
    blank, right, missed, extra = MASK_COLOURS
    with mpl.rc_context(_STYLE):
        figure, (expected, attended) = _figure(2, _THIRD, 2.0)
        _draw(expected, picture, (blank, right, right, blank))
        _draw(attended, picture, (blank, right, missed, extra))
        expected.set(title="expected", xlabel="key", ylabel="query")
        attended.set(title="attended", xlabel="key")
        return _svg(figure)


def _marks(pen: Pen) -> dict[str, Any]:
    return {"color": pen.colour, "marker": pen.marker, "markersize": 4.5, "markeredgewidth": 0}


def _draw(axes: Any, picture: Picture, colours: Sequence[str]) -> None:
    axes.imshow(
        np.array([list(map(int, row)) for row in picture.rows]),
        cmap=ListedColormap(list(colours)),
        vmin=-0.5,
        vmax=len(colours) - 0.5,
        aspect="auto",
        interpolation="none",
        extent=(-0.5, picture.width - 0.5, picture.height - 0.5, -0.5),
    )
    axes.spines[:].set_visible(True)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(4, integer=True, min_n_ticks=1))


def _figure(panels: int, width: float, height: float) -> tuple[Figure, Any]:
    """Margins are in inches and fixed: a layout engine would draw every figure twice."""
    figure = Figure(figsize=(width, height))
    margins = {"left": 0.72 / width, "right": 1 - 0.25 / width, "wspace": 0.1}
    margins |= {"bottom": 0.45 / height, "top": 1 - 0.25 / height}
    return figure, figure.subplots(1, panels, sharey=True, squeeze=False, gridspec_kw=margins)[0]


def _plain(axis: Any) -> None:
    axis.set_major_locator(LogLocator(numticks=6))
    axis.set_major_formatter(_PLAIN)
    axis.set_minor_locator(NullLocator())


def _svg(figure: Figure) -> Markup:
    text = io.StringIO()
    figure.savefig(
        text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
    )
    svg = "<svg" + text.getvalue().partition("<svg")[2]
    # Inside HTML it needs no namespaces, and its groups' ids would clash with the next plot's.
    return Markup(re.sub(r' xmlns(:xlink)?="[^"]*"|(?<=<g) id="[^"]*"|(?<=>)\s+(?=<)', "", svg))
