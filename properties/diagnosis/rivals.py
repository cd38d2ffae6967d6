"""Find a rival convention or known fault that reproduces a wrong result. None is ever adopted."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from sparsecheck.oracle import Truth, evaluate
from sparsecheck.properties.faults import FAULTS, Fault
from sparsecheck.properties.faults.model import BY_SLOT, Walk, run_model
from sparsecheck.properties.pass_rule import compare, measure
from sparsecheck.properties.trial import Trial
from sparsecheck.spec.arrays import Floats
from sparsecheck.spec.build import build_case
from sparsecheck.spec.case import GRADIENTS, Case
from sparsecheck.spec.errors import InputError
from sparsecheck.spec.poison import is_poison
from sparsecheck.spec.verdict import Result, Status

MAX_PAIRS = 1_500_000  # the model is dense, and runs once for each fault
UNWRITTEN = "the output is never written, or comes from uninitialised memory"
_MISMATCHES = 0.02  # the share of wrong elements that a cause may leave unexplained
_SLACK = 0.03  # of a cause's own effect
_CONVENTIONS = (
    ("lse_base", "2", "LSE in base 2"),
    ("lse_base", "e", "a natural LSE"),
    ("alignment", "top-left", "causal mask aligned top-left"),
    ("alignment", "bottom-right", "causal mask aligned bottom-right"),
    ("non_causal", "skips-future-blocks", "future blocks skipped although not causal"),
    ("duplicates", "twice", "a repeated block counts twice"),
    ("duplicates", "once", "a repeated block counts once"),
    ("empty_lse", "0", "an empty row has an LSE of 0"),
    ("empty_lse", "inf", "an empty row has an LSE of inf"),
    ("empty_lse", "any", "an empty row has some other LSE"),
    ("empty_out", "nan", "an empty row is NaN"),
    ("float32_matmul", "tf32", "TF32 matrix products"),
)


def still_explain(trial: Trial, causes: Sequence[str]) -> tuple[str, ...]:
    """Those causes of one failure that reproduce another too."""
    suspects = [fault for fault in FAULTS.values() if any(fault.cause in c for c in causes)]
    found = find_causes(trial, suspects)
    return tuple(cause for cause in causes if cause in found)


def find_causes(trial: Trial, suspects: Iterable[Fault] = FAULTS.values()) -> tuple[str, ...]:
    if trial.result is None or trial.verdict.status is not Status.WRONG:
        return ()
    case = build_case(trial.recipe)
    if sum(q * k for q, k in zip(case.q_lens, case.k_lens, strict=True)) * case.heads > MAX_PAIRS:
        return ()
    # A wrong forward spoils the gradients, so only the first pass that fails is explained.
    failing = [name for name, c in trial.verdict.comparisons.items() if c.is_wrong]
    in_backward = failing[0] in GRADIENTS
    names = failing if in_backward else [n for n in trial.result.tensors if n not in GRADIENTS]
    case = case if in_backward else replace(case, grad_out=None)
    result = replace(trial.result, tensors={name: trial.result.tensors[name] for name in names})
    evidence = _Evidence(case, evaluate(case), result)
    if evidence.is_poison():
        return (UNWRITTEN,)

    causes = list(dict(_conventions(case, result)).values())
    for fault in suspects:
        outputs = (
            run_model(case, fault, walk=walk, backward_only=in_backward)
            for walk in _walks(fault, case)
        )
        is_new = not any(fault.cause in cause for cause in causes)
        if is_new and any(map(evidence.is_reproduced_by, outputs)):
            causes.append(f"in the backward, {fault.cause}" if in_backward else fault.cause)
    return tuple(causes or evidence.constant_factors())


def _walks(fault: Fault, case: Case) -> list[Walk]:
    tiles = [None, *(tile for tile in (32, 64) if tile < case.selection.block_size)]
    every = [Walk(ascending, tile) for tile in tiles for ascending in (False, True)]
    return every if fault.follows_order else [BY_SLOT]


def _conventions(case: Case, result: Result) -> Iterator[tuple[str, str]]:
    """Pairs of a key and a cause, the most specific last."""
    for key, value, text in reversed(_CONVENTIONS):
        if getattr(case.conventions, key) == value:
            continue
        rival = replace(case, conventions=case.conventions.override({key: value}))
        try:
            passes = not any(c.is_wrong for c in compare(rival, result).values())
        except InputError:  # under it, the case reads dead memory or repeats a block
            continue
        if passes:
            yield key, f"{text} (if intended: --convention {key}={value})"


class _Evidence:
    def __init__(self, case: Case, truth: Truth, result: Result) -> None:
        self._roundoff, self._got = case.precision.roundoff, result.tensors
        self._measured = {name: measure(case, name, truth, result) for name in result.tensors}
        self._wrong = {name: shares > 1 for name, (shares, _, _) in self._measured.items()}
        self._count = sum(int(wrong.sum()) for wrong in self._wrong.values())

    def is_poison(self) -> bool:
        wrong = np.concatenate([self._got[name][flags] for name, flags in self._wrong.items()])
        return bool(len(wrong) and is_poison(wrong).mean() > 0.5)

    def is_reproduced_by(self, rival: dict[str, Floats]) -> bool:
        unexplained = 0
        for name, (_, expected, budget) in self._measured.items():
            got, other = self._got[name], rival[name].astype(np.float64)
            with np.errstate(all="ignore"):
                effect = np.nan_to_num(np.abs(other - expected), nan=0.0, posinf=0.0)
                if effect.ndim == 3:
                    effect = effect.max(axis=2, keepdims=True)
                # The rival's own rounding errors grow with how far it has moved.
                agree = np.abs(got - other) <= budget + (_SLACK + 8 * self._roundoff) * effect
            agree |= ~np.isfinite(got) & ~np.isfinite(other)
            unexplained += int((~agree).sum())
        return self._count > 0 and unexplained <= _MISMATCHES * self._count

    def constant_factors(self) -> Iterator[str]:
        factors = {}
        for name, (_, expected, _) in self._measured.items():
            usable = self._wrong[name] & np.isfinite(self._got[name] * expected) & (expected != 0)
            ratios = self._got[name][usable] / expected[usable]
            factors[name] = float(np.median(ratios)) if len(ratios) > 1 else 1.0
        with np.errstate(all="ignore"):
            scaled = {name: factors[name] * m[1] for name, m in self._measured.items()}
        if self.is_reproduced_by(scaled):
            yield ", ".join(f"{n} is {f:.3g} times the truth" for n, f in factors.items() if f != 1)
