"""report.html: one file that needs no network and no script."""

import importlib
import math
import statistics
from decimal import ROUND_CEILING, Context
from importlib import resources
from typing import Any

import jinja2
import numpy as np
from markupsafe import Markup

from sparsecheck.properties.coverage import trigger_names
from sparsecheck.reports.colours import KERNEL_COLOURS, MASK_COLOURS, SHARE_COLOURS
from sparsecheck.reports.printable import printable
from sparsecheck.reports.report import Report, count, diagnosis_lines, format_share, replay_command
from sparsecheck.reports.tally import TensorTally
from sparsecheck.spec.precision import ASSERT_CLOSE_RTOL
from sparsecheck.spec.verdict import UNDECIDED

# These keep the page small, whatever the results hold. It says what they leave out.
LIMITS = {"pictured": 24, "findings": 150, "kernels": 60, "groups": 120, "runs": 12, "text": 2500}
_PANELS = 8  # in one row
_SHARE_WORDS = "exact", "≤ 0.25", "≤ 1", "≤ 10", "≤ 100", "more", "not finite"
_MASK_WORDS = "not attended", "rightly attended", "missed", "wrongly attended"


def render_page(report: Report, has_plots: bool = True) -> str:
    tally = report.tally
    # matplotlib takes seconds to import and to draw.
    plots = importlib.import_module(f"{__package__}.plots") if has_plots and report.judged else None
    palette = dict(zip(tally.compared, KERNEL_COLOURS, strict=False))
    colours = {label: palette[k.name] for label, k in tally.kernels.items() if k.name in palette}
    by_tensor: dict[str, dict[str, list[TensorTally]]] = {name: {} for name in tally.tensors}
    for (kernel, _, _), group in tally.groups.items():
        for name in group.tensors.keys() & by_tensor.keys() if kernel in colours else ():
            by_tensor[name].setdefault(colours[kernel], []).append(group.tensors[name])
    by_tensor = {name: by_colour for name, by_colour in by_tensor.items() if by_colour}
    panels = list(by_tensor.items())
    points = {
        colour: np.concatenate(
            [k.points for k in tally.kernels.values() if k.name == name]
        ).reshape(-1, 4)
        for name, colour in palette.items()
    }
    return _template().render(
        report=report,
        tally=tally,
        kernels=[(name, tally.kernels[name]) for name in report.verdicts][: LIMITS["kernels"]],
        groups=sorted((key, group) for key, group in tally.groups.items() if group.tensors),
        colours=colours,
        palette=palette,
        tensors=tally.tensors,
        distributions=[
            plots.distributions(dict(panels[start : start + _PANELS]))
            for start in range(0, len(panels), _PANELS)
            if plots
        ],
        trends=by_tensor and plots and plots.trends(points),
        plots=plots,
    )


def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "templates"),
        autoescape=True,
        finalize=_as_text,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "count": count,
        "share": format_share,
        "number": "{:,}".format,
        "error": lambda value: "-" if value is None else f"{value:.1e}" if value else "0",
        "tolerance": round_up,
        "median": statistics.median_high,
    }
    style = resources.files(__package__).joinpath("templates/style.css").read_text("utf-8")
    environment.globals |= {
        "style": Markup(style),
        "most_colours": len(KERNEL_COLOURS),
        "limits": LIMITS,
        "trigger_names": trigger_names,
        "undecided": UNDECIDED,
        "default_rtol": {**ASSERT_CLOSE_RTOL, "tf32": ASSERT_CLOSE_RTOL["float32"]},
        "diagnosis_lines": diagnosis_lines,
        "replay_command": replay_command,
        "share_legend": list(zip(_SHARE_WORDS, SHARE_COLOURS, strict=True)),
        "mask_legend": list(zip(_MASK_WORDS, MASK_COLOURS, strict=True)),
    }
    return environment.get_template("page.html")


def round_up(tolerance: float | None) -> str:
    """To two digits, and never down: the figure shown must pass."""
    if tolerance is None or not math.isfinite(tolerance):
        return "-"
    rounded = Context(prec=2, rounding=ROUND_CEILING).create_decimal(tolerance)
    return f"{float(rounded):.1e}" if tolerance else "0"


def _as_text(value: Any) -> Any:
    if isinstance(value, Markup) or not isinstance(value, str):
        return value
    return printable(value if len(value) <= LIMITS["text"] else f"{value[: LIMITS['text']]} [...]")
