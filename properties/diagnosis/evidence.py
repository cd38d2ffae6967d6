"""A wrong result beside its truth, and the test that any explanation of it must pass."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from sparsecheck.oracle import evaluate
from sparsecheck.properties.judge.pass_rule import measure
from sparsecheck.properties.search.trial import Trial
from sparsecheck.recipes.build import build_case
from sparsecheck.recipes.recipe import Recipe
from sparsecheck.spec.arrays import Flags, Floats
from sparsecheck.spec.case import Case
from sparsecheck.spec.poison import is_poison
from sparsecheck.spec.tensors import GRADIENTS, OUTPUTS
from sparsecheck.spec.verdict import Result, Status

MAX_PAIRS = 1_500_000  # explanations are dense, and many are tried
_MISMATCHES = 0.02  # the share of wrong elements that a cause may leave unexplained
_SLACK = 0.03  # of a cause's own effect
_COARSEST = 2**-8  # no result is rounded to fp8, although inputs are
_TINY = float(np.finfo(np.float32).tiny)
_MANY = 16  # wrong elements, whose signs no model gives by chance
CLEAR_SHARE = 4


class Evidence:
    """Only the first pass that fails, since a wrong forward spoils the gradients."""

    def __init__(self, trial: Trial, case: Case, result: Result) -> None:
        self.failing = [name for name, c in trial.verdict.comparisons.items() if c.is_wrong]
        self.passing = [name for name in trial.verdict.comparisons if name not in self.failing]
        self.in_backward = self.failing[0] in GRADIENTS
        self.recipe, self.case, self.returned = trial.recipe, case, result.tensors.keys()
        names = self.failing
        if not self.in_backward:
            names = [name for name in result.tensors if name not in GRADIENTS]
            self.failing = [name for name in self.failing if name in names]
            self.recipe = replace(trial.recipe, grad_values=None)
            self.case = case.forward_only()
        if "indices" in case.operator.tensors:  # a wrong stage spoils the later
            names = self.failing = self.failing[:1]
        self.got = {name: result.tensors[name] for name in names}
        truth = evaluate(self.case)
        earlier = case.results[: case.results.index(names[0])] if truth.on_stages else ["indices"]
        chosen = {name: result.tensors[name] for name in earlier if name in result.tensors}
        self.result = replace(result, tensors=self.got | chosen)
        truth = truth.given(chosen) if truth.on_stages else truth
        self._ranking = truth.ranking
        self.shares, self.expected, self.tolerance = (
            dict(zip(names, parts, strict=True))
            for parts in zip(*(measure(self.case, n, truth, result) for n in names), strict=True)
        )
        self.wrong = {name: shares > 1 for name, shares in self.shares.items()}

    def is_finite(self) -> bool:
        """An LSE of -inf is an ordinary result: that of a row that saw no key."""
        return all(
            (np.isfinite(got) | (got == -np.inf) & OUTPUTS[name].is_float32)[self.wrong[name]].all()
            for name, got in self.got.items()
        )

    def is_clear(self) -> bool:
        """Barely over tolerance, any small effect brings a result within it."""
        return any((shares > CLEAR_SHARE).any() for shares in self.shares.values())

    def is_widely_faint(self) -> bool:
        return not self.is_clear() and self.wrong[self.failing[0]].sum() >= _MANY

    def misplaces_infinity(self, name: str) -> bool:
        return bool(
            (np.isinf(self.got[name]) != np.isinf(self.expected[name]))[self.wrong[name]].any()
        )

    def is_poison(self) -> bool:
        wrong = np.concatenate([self.got[name][flags] for name, flags in self.wrong.items()])
        return bool(len(wrong) and is_poison(wrong).mean() > 0.5)

    def is_reproduced_by(self, predicted: Mapping[str, Floats]) -> bool:
        """In the tensors that are predicted."""
        fits = all(self.agrees(name, predicted) for name in self.got.keys() & predicted.keys())
        return fits and self.explains_enough(predicted)

    def explains_enough(self, predicted: Mapping[str, Floats]) -> bool:
        """Where errors are faint, even the truth would agree with them."""
        names = self.got.keys() & predicted.keys()
        if "indices" in names or any((self.shares[name] > CLEAR_SHARE).any() for name in names):
            return True
        return any(self.wrong[n].any() for n in names) and self.leaves_at_most(1 / 4, predicted)

    def agrees(self, name: str, predicted: Mapping[str, Floats]) -> bool:
        """Both the kernel and the prediction may use a whole tolerance."""
        got, other = self.got[name], predicted[name].astype(np.float64)
        if name == "indices":
            return self._is_same_choice(other)
        if self._misses_the_errors(name, other) or self._shrinks_otherwise(name, other):
            return False
        with np.errstate(all="ignore"):
            effect = np.nan_to_num(np.abs(other - self.expected[name]), nan=0.0, posinf=0.0)
            # A row that should be empty has an LSE of -inf, and no tolerance for another.
            is_filled = np.isinf(self.expected[name]) & np.isfinite(other)
            effect = np.where(is_filled, 1 + np.abs(other), effect)
            # A prediction's own rounding errors grow with how far it has moved, but 0 has none.
            effect = np.where(other == 0, 0, effect)
            slack = 8 * min(self.case.problem.precision.roundoff, _COARSEST) * effect
            rounding = self.tolerance[name] + slack
            if slack.ndim == 3:
                slack = (slack + _SLACK * effect).max(axis=2, keepdims=True)
            allowed = 2 * self.tolerance[name] + slack
            agree = np.abs(got - other) <= allowed
            # Nor do they all lean one way, as they do where the fault has another size.
            weights = np.where(agree, (other - self.expected[name]) / allowed**2, 0)
            if abs(_finite_sum(weights * (got - other))) > _finite_sum(abs(weights) * rounding):
                return False
        agree |= ~np.isfinite(got) & ~np.isfinite(other)
        if name == "out" and "lse" in predicted:
            # Where a fault leaves a row no weight, a kernel may or may not guard against 0 / 0.
            is_emptied = (predicted["lse"] == -np.inf)[..., None] & (self.tolerance[name] > 0)
            agree |= is_emptied & is_blank(got) & is_blank(other)
        return bool((~agree).sum() <= _MISMATCHES * self.wrong[name].sum())

    def _misses_the_errors(self, name: str, other: Floats) -> bool:
        """A row's slack would cover any error in its smallest elements, so most must be halved."""
        got = self.got[name]
        is_clear = (self.shares[name] > CLEAR_SHARE) & np.isfinite(got) & np.isfinite(other)
        left, whole = (abs(x[is_clear] - got[is_clear]) for x in (other, self.expected[name]))
        return bool(2 * (left > whole / 2).sum() > is_clear.sum())

    def _shrinks_otherwise(self, name: str, other: Floats) -> bool:
        """The truth's tolerance covers all that is far smaller, so such rows set their own."""
        got, expected = self.got[name], self.expected[name]
        with np.errstate(all="ignore"):
            own, left = _row_size(got), got - other
            is_small = 8 * np.maximum(own, _row_size(other)) < _row_size(expected)
            is_far = _row_size(left) > own / 32 + 4 * self.case.problem.precision.underflow
        at = is_small & self.wrong[name] & ~is_blank(got)
        votes, signs = np.broadcast_to(is_far, at.shape)[at], np.sign(expected[at])
        # Where terms cancel, noise is left, which does not follow the truth's signs.
        is_signal = name == "out" or (name in GRADIENTS and _mostly(np.sign(got[at]) * signs))
        return _mostly(votes if is_signal else votes * np.sign(left[at]) * signs)

    def leaves_at_most(self, share: float, predicted: Mapping[str, Floats]) -> bool:
        """Of the squared error in the rows that are wrong."""
        whole = left = 0.0
        for name in self.got.keys() & predicted.keys():
            rows = self.wrong[name].any(axis=-1, keepdims=True) & (self.tolerance[name] > 0)
            rows &= np.isfinite(self.expected[name])
            got, tolerance = self.got[name][rows], self.tolerance[name][rows]
            whole += (((got - self.expected[name][rows]) / tolerance) ** 2).sum()
            left += (((got - predicted[name][rows]) / tolerance) ** 2).sum()
        return bool(left <= share * whole)

    def _is_same_choice(self, predicted: Floats) -> bool:
        """The wrong lists hold equal scores and as many wrong slots, and the others stay right."""
        assert self._ranking is not None
        lists = [indices.astype(np.int64) for indices in (self.got["indices"], predicted)]
        got, other = (np.sort(self._ranking.scores_of(indices)) for indices in lists)
        wrong, also = ((self._ranking.shares(indices) > 1).sum(axis=2) for indices in lists)
        # Probabilities that underflow all tie in a kernel.
        is_alike = np.isclose(got, other, rtol=0, atol=_TINY, equal_nan=True).all(axis=2)
        differing = (wrong != also) | (wrong > 0) & ~is_alike
        return bool(differing.sum() <= _MISMATCHES * np.count_nonzero(wrong))


