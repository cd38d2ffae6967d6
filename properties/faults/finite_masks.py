"""A finite number stands for -inf, and so outweighs the keys whose logits lie lower still.

A case tells little of the number, so those that differ only in it have the same words.
"""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from sparsecheck.properties.faults.arithmetic import LOG2_E, in_visited_blocks
from sparsecheck.properties.faults.model import HeadModel
from sparsecheck.properties.faults.registry import FAULTS, Fault, variant
from sparsecheck.properties.faults.slips import KEY_TILES

Fill = Callable[[HeadModel], Any]  # as a natural, scaled logit
Masked = Callable[[HeadModel], tuple[Any, Any]]  # the keys [Tq, K], and how many of zeros [Tq, 1]
_SIZES = 1e2, 1e3, 1e4, 5e4, 65504, 1e5, 1e6
_WORDS = {
    False: "masked logits are a finite number, not -inf",
    True: "masked logits are lowered by a finite number, not to -inf",
}


def of_finite_masks() -> Iterator[Fault]:
    kinds: list[Masked] = [_in_blocks, _in_slots, _unselected]
    kinds += [partial(_in_tiles, tile) for tile in KEY_TILES]
    for fill, masked, (is_added, words) in itertools.product(_fills(), kinds, _WORDS.items()):
        logits = partial(_masked_logits, fill, masked, is_added)
        yield variant("finite-mask", words, "attended", partial(_attended, logits))
        yield variant("finite-mask", words, "pooled_p", partial(_pooled, logits), ("pooling",))


def of_finite_starts() -> Iterator[Fault]:
    """A sum that has underflowed gives NaN, or 0 if it is guarded or has started at 1."""
    starts = [("maximum-starts-finite", fill) for fill in _fills()]
    for name, fill in (*starts, ("maximum-starts-at-zero", lambda at: 0.0)):
        cause = FAULTS[name].cause
        floored = variant(cause.id, cause.text, "largest", partial(_floored, fill))
        yield floored
        for stage, change in (("divisor", _guarded), ("total", partial(_from_one, fill))):
            yield floored._replace(beside=variant("", "", stage, change))


def _fills() -> Iterator[Fill]:
    for size in _SIZES:
        yield partial(_fill, -size, False)
        yield partial(_fill, -size / LOG2_E, False)
        yield partial(_fill, -size, True)


def _fill(value: float, is_scaled: bool, at: HeadModel) -> Any:
    return np.float32(value * (abs(at.scale) if is_scaled else 1))


def _floored(fill: Fill, largest: Any, at: HeadModel) -> Any:
    return np.maximum(largest, fill(at))


def _guarded(total: Any, at: HeadModel) -> Any:
    return np.where(total == 0, 1, total)


def _from_one(fill: Fill, total: Any, at: HeadModel) -> Any:
    return total + np.exp(fill(at) - at.largest)


def _in_blocks(at: HeadModel) -> tuple[Any, Any]:
    return in_visited_blocks(at) > 0, 0


def _in_slots(at: HeadModel) -> tuple[Any, Any]:
    return at.selected > 0, at.size * (at.ids < 0).sum(axis=1, keepdims=True)


def _unselected(at: HeadModel) -> tuple[Any, Any]:
    return at.is_shown, 0


def _in_tiles(tile: int, at: HeadModel) -> tuple[Any, Any]:
    """Keys past the sequence's end fill up the last tile."""
    visited = (at.selected > 0) & (at.keys // tile <= at.last_key[:, None] // tile)
    return visited & at.exists, (-at.span.k_len % tile) * visited[:, at.span.k_len - 1, None]


def _masked_logits(fill: Fill, masked: Masked, is_added: bool, at: HeadModel) -> tuple[Any, Any]:
    """[G, Tq, K], and the LSE of them and of the keys of zeros."""
    (visited, spare), own = masked(at), 0
    if is_added:
        own = at.scale * at.q @ _read("k", at).T
    logits = np.where(visited & ~at.visible, fill(at) + own, -np.inf)
    return logits, np.logaddexp(
        np.logaddexp.reduce(logits, -1, keepdims=True), fill(at) + np.log(spare)
    )


def _read(name: str, at: HeadModel) -> Any:
    return getattr(at.problem, name)[at.rows, at.source] * (at.keys < at.span.k_len)[:, None]


def _attended(masked_logits: Callable[[HeadModel], Any], attended: Any, at: HeadModel) -> Any:
    (out, lse), (logits, of_masked) = attended, masked_logits(at)
    whole = np.logaddexp(lse, of_masked).astype(np.float32)
    filled = out * np.exp(lse - whole) + np.exp(logits - whole) @ _read("v", at)
    return np.where(np.isinf(whole), out, filled), whole


def _pooled(masked_logits: Callable[[HeadModel], Any], p: Any, at: HeadModel) -> Any:
    logits, of_masked = masked_logits(at)
    whole = np.logaddexp(at.lse, of_masked).astype(np.float32)
    return np.where(np.isinf(whole), p, p * np.exp(at.lse - whole) + np.exp(logits - whole))
