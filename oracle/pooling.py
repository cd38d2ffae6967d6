"""The causal attention map, max-pooled by blocks."""

from collections.abc import Callable

import numpy as np

from sparsecheck.oracle import attention
from sparsecheck.oracle.rounding import weight_deviations
from sparsecheck.oracle.tiling import tiles
from sparsecheck.oracle.truth import Truth
from sparsecheck.spec.arrays import Floats
from sparsecheck.spec.attention import Pooling
from sparsecheck.spec.precision import Precision
from sparsecheck.spec.styles import Rounding

EPSILON = 1e-6  # in the denominator of a normalised row


def evaluate_pooling(problem: Pooling, rounding: Rounding) -> Truth:
    """A maximum errs by no more than its worst candidate, so deviations are pooled like values."""
    pooled, deviations, logit_range = _by_key_block(problem, rounding)
    values, sigmas = {"pool1d": pooled}, {"pool1d": deviations}
    poolings: dict[str, Callable[[Pooling, Floats], Floats]] = {
        "pool2d": _by_query_block,
        "target": _by_group,
    }
    for name, pool in poolings.items():
        values[name], sigmas[name] = _normalised(
            pool(problem, pooled), pool(problem, deviations), problem.precision
        )
    return Truth(values, sigmas, most_keys=max(problem.k_lens, default=0), logit_range=logit_range)


def _by_key_block(problem: Pooling, rounding: Rounding) -> tuple[Floats, Floats, float]:
    """Maxima and deviations [tokens, Hq, blocks], and the widest range of logits in a row."""
    pooled, deviations = np.zeros((2, *problem.shape_of("pool1d")))
    logit_range = 0.0
    for span in problem.sequences():
        for kv_head in range(problem.kv_heads):
            rows = span.queries, slice(kv_head * problem.group, (kv_head + 1) * problem.group)
            q, k = (
                problem.q[rows].astype(np.float64),
                problem.k[span.keys, kv_head].astype(np.float64),
            )
            for tile in tiles(problem, span, kv_head):
                its_q, its_k = q[tile.tokens].reshape(-1, problem.head_dim), k[tile.keys]
                x = attention.Operands(
                    *(its_q, its_k, its_k[:, :0], tile.copies, problem.scale),
                    precision=problem.precision,
                    style=rounding.style_for(span.q_len),
                )
                y = attention.forward(x)
                logit_range = max(logit_range, -float(y.gap.min()))
                starts = tile.keys[:: problem.block_size]
                by_key = y.p, weight_deviations(x, y)
                for result, each in zip((pooled, deviations), by_key, strict=True):
                    maxima = np.maximum.reduceat(each, starts, axis=1)
                    result[rows][tile.tokens, :, : len(starts)] = maxima.reshape(
                        len(tile.tokens), problem.group, -1
                    )
    return pooled, deviations, logit_range


def _by_query_block(problem: Pooling, by_token: Floats) -> Floats:
    maxima, size = np.zeros(problem.shape_of("pool2d")), problem.block_size
    for span in problem.sequences():
        for block in span.blocks(size):
            tokens = by_token[span.queries][block * size : (block + 1) * size]
            maxima[span.number * problem.most_blocks + block] = tokens.max(axis=0)
    return maxima


def _by_group(problem: Pooling, by_head: Floats) -> Floats:
    shape = len(by_head), problem.kv_heads, problem.group, problem.most_blocks
    maxima: Floats = by_head.reshape(shape).max(axis=2)
    return maxima


def _normalised(maxima: Floats, deviations: Floats, precision: Precision) -> tuple[Floats, Floats]:
    total = maxima.sum(axis=2, keepdims=True) + EPSILON
    shares = maxima / total
    inherited = (deviations**2 + (shares * deviations.sum(axis=2, keepdims=True)) ** 2) / total**2
    rounded = 2 * (precision.roundoff * shares) ** 2 + precision.underflow**2  # sum and quotient
    return shares, np.sqrt(inherited + rounded) * (deviations > 0)
