"""Faults in pooling the attention map. Those of the softmax before it strike here too."""

from typing import Any

import numpy as np

from sparsecheck.properties.faults.model import HeadModel
from sparsecheck.properties.faults.registry import fault

POOLING = "pooling"
_NEEDS = ("pooling",)


@fault(POOLING, "pool1d", "a block's probabilities are summed, not maximised", needs=_NEEDS)
def sums_blocks(pooled: Any, at: HeadModel) -> Any:
    return np.add.reduceat(at.p, at.keys[:: at.size], axis=2)


@fault(POOLING, "pool1d", "the 1D map is not divided by the softmax's denominator", needs=_NEEDS)
def no_denominator(pooled: Any, at: HeadModel) -> Any:
    return pooled * at.total


@fault(POOLING, "pool1d", "the 1D map's rows are normalised", needs=_NEEDS)
def normalises_1d(pooled: Any, at: HeadModel) -> Any:
    return pooled / pooled.sum(axis=2, keepdims=True)


@fault(POOLING, "pool1d", "a block's maximum is the running one", needs=_NEEDS)
def running_maximum(pooled: Any, at: HeadModel) -> Any:
    is_visible = at.keys[:: at.size] <= at.position[:, None]
    return np.maximum.accumulate(pooled, axis=2) * is_visible


@fault(POOLING, "pool1d", "a block is divided by the sum so far, not the row's", needs=_NEEDS)
def running_denominator(pooled: Any, at: HeadModel) -> Any:
    return np.nan_to_num(pooled / at.p.cumsum(axis=2)[..., at.size - 1 :: at.size])


@fault(POOLING, "pool1d", "a block's maximum takes in keys after the query", needs=_NEEDS)
def maximum_sees_the_future(pooled: Any, at: HeadModel) -> Any:
    p = np.exp(at.unmasked - at.lse) * at.exists
    is_visible = at.keys[:: at.size] <= at.position[:, None]
    return np.where(is_visible, np.maximum.reduceat(p, at.keys[:: at.size], axis=2), 0)


@fault(POOLING, "tiles", "a tile's maximum is that of its last token", needs=_NEEDS)
def last_token_of_tile(tiles: Any, at: HeadModel) -> Any:
    return at.pooled[:, np.minimum(at.keys[:: at.size] + at.size, at.span.q_len) - 1]


@fault(POOLING, "tiles", "the tokens of a tile are summed, not maximised", needs=_NEEDS)
def sums_tokens(tiles: Any, at: HeadModel) -> Any:
    return np.add.reduceat(at.pooled, at.keys[:: at.size], axis=1)


@fault(POOLING, "tiles", "rows past the sequence's end enter the last tile", needs=_NEEDS)
def padding_rows_pooled(tiles: Any, at: HeadModel) -> Any:
    if at.span.q_len % at.size:  # such a row has q = 0, and so equal weights
        tiles[:, -1] = np.maximum(tiles[:, -1], 1 / at.span.k_len)
    return tiles


@fault(POOLING, "pool2d", "the 2D map is not normalised", needs=_NEEDS)
def leaves_2d_raw(normalised: Any, at: HeadModel) -> Any:
    return np.maximum.reduceat(at.pooled, at.keys[:: at.size], axis=1)


@fault(POOLING, "group", "the target averages the group, and does not maximise it", needs=_NEEDS)
def averages_group(maxima: Any, at: HeadModel) -> Any:
    return at.pooled.mean(axis=0)


@fault(POOLING, "group", "each head is normalised before the group's maximum", needs=_NEEDS)
def normalises_heads_first(maxima: Any, at: HeadModel) -> Any:
    return (at.pooled / at.pooled.sum(axis=2, keepdims=True)).max(axis=0)


@fault(POOLING, "target", "the target is not normalised", needs=_NEEDS)
def leaves_target_raw(normalised: Any, at: HeadModel) -> Any:
    return at.pooled.max(axis=0)
