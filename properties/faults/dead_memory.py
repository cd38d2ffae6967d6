"""A load lacks its mask. The logits are masked rightly, so only a NaN that it reads shows."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from sparsecheck.properties.faults.model import HeadModel
from sparsecheck.properties.faults.registry import FAULTS, Fault, variant
from sparsecheck.properties.faults.slips import KEY_TILES

DEAD_MEMORY = FAULTS["loads-dead-memory"].cause
Rule = Callable[[HeadModel], Any]  # the queries that read it [Tq]


def of_dead_memory() -> Iterator[Fault]:
    rules: list[Rule] = [_has_padding]
    for tile in (None, *KEY_TILES):
        rules += [partial(_reads_the_tail, tile, rows) for rows in (1, *KEY_TILES)]
    for rule in rules:
        yield variant(DEAD_MEMORY.id, DEAD_MEMORY.text, "out", partial(_spoiled, rule))


def _spoiled(rule: Rule, out: Any, at: HeadModel) -> Any:
    return np.where(rule(at)[:, None], np.nan, out) if np.isnan(at.case.layout.fill) else out


def _has_padding(at: HeadModel) -> Any:
    return (at.ids < 0).any(axis=1) & at.case.has_lists


def _reads_the_tail(tile: int | None, rows: int, at: HeadModel) -> Any:
    """Outside a cache, the next sequence follows, and only the last is followed by dead memory."""
    tile, k_len = tile or at.size, at.span.k_len
    room = 0 if at.case.layout.cache else at.problem.keys - at.span.keys.stop
    sees = (at.copies[:, (k_len - 1) // tile * tile :] > 0).any(axis=1)
    tokens = np.arange(at.span.q_len)
    return np.logical_or.reduceat(sees, tokens[::rows])[tokens // rows] & (-k_len % tile > room)