def _mostly(votes: Floats | Flags) -> bool:
    return bool(len(votes) >= _MANY and abs(votes.mean()) > 3 / 4)


def _row_size(values: Floats) -> Floats:
    return np.asarray(abs(values).max(axis=2, keepdims=True) if values.ndim == 3 else abs(values))


def _finite_sum(values: Floats) -> float:
    return float(values[np.isfinite(values)].sum())


def is_blank(values: Floats) -> Flags:
    """Many faults give these, so that two of them are equal says little."""
    return np.asarray(~np.isfinite(values) | (values == 0))


def evidence_of(trial: Trial | None) -> Evidence | None:
    """None unless the trial gave wrong tensors of a size that can be explained."""
    if trial is None or trial.result is None or trial.verdict.status is not Status.WRONG:
        return None
    if not can_be_modelled(trial.recipe):
        return None
    return Evidence(trial, build_case(trial.recipe), trial.result)


def can_be_modelled(recipe: Recipe, pairs: int = MAX_PAIRS) -> bool:
    return pairs_of(recipe) <= pairs


def pairs_of(recipe: Recipe) -> int:
    each_head = sum(q * k for q, k in zip(recipe.q_lens, recipe.k_lens, strict=True))
    return each_head * recipe.group * recipe.kv_heads
