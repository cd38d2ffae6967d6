"""What the indexer and top-k share: each row has a range of keys."""

from typing import Any

import numpy as np

from sparsecheck.properties.facts import Facts
from sparsecheck.properties.faults.heads import Run
from sparsecheck.properties.faults.registry import fault
from sparsecheck.properties.triggers import Triggers
from sparsecheck.spec.arrays import Flags, Integers
from sparsecheck.spec.case import Case

RANGES, _OPS = "ranges", ("indexer", "topk")


def modelled_ranges(case: Case, run: Run) -> Flags:
    """[rows, keys]"""
    starts, ends = (run.stage(name, case.extras[name], case) for name in ("starts", "ends"))
    inside: Flags = (starts[:, None] <= np.arange(case.keys)) & (
        np.arange(case.keys) < ends[:, None]
    )
    return inside


@fault(RANGES, "ends", "a range includes its end", ops=_OPS)
def range_includes_end(ends: Any, case: Case) -> Any:
    return ends + 1


@fault(RANGES, "ends", "a range's last, partly filled tile of 32 is dropped", ops=_OPS)
def range_rounds_down(ends: Any, case: Case) -> Any:
    return ends - (ends - case.extras["starts"]) % 32


@fault(RANGES, "starts", "every range starts at key 0", ops=_OPS)
def range_from_zero(starts: Any, case: Case) -> Any:
    return 0 * starts


@fault(RANGES, "starts", "four rows share the earliest of their starts", ops=_OPS)
def start_shared_by_rows(starts: Any, case: Case) -> Any:
    return starts[np.arange(len(starts)) // 4 * 4]


def range_lengths(facts: Facts) -> Integers:
    lengths: Integers = facts.case.extras["ends"] - facts.case.extras["starts"]
    return lengths


OF_RANGES: Triggers = {
    "a range of one key": lambda f: (range_lengths(f) == 1).any(),
    "a range that starts inside a tile": lambda f: (f.case.extras["starts"] % 16).any(),
    "a range that ends early": lambda f: (f.case.extras["ends"] < f.case.keys).any(),
}
