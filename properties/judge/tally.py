"""Compare a result with its truth, piece by piece, wherever the pieces lie."""

import math
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from sparsecheck.oracle.blas import one_blas_thread
from sparsecheck.oracle.ranking import Ranking
from sparsecheck.oracle.truth import SIGMAS, Piece, Truth
from sparsecheck.properties.judge.closeness import ClosenessTally
from sparsecheck.properties.judge.declared import as_declared, largest_of
from sparsecheck.properties.judge.errors import errors_of
from sparsecheck.properties.judge.systematic import (
    RowSums,
    responses_to_scale,
    systematic_error,
)
from sparsecheck.spec.arrays import Floats, Integers, first_index
from sparsecheck.spec.case import Case
from sparsecheck.spec.portable import beside, namespace, on_host
from sparsecheck.spec.tensors import OUTPUTS
from sparsecheck.spec.verdict import Comparison, Result

_IN_CACHE = 2**15  # elements that numpy judges at a time
_UNGATED = "logits", "indices", "top_scores"  # fp8 products are cut one way; the rest are exact


class Tally:
    def __init__(self, case: Case, result: Result, pieces: Iterable[Piece]) -> None:
        self._case, self._result = case, result
        names = (name for name in case.operator.results if name in result.tensors)
        self._tensors = {name: _TensorTally(case, name, result) for name in names}
        self._responses = np.zeros(2, np.int64)
        self.multiplicity, self.most_keys, self.logit_range = 1.0, 0, 0.0
        with one_blas_thread(), np.errstate(over="ignore", under="ignore", invalid="ignore"):
            for piece in pieces:
                self._add(*piece)
            self.comparisons = self._compared()

    def _add(self, rows: Integers | None, truth: Truth) -> None:
        result = self._result
        self.most_keys = max(self.most_keys, truth.most_keys)
        self.logit_range = max(self.logit_range, truth.logit_range)
        if rows is None:
            truth = truth.given(result.tensors)
        else:
            tensors = {
                name: _rows_of(tensor, rows, beside_this=truth.values[name])
                for name, tensor in result.tensors.items()
                if name in truth.values
            }
            result = replace(result, tensors=tensors)
        self.multiplicity = max(self.multiplicity, truth.multiplicity)
        if 0 not in truth.scale_slope.shape:
            self._responses += responses_to_scale(truth.values["out"], truth.scale_slope)
        for name in (name for name in self._tensors if name in result.tensors):
            self._tensors[name].add(rows, truth, result)

    def _compared(self) -> dict[str, Comparison]:
        comparisons = {name: tally.comparison() for name, tally in self._tensors.items()}
        if any(comparison.failed for comparison in comparisons.values()):
            return comparisons
        for name, tally in self._tensors.items():
            if tally.row_sums:
                precision = self._case.problem.precision
                gate = systematic_error(
                    tally.row_sums, self.multiplicity, self._responses, precision
                )
                comparisons[name] = replace(
                    comparisons[name],
                    systematic=gate.failure,
                    systematic_share=gate.share,
                    gate=gate.least,
                )
        return comparisons


def _rows_of(tensor: Floats, rows: Integers, beside_this: Floats) -> Floats:
    tokens, heads = beside(tensor, np.stack(np.divmod(rows, tensor.shape[1])))
    return beside(beside_this, tensor[tokens, heads])


