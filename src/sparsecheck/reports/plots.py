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
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullLocator

from sparsecheck.properties.diagnosis.pictures import Picture
from sparsecheck.reports.colours import MASK_COLOURS, SHARE_COLOURS
from sparsecheck.reports.tally import TensorTally
from sparsecheck.spec.arrays import Floats

_RED = "#c62828"
_LEAST, _MOST = 1e-3, 10.0  # shares beyond these are drawn at the edge
_STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "sparsecheck",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#8a9199",
    "axes.titlesize": 10,
}
_PLAIN = FuncFormatter(lambda value, _: f"{value:,g}")


def distributions(by_tensor: Mapping[str, Mapping[str, Sequence[TensorTally]]]) -> Markup:
    """For each tensor and colour, the share of cases whose worst element is below each level."""
    levels = np.geomspace(_LEAST, _MOST, 121)
    with mpl.rc_context(_STYLE):
        figure, panels = _figure(len(by_tensor), 2.3 * len(by_tensor) + 0.5, 2.2)
        for axes, (name, by_colour) in zip(panels, by_tensor.items(), strict=True):
            for colour, tallies in by_colour.items():
                shares = np.sort(np.concatenate([tally.shares for tally in tallies]))
                below = np.searchsorted(shares, levels, side="right") / len(shares)
                axes.plot(levels, 100 * below, color=colour, linewidth=1.4)
            axes.axvline(1, color=_RED, linewidth=1, linestyle="--")
            axes.set(title=name, xscale="log", xlabel="share of budget", ylim=(0, 103))
            _plain(axes.xaxis)
        panels[0].set_ylabel("% of cases below")
        return _svg(figure)


def trends(points: Mapping[str, Floats]) -> Markup:
    """points: [cases, 4] by colour, as `KernelTally.points`. Cases are binned by powers of two."""
    titles = "keys in the longest sequence", "most keys that a query sees", "logit range in a row"
    with mpl.rc_context(_STYLE):
        figure, panels = _figure(len(titles), 12, 2.8)
        for column, (axes, title) in enumerate(zip(panels, titles, strict=True), start=1):
            for colour, cases in points.items():
                cases = cases[np.isfinite(cases[:, column])]
                bins = np.round(np.log2(np.maximum(cases[:, column], 0.5)))
                shares, used = np.clip(cases[:, 0], _LEAST, _MOST), np.unique(bins)
                medians = [np.median(shares[bins == one]) for one in used]
                worst = [shares[bins == one].max() for one in used]
                axes.plot(2**used, medians, color=colour, linewidth=1.4, marker=".", markersize=3)
                axes.plot(2**used, worst, color=colour, linestyle="", marker="^", markersize=4)
            axes.axhline(1, color=_RED, linewidth=1, linestyle="--")
            axes.set_xlim(0.4, max(axes.get_xlim()[1], 10))
            axes.set(xscale="log", yscale="log", xlabel=title, ylim=(0.7 * _LEAST, 1.4 * _MOST))
            _plain(axes.xaxis)
            _plain(axes.yaxis)
        panels[0].set_ylabel("share of budget")
        return _svg(figure)


def error_map(picture: Picture) -> Markup:
    with mpl.rc_context(_STYLE):
        figure, (axes,) = _figure(1, 5.4, 2.0)
        _draw(axes, picture, SHARE_COLOURS)
        axes.set(xlabel="token", ylabel="head")
        return _svg(figure)


def masks(picture: Picture) -> Markup:
    blank, right, missed, extra = MASK_COLOURS
    with mpl.rc_context(_STYLE):
        figure, (expected, attended) = _figure(2, 5.4, 2.4)
        _draw(expected, picture, (blank, right, right, blank))
        _draw(attended, picture, (blank, right, missed, extra))
        expected.set(title="expected", xlabel="key", ylabel="query")
        attended.set(title="attended", xlabel="key")
        return _svg(figure)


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
        axis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))


def _figure(panels: int, width: float, height: float) -> tuple[Figure, Any]:
    """Margins are in inches and fixed: a layout engine would draw every figure twice."""
    figure = Figure(figsize=(width, height))
    margins = {"left": 0.72 / width, "right": 1 - 0.15 / width, "wspace": 0.1}
    margins |= {"bottom": 0.45 / height, "top": 1 - 0.25 / height}
    return figure, figure.subplots(1, panels, sharey=True, squeeze=False, gridspec_kw=margins)[0]


def _plain(axis: Any) -> None:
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
