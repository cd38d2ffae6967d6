"""report.html: one file that needs no network and no script."""

import importlib
import math
import re
import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping
from decimal import ROUND_CEILING, Context
from importlib import resources
from types import ModuleType
from typing import Any

import jinja2
import numpy as np
from markupsafe import Markup

from sparsecheck.properties.coverage import trigger_names
from sparsecheck.reports.colours import KERNEL_PENS, MASK_COLOURS, SHARE_COLOURS, Pen
from sparsecheck.reports.grid import build_grid, gravity, in_order
from sparsecheck.reports.printable import printable
from sparsecheck.reports.report import Report, count, diagnosis_lines, format_share, replay_command
from sparsecheck.reports.tally import Tally, TensorTally
from sparsecheck.spec.operators import OPERATORS
from sparsecheck.spec.precision import ASSERT_CLOSE_RTOL
from sparsecheck.spec.tensors import OUTPUTS
from sparsecheck.spec.verdict import UNDECIDED

# These keep the page small, though it names every kernel. It says what they leave out.
LIMITS = {"pictured": 24, "findings": 150, "detailed": 200, "layers": 400, "runs": 12, "text": 2500}
_SHARE_WORDS = "exact", "≤ 0.25", "≤ 1", "≤ 10", "≤ 100", "more", "not finite"
_MASK_WORDS = "not attended", "rightly attended", "missed", "wrongly attended"


def render_page(report: Report, has_plots: bool = True) -> str:
    tally, grid = report.tally, build_grid(report)
    # matplotlib takes seconds to import and to draw.
    plots = importlib.import_module(f"{__package__}.plots") if has_plots and report.judged else None
    pens = dict(zip(tally.compared, KERNEL_PENS, strict=False))
    in_the_grid = dict.fromkeys(label for cell in grid.cells for label in cell.kernels)
    labels = sorted(in_the_grid, key=lambda label: gravity(report.verdicts[label]))
    measured = (kernel.implementation for kernel in tally.kernels.values() if kernel.points)
    return _template().render(
        report=report,
        tally=tally,
        grid=grid,
        numbers={label: number for number, label in enumerate(labels, start=1)},
        kernels=[label for label in labels if not tally.kernels[label].is_a_test],
        tests=[label for label in labels if tally.kernels[label].is_a_test],
        watched=[label for label in labels if tally.kernels[label].layers],
        plots=plots,
        pens=pens,
        unplotted=[name for name in dict.fromkeys(measured) if name not in pens],
        distributions=_distributions(plots, tally, pens) if plots else [],
        trends=_trends(plots, tally, pens) if plots and pens else [],
        distances=_distances_by_op(tally),
    )


def _distributions(plots: ModuleType, tally: Tally, pens: dict[str, Pen]) -> list[Markup]:
    by_tensor: dict[str, dict[Pen, list[TensorTally]]] = defaultdict(lambda: defaultdict(list))
    for (label, _, _), group in tally.groups.items():
        if pen := pens.get(tally.kernels[label].implementation):
            for name, tensor in group.tensors.items():
                by_tensor[name][pen].append(tensor)
    return [plots.distribution(name, by_tensor[name]) for name in OUTPUTS if name in by_tensor]


def _trends(plots: ModuleType, tally: Tally, pens: dict[str, Pen]) -> list[Markup]:
    points = {
        pen: np.concatenate([k.points for k in tally.kernels.values() if k.implementation == name])
        for name, pen in pens.items()
    }
    return list(plots.trends({pen: flat.reshape(-1, 4) for pen, flat in points.items()}))


def _distances_by_op(tally: Tally) -> dict[str, dict[tuple[str, str], Any]]:
    by_op: dict[str, dict[tuple[str, str], Any]] = defaultdict(dict)
    for pair, by_tensor in tally.distances.items():
        by_op[tally.kernels[pair[0]].op][pair] = by_tensor
    return {op: by_op[op] for op in in_order(set(by_op))}


def _tensors_in(rows: Iterable[Mapping[str, Any]]) -> list[str]:
    present = {name for row in rows for name in row}
    return [name for name in OUTPUTS if name in present]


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
        "percent": lambda share: f"{min(1.0, share or 0.0):.0%}",
        "tensors": _tensors_in,
        "path_parts": lambda name: re.split(r"(?<=[/:])(?!:)", _as_text(name)),
    }
    style = resources.files(__package__).joinpath("templates/style.css").read_text("utf-8")
    environment.globals |= {
        "style": Markup(style),
        "operators": OPERATORS,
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
