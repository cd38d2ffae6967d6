"""One line of the benchmark."""

from typing import NamedTuple


class Figure(NamedTuple):
    measure: str
    ours: str
    peer: str = ""
    goal: str = ""
    reached: bool | None = None  # None where there is no goal, or no measurement
    is_wrong: bool = False  # what was to be timed failed its check


def at_most(measure: str, value: float, goal: float, unit: str) -> Figure:
    shown = f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
    return Figure(
        measure, f"{shown} {unit}".strip(), goal=f"{goal:g} {unit}".strip(), reached=value <= goal
    )


def times_faster(measure: str, ours: float, peer: str, theirs: float, goal: float | None) -> Figure:
    """Both times are in milliseconds."""
    factor = theirs / ours
    shown = f"{_milliseconds(ours)}, {factor:.2f}×", f"{peer} {_milliseconds(theirs)}"
    return Figure(measure, *shown, *(() if goal is None else (f"{goal:g}×", factor >= goal)))


def wrong(measure: str, detail: str) -> Figure:
    return Figure(measure, detail, is_wrong=True)


def _milliseconds(value: float) -> str:
    return f"{value:,.0f} ms" if value >= 1000 else f"{value:.3g} ms"
