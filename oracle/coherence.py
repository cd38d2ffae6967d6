"""How many terms of a sum share one rounding error.

Independent errors grow with the square root of their number. Where tokens resemble each other the
errors agree and grow with the number itself. A token's *multiplicity* is the factor by which that
raises its share of the variance: 1 for unrelated tokens, n for one of n copies.
"""

import numpy as np

from sparsecheck.spec.arrays import Floats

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
    # Rows that differ have different fingerprints, but for a chance that only widens a budget.
    fingerprints = (cause * np.sqrt(np.arange(2, cause.shape[1] + 2) + np.pi)).sum(axis=1)
    distinct, kind = np.unique(fingerprints, return_inverse=True)
    if len(distinct) == len(cause):
        return np.ones(len(cause))
    totals = np.zeros((len(distinct), carrier.shape[1]))
    np.add.at(totals, kind, carrier)
    apart = np.bincount(kind, (carrier**2).sum(axis=1))
    together = (totals**2).sum(axis=1)
    factors: Floats = np.maximum(1.0, together / np.where(apart > 0, apart, 1.0))[kind]
    return factors


def _among_similar(cause: Floats, carrier: Floats) -> Floats:
    """Sum over all tokens of the product of both cosines, without the n × n matrix."""
    resemblance = ((cause @ (cause.T @ carrier)) * carrier).sum(axis=1)
    chance = np.sqrt(len(cause) / (cause.shape[1] * carrier.shape[1]))
    beyond_chance: Floats = resemblance - _CHANCE * chance
    return beyond_chance


def _directions(rows: Floats) -> Floats:
    lengths = np.linalg.norm(rows, axis=1, keepdims=True)
    return rows / np.where(lengths > 0, lengths, 1.0)
