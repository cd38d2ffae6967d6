"""A finite number stands for -inf, and so outweighs the keys whose logits lie lower still."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from sparsecheck.properties.faults.arithmetic import LOG2_E, in_visited_blocks
from sparsecheck.properties.faults.model import HeadModel
from sparsecheck.properties.faults.registry import FAULTS, Fault, variant
from sparsecheck.properties.faults.slips import KEY_TILES

_FILLS = [-size / unit for size in (1e3, 1e4, 5e4, 65504, 1e5, 1e6) for unit in (1, LOG2_E)]
_WORDS = "masked logits are a finite number, not -inf"


def of_finite_masks() -> Iterator[Fault]:
    """A case tells little of the number, so they all have the same words."""
    for fill in _FILLS:
        for tile in (None, *KEY_TILES):
            yield variant("finite-mask", _WORDS, "attended", partial(_filled, fill, tile))


def of_finite_starts() -> Iterator[Fault]:
    cause = FAULTS["maximum-starts-finite"].cause
    for fill in _FILLS:
        for is_scaled in (False, True):
            yield variant(cause.id, cause.text, "largest", partial(_floored, fill, is_scaled))


def _floored(fill: float, is_scaled: bool, largest: Any, at: HeadModel) -> Any:
    return np.maximum(largest, np.float32(fill * (abs(at.scale) if is_scaled else 1)))


def _filled(fill: float, tile: int | None, attended: Any, at: HeadModel) -> Any:
    """Keys past the sequence's end fill up the last tile, and their V is 0."""
    visited, spare = in_visited_blocks(at) > 0, 0
    if tile:
        visited = (at.selected > 0) & (at.keys // tile <= at.last_key[:, None] // tile)
        spare = (-at.span.k_len % tile) * visited[:, at.span.k_len - 1, None]
        visited &= at.exists
    masked = visited & ~at.visible
    out, lse = attended
    whole = np.logaddexp(lse, fill + np.log(masked.sum(axis=-1, keepdims=True) + spare))
    values = masked @ (at.problem.v[at.rows, at.source] * at.exists[:, None])
    filled = out * np.exp(lse - whole) + values * np.exp(np.minimum(fill - whole, 0))
    return np.where(np.isinf(whole), out, filled), whole
