"""How many terms of a sum share one rounding error.

Independent errors grow with the square root of their number. Where tokens resemble each other the
errors agree and grow with the number itself. A token's *multiplicity* is the factor by which that
raises its share of the variance: 1 for unrelated tokens, n for one of n copies.
"""

import functools
import math
from collections.abc import Iterator

import numpy as np

from sparsecheck.spec.arrays import Floats, Integers
from sparsecheck.spec.portable import add_at, beside, cast, namespace, row_dots, zeros_beside

_CHANCE = 3.0  # standard deviations of resemblance that unrelated tokens reach
_ELEMENTS_AT_ONCE = 2**18, 2**23  # in numpy, and on a device


def multiplicity(cause: Floats, carrier: Floats, *, centred: bool) -> Floats:
    """For sums in which `cause` [n, a] decides a term's error and `carrier` [n, b] its direction.

    `centred` discounts what all tokens have in common, as a softmax over them does. Returns [n].
    """
    if len(cause) < 2:
        return zeros_beside(cause, len(cause)) + 1
    copies = _among_copies(cause, carrier)
    if centred:
        cause, carrier = cause - cause.mean(0), carrier - carrier.mean(0)
    most: Floats = namespace(cause).maximum(copies, _among_similar(cause, carrier))
    return most


def _among_copies(cause: Floats, carrier: Floats) -> Floats:
    """Equal causes round alike, and count as far as their carriers point the same way."""
    xp, factors = namespace(cause), zeros_beside(cause, len(cause)) + 1
    fingerprints = zeros_beside(cause, len(cause), dtype="int64")
    for rows in _stretches(cause, len(cause)):
        fingerprints[rows] = _fingerprints(cause[rows])
    order = xp.argsort(fingerprints)
    fingerprints = fingerprints[order]
    is_copy = zeros_beside(cause, len(cause) + 1, dtype="int64")  # of the one before it
    is_copy[1:-1] = fingerprints[1:] == fingerprints[:-1]
    is_among_copies = (is_copy[1:] + is_copy[:-1]) > 0
    if not is_among_copies.any():
        return factors
    order, kinds = order[is_among_copies], (1 - is_copy[:-1][is_among_copies]).cumsum(0) - 1
    count = int(kinds[-1]) + 1
    totals, apart = zeros_beside(cause, count, carrier.shape[1]), zeros_beside(cause, count)
    for rows in _stretches(carrier, len(order)):
        carriers = cast(carrier[order[rows]], "float64")
        add_at(totals, kinds[rows], carriers)
        add_at(apart, kinds[rows], row_dots(carriers, carriers))
    factors[order] = (row_dots(totals, totals) / xp.where(apart > 0, apart, 1.0)).clip(1.0)[kinds]
    return factors


def _fingerprints(rows: Floats) -> Integers:
    """Rows that differ have different ones, but for a chance that only widens a tolerance.

    Integers add up exactly. A sum of floats may round equal rows differently.
    """
    bits = cast(rows + 0.0, "float32").view(namespace(rows).int32)  # the sum turns -0 into 0
    sums: Integers = (bits * beside(rows, _multipliers(rows.shape[1]))).sum(1)
    return sums


@functools.lru_cache(maxsize=16)
def _multipliers(count: int) -> Integers:
    return np.random.PCG64(0).random_raw(count).view(np.int64) | 1


def _among_similar(cause: Floats, carrier: Floats) -> Floats:
    """Sum over all tokens of the product of both cosines. Only few get the n × n matrix."""
    (count, a), b = cause.shape, carrier.shape[1]
    if count * (a + b) < 4 * a * b:
        causes, carriers, weights = _weighed(cause, carrier)
        resemblance = weights * (((causes @ causes.T) * (carriers @ carriers.T)) @ weights)
    else:
        resemblance, moment = zeros_beside(cause, count), zeros_beside(cause, a, b)
        for rows in _stretches(cause, count):
            causes, carriers, resemblance[rows] = _weighed(cause[rows], carrier[rows])
            moment += (causes * resemblance[rows, None]).T @ carriers
        for rows in _stretches(cause, count):
            causes, carriers = cast(cause[rows], "float64"), cast(carrier[rows], "float64")
            resemblance[rows] *= row_dots(causes @ moment, carriers)
    beyond_chance: Floats = resemblance - _CHANCE * math.sqrt(count / (a * b))
    return beyond_chance


def _weighed(cause: Floats, carrier: Floats) -> tuple[Floats, Floats, Floats]:
    """Both in float64, and one over the product of their lengths, or else 0."""
    xp, cause, carrier = namespace(cause), cast(cause, "float64"), cast(carrier, "float64")
    lengths = xp.sqrt(row_dots(cause, cause) * row_dots(carrier, carrier))
    return cause, carrier, 1 / xp.where(lengths > 0, lengths, math.inf)


def _stretches(rows: Floats, count: int) -> Iterator[slice]:
    step = max(1, _ELEMENTS_AT_ONCE[namespace(rows) is not np] // max(1, rows.shape[1]))
    return (slice(start, start + step) for start in range(0, count, step))
