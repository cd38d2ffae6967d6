"""What the indexer and top-k share: each row has a range of keys."""

from dataclasses import replace
from typing import Any

import numpy as np

from sparsecheck.properties.facts import Facts
from sparsecheck.properties.faults.loop_variants import covered
from sparsecheck.properties.faults.registry import fault
from sparsecheck.properties.faults.run import Run
from sparsecheck.properties.faults.slips import Axis
from sparsecheck.properties.triggers import Triggers
from sparsecheck.spec.arrays import Flags, Integers
from sparsecheck.spec.problem import Ranged

RANGES, _NEEDS = "ranges", ("ranges",)


def modelled_ranges(problem: Ranged, run: Run) -> Flags:
    """[rows, keys]"""
    starts, ends = (run.stage(name, getattr(problem, name), problem) for name in ("starts", "ends"))
    keys = Axis(np.arange(problem.keys) - starts[:, None], (ends - starts)[:, None], problem)
    inside = replace(problem, starts=starts, ends=ends).in_range()
    row = Axis(np.arange(problem.keys), problem.keys, problem)
    return inside & covered(run.fault, "range_keys", keys) & covered(run.fault, "row_keys", row)


@fault(RANGES, "ends", "a range includes its end", needs=_NEEDS)
def range_includes_end(ends: Any, problem: Ranged) -> Any:
    return ends + 1


@fault(RANGES, "ends", "a range's last, partly filled tile of 32 is dropped", needs=_NEEDS)
def range_rounds_down(ends: Any, problem: Ranged) -> Any:
    return ends - (ends - problem.starts) % 32


@fault(RANGES, "starts", "every range starts at key 0", needs=_NEEDS)
def range_from_zero(starts: Any, problem: Ranged) -> Any:
    return 0 * starts


@fault(RANGES, "starts", "four rows share the earliest of their starts", needs=_NEEDS)
def start_shared_by_rows(starts: Any, problem: Ranged) -> Any:
    return starts[np.arange(len(starts)) // 4 * 4]


def range_lengths(facts: Facts) -> Integers:
    ranges = facts.case.problem_as(Ranged)
    return ranges.ends - ranges.starts


OF_RANGES: Triggers = {
    "a range of one key": lambda f: (range_lengths(f) == 1).any(),
    "a range that starts inside a tile": lambda f: (f.case.problem_as(Ranged).starts % 16).any(),
    "a range that ends early": lambda f: (f.case.problem_as(Ranged).ends < f.problem.keys).any(),
}
