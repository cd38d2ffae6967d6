"""The indexer's logits. Products of fp8 values are exact, so only their sums err."""

import numpy as np

from sparsecheck.oracle.logits import FLOAT32_ERROR
from sparsecheck.oracle.tiling import TILE_PAIRS
from sparsecheck.oracle.truth import SIGMAS, Truth
from sparsecheck.spec.arrays import Floats
from sparsecheck.spec.problem import Indexer

# Hopper's fp8 tensor cores align each product to the largest term so far, and cut it there.
CUT = 2.0**-13
_SCATTER, _DRIFT = 0.5, 0.1  # cuts for each product: those that cancel, and those that add up


def evaluate_indexer(problem: Indexer) -> Truth:
    is_inside, k = problem.in_range(), problem.k[:, 0].astype(np.float64)
    logits, sigmas = np.zeros((2, *is_inside.shape))
    step = max(1, TILE_PAIRS // max(1, problem.heads * problem.keys))
    for start in range(0, len(problem.q), step):
        rows = slice(start, start + step)
        weights = problem.weights[rows, None].astype(np.float64)
        logits[rows], sigmas[rows] = _weighted(problem.q[rows].astype(np.float64), k, weights)
    scales = problem.k_scale
    return Truth(
        {"logits": np.where(is_inside, logits * scales, -np.inf)[:, None]},
        {"logits": np.where(is_inside, sigmas * abs(scales), 0.0)[:, None]},
        most_keys=int(is_inside.sum(axis=1).max(initial=0)),
    )


def _weighted(q: Floats, k: Floats, weights: Floats) -> tuple[Floats, Floats]:
    """q: [n, heads, D]; k: [m, D]; weights: [n, 1, heads]. Returns sums [n, m] and deviations."""
    dots, sizes, channels = q @ k.T, abs(q) @ abs(k).T, k.shape[1]
    scatter = CUT * _SCATTER * np.sqrt(channels * (q**2 @ (k**2).T + dots**2))
    # Cutting errs towards 0, and so all one way as far as the products have one sign.
    drift = CUT * _DRIFT * channels * dots**2 / np.where(sizes > 0, sizes, 1.0)
    may_count, relu = dots > -SIGMAS * (scatter + drift), dots.clip(0.0)
    alike = abs(weights) @ (drift * may_count + FLOAT32_ERROR * relu)
    variance = weights**2 @ (scatter * may_count) ** 2 + alike**2
    return (weights @ relu)[:, 0], np.sqrt(variance)[:, 0]
