"""A top-k ranks whole tiles, so its faults also strike the masked scores and the spare lanes."""

import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from sparsecheck.properties.faults.registry import FAULTS, RARER, Fault, variant
from sparsecheck.properties.faults.slips import LIMITS
from sparsecheck.spec.problem import TopK

_TILES = 1, *LIMITS[3:]


def of_padded_rows() -> Iterator[Fault]:
    """Where such a score wins, the caller turns its column into padding."""
    by_bits, zeros = FAULTS["negative-bits-not-flipped"], RARER["row-padded-with-zeros"]
    for fault, tile in itertools.product((by_bits, zeros), _TILES):
        change = partial(_chosen, fault, tile)
        yield variant(fault.cause.id, fault.cause.text, "chosen", change, fault.needs)


def _chosen(fault: Fault, tile: int, indices: Any, problem: TopK) -> Any:
    spare = [(0, 0), (0, -problem.keys % tile)]
    inside, fill = problem.in_range(), fault.applied("past_the_row", -np.inf, problem)
    scores = np.pad(np.where(inside, problem.scores, -np.inf), spare, constant_values=fill)
    ranks = fault.applied("ranks", scores.astype(np.float32), problem).astype(np.float64)
    order = (-ranks).argsort(kind="stable")[:, : problem.top_k]
    best = np.where(np.take_along_axis(np.pad(inside, spare), order, 1), order, -1)
    return np.pad(best, [(0, 0), (0, problem.top_k - best.shape[1])], constant_values=-1)
