"""What attention's scores make of the logits of one tile, and how far a right kernel may err.

n counts rows and m counts keys.
"""

from itertools import takewhile
from typing import NamedTuple

import numpy as np

from sparsecheck.oracle.logits import FLOAT32_ERROR
from sparsecheck.spec.arrays import Flags, Floats, Integers
from sparsecheck.spec.attention import Attention
from sparsecheck.spec.errors import invalid
from sparsecheck.spec.features import Alibi, Bias, Score, ScoreFn, SoftCap
from sparsecheck.spec.portable import beside, namespace, on_host
from sparsecheck.spec.precision import HALF_TYPES
from sparsecheck.spec.span import Span

_FAST_TANH = 2.0**-16  # the relative error of the GPU's own instruction, which half precision uses
_NO_WEIGHT = -1e15  # stands for -inf, whose arithmetic would give NaN
_ADDITION = 2.0**-23


class Scored(NamedTuple):
    """Each broadcasts to [n, m]. Derivatives are by the plain logit."""

    values: Floats
    slope: Floats | float = 1.0
    curvature: Floats | float = 0.0
    variance: Floats | float = 0.0  # of the values, from the scores' own arithmetic
    slope_variance: Floats | float = 0.0


class TileScores(NamedTuple):
    problem: Attention
    span: Span
    queries: Integers  # [n], on the host; each row's, from the start of the sequence
    heads: Integers  # [n], on the host
    keys: Integers  # [m], where the logits lie

    def of(self, rows: Integers, keys: Flags) -> "TileScores":
        return self._replace(
            queries=self.queries[rows], heads=self.heads[rows], keys=self.keys[keys]
        )

    def apply(self, logits: Floats, roundoff: float) -> Scored:
        """`roundoff` is that of a kernel which keeps each step's result in the dtype."""
        so_far = Scored(logits)
        for score in self.problem.scores:
            step = self._step(score, so_far.values)
            so_far = Scored(
                values=step.values,
                slope=step.slope * so_far.slope,
                curvature=step.curvature * so_far.slope**2 + step.slope * so_far.curvature,
                variance=step.slope**2 * so_far.variance
                + step.variance
                + (roundoff * step.values) ** 2,
                slope_variance=step.slope**2 * so_far.slope_variance
                + (step.slope_variance + step.curvature**2 * so_far.variance) * so_far.slope**2,
            )
        return so_far

    def given_to(self, score: Score, logits: Floats) -> Floats:
        """What the scores before this one make of the logits."""
        for earlier in takewhile(lambda each: each is not score, self.problem.scores):
            logits = self._step(earlier, logits).values
        return logits

    def _step(self, score: Score, logits: Floats) -> Scored:
        xp, keys = namespace(logits), self.keys[..., None, :]
        match score:
            case SoftCap(cap):
                tanh = xp.tanh(logits / cap)
                # Made of exponentials, a tanh errs as much near 0 as anywhere.
                is_fast = self.problem.dtype in HALF_TYPES
                error2 = FLOAT32_ERROR**2 + (is_fast * _FAST_TANH * tanh) ** 2
                slope = 1 - tanh**2
                return Scored(
                    cap * tanh, slope, -2 * tanh * slope / cap, cap**2 * error2, 4 * error2
                )
            case ScoreFn(mod):
                from sparsecheck.oracle.mods import scored_by  # here, since it imports torch

                pairs = self.span.number, self.heads, self.queries, self.keys
                found = scored_by(mod, pairs, logits)
                is_hidden = ~np.isfinite(found[0])
                values, slope, curvature = (np.where(is_hidden, 0.0, each) for each in found)
                variance = FLOAT32_ERROR**2 * (1 + values**2 + (slope * logits) ** 2)
                values[is_hidden] = _NO_WEIGHT
                return Scored(values, slope, curvature, variance, FLOAT32_ERROR**2 * (1 + slope**2))
            case Alibi(slopes):
                own = (slopes[self.span.number] if slopes.ndim == 2 else slopes)[self.heads, None]
                own = beside(logits, own.astype(np.float64))
                positions = beside(logits, self.span.positions[self.queries, None])
                values = logits + own * self._from_zero(positions, keys)
                # A kernel may count from any key, so its terms grow with the positions.
                terms2 = values**2 + (own * xp.maximum(abs(positions), keys)) ** 2
                return Scored(values, variance=_ADDITION**2 * terms2)
            case Bias(table):
                rows = self.span.queries.start + self.queries[..., None]
                added = table[rows, self.heads[..., None], on_host(keys)].astype(np.float64)
                added[added == -np.inf] = 0.0  # it hides the key instead
                if not np.isfinite(added).all():
                    raise invalid("bias", float(added[~np.isfinite(added)][0]), "finite or -inf")
                added = beside(logits, added)
                return Scored(logits + added, variance=_ADDITION**2 * (logits**2 + added**2))

    def _from_zero(self, positions: Integers, keys: Integers) -> Integers:
        if self.problem.alibi_zero == "query":
            distances: Integers = -abs(positions - keys)
            return distances
        return keys - (self.problem.alibi_zero == "first-query") * self.span.shift