class _TensorTally:
    def __init__(self, case: Case, name: str, result: Result) -> None:
        self._case, self._name, self._stray = case, name, result.strays.get(name)
        self._shape = tuple(result.tensors[name].shape)
        self._closeness = ClosenessTally(case.problem.dtype)
        self._share, self._failed, self._undecided, self._rows = 0.0, 0, 0, 0
        self._worst: tuple[int, float, float, float] | None = None  # place, got, expected, budget
        self._fails_zeros, self._largest = False, 0.0
        self._of_a_choice: Comparison | None = None
        is_gated = OUTPUTS[name].columns and name not in _UNGATED
        rows = math.prod(self._shape[:2])
        self.row_sums = RowSums(rows, directions=1 + (name == "out")) if is_gated else None

    def add(self, rows: Integers | None, truth: Truth, result: Result) -> None:
        name, columns = self._name, math.prod(self._shape[2:])
        if name == "indices" and truth.ranking:
            self._of_a_choice = self._choice(truth.ranking, result.tensors[name].astype(np.int64))
            return
        rows = np.arange(math.prod(self._shape[:2])) if rows is None else rows
        self._rows += len(rows)
        expected, sigma = as_declared(self._case, name, truth, result)
        if truth.on_indices and OUTPUTS[name].rows != "blocks":  # a ragged block's mean is free
            self._undecided += int(np.isinf(sigma).sum())
        arrays = [result.tensors[name], expected, sigma, truth.values[name]]
        if name == "out":
            has_slope = 0 not in truth.scale_slope.shape
            arrays.append(truth.scale_slope if has_slope else np.zeros(expected.shape))
        arrays = [array.reshape(len(rows), columns) for array in arrays]
        step = max(1, _IN_CACHE // max(1, columns) if namespace(sigma) is np else len(rows))
        for start in range(0, len(rows) if columns else 0, step):
            part = slice(start, start + step)
            self._add_rows(rows[part], *(array[part] for array in arrays))

    def _add_rows(
        self, rows: Integers, got: Floats, expected: Floats, sigma: Floats, *directions: Floats
    ) -> None:
        """All but the first are [rows, columns]. The first direction is the true values."""
        xp, tolerance = namespace(sigma), SIGMAS * sigma
        errors = errors_of(got, expected, tolerance, largest_of(self._case, self._name))
        self._closeness.add(rows, errors)
        if not self._fails_zeros:
            size = abs(directions[0])
            self._fails_zeros = bool((size > tolerance).any())
            self._largest = max(self._largest, float(xp.where(xp.isnan(size), 0.0, size).max()))
        most = float(errors.shares.max())
        if most >= self._share:
            # Of equal errors the first is named, in whatever order the rows come.
            tied = np.flatnonzero(on_host((errors.shares == most).any(1)))
            row = int(tied[rows[tied].argmin()])
            column = int(errors.shares[row].argmax())
            place = int(rows[row]) * got.shape[1] + column
            if most > self._share or self._worst is None or place < self._worst[0]:
                a, b, allowed = (float(each[row, column]) for each in (got, expected, tolerance))
                self._share, self._worst = most, (place, a, b, allowed)
        if most > 1:
            self._failed += int((errors.shares > 1).sum())
        if self.row_sums and not self._failed:
            self.row_sums.add(rows, got, sigma, *directions)

    def comparison(self) -> Comparison:
        if self._of_a_choice:
            return self._of_a_choice
        assert self._rows == math.prod(self._shape[:2]), f"rows of {self._name} were not judged"
        # Below the dtype's normal range, zero is the answer.
        is_normal = self._largest > self._case.problem.precision.smallest
        comparison = Comparison(
            *(self._share, self._failed, math.prod(self._shape)),
            closeness=self._closeness.closeness(),
            undecided=self._undecided,
            unjudged=is_normal and not self._fails_zeros,
        )
        if not self._failed and (stray := self._stray):
            return replace(
                self._located(comparison, *stray.where),
                share=math.inf,
                failed=stray.elements,
                got=stray.got,
                expected=stray.expected or 0.0,
                budget=math.inf if stray.expected is None else 0.0,
                outside_sample=True,
            )
        if self._worst is None:
            return comparison
        place, got, expected, budget = self._worst
        row, head, *channel = map(int, np.unravel_index(place, self._shape))
        if sample := self._case.sample:
            token, kv_head = (int(each[row]) for each in sample.units(self._name))
            row, head = token, kv_head * self._shape[1] + head
        located = self._located(comparison, row, head, *channel)
        return replace(located, got=got, expected=expected, budget=budget)

    def _choice(self, ranking: Ranking, indices: Integers) -> Comparison:
        shares = ranking.shares(indices)
        found = Comparison(float(shares.max(initial=0.0)), int((shares > 1).sum()), shares.size)
        if not found.failed:
            return found
        row, head, slot = first_index(shares == found.share)
        return replace(
            self._located(found, row, head, slot),
            got=float(indices[row, head, slot]),
            invalid=ranking.why_invalid(indices, row, head, slot),
        )

    def _located(
        self, comparison: Comparison, row: int, head: int, channel: int | None = None
    ) -> Comparison:
        starts = np.cumsum([0, *self._case.problem.rows_of(self._name)])
        sequence = int(np.searchsorted(starts, row, side="right")) - 1
        token = row - int(starts[sequence])
        return replace(comparison, sequence=sequence, token=token, head=head, channel=channel)
