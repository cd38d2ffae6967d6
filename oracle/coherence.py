"""How many terms of a sum share one rounding error.

Independent errors grow with the square root of their number. Where tokens resemble each other the
errors agree and grow with the number itself. A token's *multiplicity* is the factor by which that
raises its share of the variance: 1 for unrelated tokens, n for one of n copies.
"""

import numpy as np

from sparsecheck.spec.arrays import Floats, row_dots

_CHANCE = 3.0  # standard deviations of resemblance that unrelated tokens reach


def multiplicity(cause: Floats, carrier: Floats, *, centred: bool) -> Floats:
    """For sums in which `cause` [n, a] decides a term's error and `carrier` [n, b] its direction.

    `centred` discounts what all tokens have in common, as a softmax over them does. Returns [n].
    """
    if len(cause) < 2:
        return np.ones(len(cause))
    copies = _among_copies(cause, carrier)
    if centred:
        cause, carrier = cause - cause.mean(axis=0), carrier - carrier.mean(axis=0)
    return np.maximum(copies, _among_similar(_directions(cause), _directions(carrier)))


def _among_copies(cause: Floats, carrier: Floats) -> Floats:
    """Equal causes round alike, and count as far as their carriers point the same way."""
    # Rows that differ have different fingerprints, but for a chance that only widens a tolerance.
    # BLAS would not do: it may round equal rows differently.
    fingerprints = np.einsum("ij,j->i", cause, np.sqrt(np.arange(2, cause.shape[1] + 2) + np.pi))
    distinct, kind, counts = np.unique(fingerprints, return_inverse=True, return_counts=True)
    factors, by_kind, ends = np.ones(len(distinct)), kind.argsort(), counts.cumsum()
    for repeated in np.flatnonzero(counts > 1):
        carriers = carrier[by_kind[ends[repeated] - counts[repeated] : ends[repeated]]]
        carriers = carriers.astype(np.float64)
        total, apart = carriers.sum(axis=0), np.vdot(carriers, carriers)
        factors[repeated] = max(1.0, total @ total / apart) if apart else 1.0
    return factors[kind]


def _among_similar(cause: Floats, carrier: Floats) -> Floats:
    """Sum over all tokens of the product of both cosines, without the n × n matrix."""
    resemblance = row_dots(cause @ (cause.T @ carrier), carrier)
    chance = np.sqrt(len(cause) / (cause.shape[1] * carrier.shape[1]))
    beyond_chance: Floats = resemblance - _CHANCE * chance
    return beyond_chance


def _directions(rows: Floats) -> Floats:
    """Unit vectors, for which float32 is enough."""
    try:
        with np.errstate(under="raise", over="raise"):
            squares = row_dots(rows, rows)
    except FloatingPointError:
        rows = rows.astype(np.float64)
        squares = row_dots(rows, rows)
    lengths = np.sqrt(np.where(squares > 0, squares, 1.0))
    return (rows / lengths[:, None]).astype(np.float32, copy=False)
