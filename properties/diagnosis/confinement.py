"""Kernels have code of their own for some cases and rows, so a fault may lie in one alone."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from sparsecheck.properties.faults.edits import CHANNEL, HEAD, TOKEN, along, zeroed
from sparsecheck.properties.faults.slips import Axis, regions
from sparsecheck.spec.arrays import Flags
from sparsecheck.spec.case import Case


def _has_fp8_scales(kind: str, case: Case) -> bool:
    fp8 = case.attention.quantized if case.operator.attends else None
    return bool(fp8 and fp8.kind == kind)


def _page_size(case: Case) -> int:
    cache = case.layout.cache
    return cache.page_size if cache and cache.kind == "paged" else 0


PATHS: dict[str, Callable[[Case], Any]] = {
    "when causal": lambda case: case.problem.settings().get("causal") is True,
    "when not causal": lambda case: case.problem.settings().get("causal") is False,
    "with a window": lambda case: case.problem.settings().get("window"),
    "with packed sequences": lambda case: not case.has_batch_axis,
    "with a batch axis": lambda case: case.has_batch_axis,
    "with a paged cache": lambda case: case.layout.cache and case.layout.cache.kind == "paged",
    "with a padded cache": lambda case: case.layout.cache and case.layout.cache.kind != "paged",
    "with pages of one key": lambda case: _page_size(case) == 1,
    "with pages of several keys": lambda case: _page_size(case) > 1,
    "with a group of one head": lambda case: case.problem.group == 1,
    "with a group of several heads": lambda case: case.problem.group > 1,
    "with several splits": lambda case: case.layout.splits > 1,
    "with a block mask": lambda case: case.layout.as_mask,
    "with index lists": lambda case: case.has_lists,
    "with one count for all lists": lambda case: type(case.visited_blocks().counts) is int,
    "with one query for each sequence": lambda case: max(case.problem.q_lens) == 1,
    **{
        f"with an fp8 scale for each {kind}": partial(_has_fp8_scales, kind)
        for kind in ("tensor", "head", "token")
    },
}
# A result's axis, its noun, and the region along it.
REGIONS: dict[str, tuple[int, str, Callable[[Axis], Flags]]] = {
    "in the value channels": (2, CHANNEL, lambda a: a.number < a.problem.value_dim),
    "in the first sequence": (0, TOKEN, lambda a: a.start == 0),
    "in sequences after the first": (0, TOKEN, lambda a: a.start > 0),
    "in sequences of one query": (0, TOKEN, lambda a: np.equal(a.extent, 1)),
    "in sequences of several queries": (0, TOKEN, lambda a: np.greater(a.extent, 1)),
    "in the batch's last token": (0, TOKEN, lambda a: a.start + a.number == len(a.number) - 1),
    "in KV heads after the first": (1, HEAD, lambda a: a.start > 0),
    **{
        f"in {text}{' of a group' * (noun == HEAD)}": (place, noun, region)
        for place, noun in ((2, CHANNEL), (0, TOKEN), (1, HEAD))
        for text, region in regions(noun)
    },
}


def region_of(text: str, case: Case, name: str) -> Flags:
    """With the shape of that result."""
    (place, noun, region), problem = REGIONS[text], case.problem
    ones = np.ones(problem.shape_of(name), np.int8)
    return np.asarray(along(place, noun, zeroed, region, ones, problem, problem.rows_of(name)) == 0)
