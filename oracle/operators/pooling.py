"""The causal attention map, max-pooled by blocks."""

from collections.abc import Callable

import numpy as np

from sparsecheck.oracle import attention
from sparsecheck.oracle.rounding import weight_deviations
from sparsecheck.oracle.tiling import tiles
from sparsecheck.oracle.truth import Truth
from sparsecheck.spec.arrays import Floats
from sparsecheck.spec.case import Case
from sparsecheck.spec.precision import Precision

EPSILON = 1e-6  # in the denominator of a normalised row


def evaluate_pooling(case: Case, threads: int) -> Truth:
    """A maximum errs by no more than its worst candidate, so deviations are pooled like values."""
    pooled, deviations, logit_range = _by_key_block(case)
    values, sigmas = {"pool1d": pooled}, {"pool1d": deviations}
    poolings: dict[str, Callable[[Case, Floats], Floats]] = {
        "pool2d": _by_query_block,
        "target": _by_group,
    }
    for name, pool in poolings.items():
        values[name], sigmas[name] = _normalised(
            pool(case, pooled), pool(case, deviations), case.precision
        )
    return Truth(values, sigmas, most_keys=max(case.k_lens, default=0), logit_range=logit_range)


def _by_key_block(case: Case) -> tuple[Floats, Floats, float]:
    """Maxima and deviations [tokens, Hq, blocks], and the widest range of logits in a row."""
    pooled, deviations = np.zeros((2, *case.shape_of("pool1d")))
    logit_range = 0.0
    for span in case.sequences():
        for kv_head in range(case.kv_heads):
            rows = span.queries, slice(kv_head * case.group, (kv_head + 1) * case.group)
            q, k = case.q[rows].astype(np.float64), case.k[span.keys, kv_head].astype(np.float64)
            for tile in tiles(case, span, kv_head):
                its_q, its_k = q[tile.tokens].reshape(-1, case.head_dim), k[tile.keys]
                x = attention.Operands(
                    *(its_q, its_k, its_k[:, :0], tile.copies, case.scale),
                    precision=case.precision,
                    style=case.rounding.style_for(span.q_len),
                )
                y = attention.forward(x)
                logit_range = max(logit_range, -float(y.gap.min()))
                starts = tile.keys[:: case.selection.block_size]
                by_key = y.p, weight_deviations(x, y)
                for result, each in zip((pooled, deviations), by_key, strict=True):
                    maxima = np.maximum.reduceat(each, starts, axis=1)
                    result[rows][tile.tokens, :, : len(starts)] = maxima.reshape(
                        len(tile.tokens), case.group, -1
                    )
    return pooled, deviations, logit_range


def _by_query_block(case: Case, by_token: Floats) -> Floats:
    maxima, size = np.zeros(case.shape_of("pool2d")), case.selection.block_size
    for number, span in enumerate(case.sequences()):
        for block in span.blocks(size):
            tokens = by_token[span.queries][block * size : (block + 1) * size]
            maxima[number * case.most_blocks + block] = tokens.max(axis=0)
    return maxima


def _by_group(case: Case, by_head: Floats) -> Floats:
    shape = len(by_head), case.kv_heads, case.group, case.most_blocks
    maxima: Floats = by_head.reshape(shape).max(axis=2)
    return maxima


def _normalised(maxima: Floats, deviations: Floats, precision: Precision) -> tuple[Floats, Floats]:
    total = maxima.sum(axis=2, keepdims=True) + EPSILON
    shares = maxima / total
    inherited = (deviations**2 + (shares * deviations.sum(axis=2, keepdims=True)) ** 2) / total**2
    rounded = 2 * (precision.roundoff * shares) ** 2 + precision.underflow**2  # sum and quotient
    return shares, np.sqrt(inherited + rounded) * (deviations > 0)


TRUTHS = {"pooling": evaluate_pooling}
