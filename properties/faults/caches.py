"""Faults in decoding: the cache's origin, and dividing and merging the splits."""

from typing import Any

import numpy as np

from sparsecheck.properties.faults.model import HeadModel
from sparsecheck.properties.faults.registry import Cause, fault

CACHES, SPLITS = "caches", "splits"
_DECODE = ("cache", "blocks")
_ZERO_IS_EMPTY = Cause("zero-lse-split-is-empty", "a split whose LSE is 0 is taken for empty")


@fault(
    CACHES, "origin", "blocks are counted from the first key, not the cache's start", needs=_DECODE
)
def blocks_from_first_key(origin: Any, at: HeadModel) -> Any:
    return 0


@fault(CACHES, "origin", "the left padding is rounded down to whole blocks", needs=_DECODE)
def origin_rounds_down(origin: Any, at: HeadModel) -> Any:
    return origin - origin % at.size


@fault(CACHES, "exists", "the block in which the left padding ends is dropped", needs=_DECODE)
def drops_first_partial_block(exists: Any, at: HeadModel) -> Any:
    return exists & (at.keys >= -at.origin % at.size)


@fault(SPLITS, "copies", "the slots left over by the division into splits are lost", needs=_DECODE)
def drops_remainder(copies: Any, at: HeadModel) -> Any:
    slot, slots, splits = _slots(at)
    return copies * (slot < slots // splits * splits)


@fault(SPLITS, "out", "the splits are averaged, not weighted by their LSEs", needs=_DECODE)
def splits_averaged(out: Any, at: HeadModel) -> Any:
    outs, lses = _parts(at)
    return _merged(outs, np.where(np.isinf(lses), lses, 0))


@fault(SPLITS, "out", "the splits' LSEs are in base 2, and merged as natural", needs=_DECODE)
def split_lse_in_base_two(out: Any, at: HeadModel) -> Any:
    outs, lses = _parts(at)
    return _merged(outs, lses / np.log(2))


@fault(SPLITS, "out", "an empty split counts with an LSE of 0", needs=_DECODE)
def empty_split_counts(out: Any, at: HeadModel) -> Any:
    outs, lses = _parts(at)
    return _merged(outs, np.where(np.isinf(lses), 0, lses))


@fault(SPLITS, "out", "an empty split gives NaN, which survives the merge", needs=_DECODE)
def empty_split_is_nan(out: Any, at: HeadModel) -> Any:
    return np.where(np.isinf(_parts(at)[1]).any(axis=0), np.nan, out)


@fault(SPLITS, "out", _ZERO_IS_EMPTY, needs=_DECODE)
def zero_lse_split_dropped(out: Any, at: HeadModel) -> Any:
    outs, lses = _parts(at)
    return _merged(outs, np.where(lses == 0, -np.inf, lses))


@fault(SPLITS, "out", _ZERO_IS_EMPTY, needs=_DECODE)
def zero_lse_row_is_nan(out: Any, at: HeadModel) -> Any:
    lses = _parts(at)[1]
    none_is_left = ((lses == 0) | np.isinf(lses)).all(axis=0)
    return np.where(none_is_left, np.nan, zero_lse_split_dropped(out, at))


@fault(SPLITS, "lse", "the LSE is that of the largest split", needs=_DECODE)
def lse_of_one_split(lse: Any, at: HeadModel) -> Any:
    return _parts(at)[1].max(axis=0)


def _slots(at: HeadModel) -> tuple[Any, int, int]:
    """Each key's slot [K], the number of slots, and that of splits. A mask has one for a block."""
    cache = at.case.layout.cache
    block, splits = (at.origin + at.keys) // at.size, cache.splits if cache else 1
    if at.case.has_lists:
        return (at.ids[0, :, None] == block).argmax(axis=0), at.blocks.width, splits
    return block, at.case.most_blocks, splits


def _parts(at: HeadModel) -> tuple[Any, Any]:
    """outs [splits, G, 1, Dv] and LSEs [splits, G, 1, 1], with the slots divided evenly."""
    slot, slots, splits = _slots(at)
    sizes = slots // splits + (np.arange(splits) < slots % splits)
    is_own = np.searchsorted(sizes.cumsum(), slot, "right") == np.arange(splits)[:, None]
    logits = np.where(is_own[:, None, None], at.logits, -np.inf).astype(np.float64)
    lses = np.logaddexp.reduce(logits, axis=3, keepdims=True)
    return np.exp(logits - np.where(np.isinf(lses), 0, lses)) @ at.v, lses


def _merged(outs: Any, lses: Any) -> Any:
    whole = np.logaddexp.reduce(lses, axis=0)
    return (np.exp(lses - np.where(np.isinf(whole), 0, whole)) * outs).sum(axis=0)
