"""A merge of partial results, in named stages."""

import numpy as np

from sparsecheck.properties.faults.loop_variants import covered
from sparsecheck.properties.faults.run import Run, Tensors
from sparsecheck.properties.faults.slips import Axis
from sparsecheck.properties.faults.walks import Running, running
from sparsecheck.spec.case import Case
from sparsecheck.spec.problem import Merge


class MergeModel:
    """It has the names of `HeadModel`, so that the faults of a softmax strike it too.

    logits, copies, weights: [rows, 1, parts]; v: [rows, parts, Dv]; largest, total: [rows, 1, 1].
    """

    scale = np.float32(1)

    def __init__(self, case: Case, run: Run) -> None:
        self.problem = problem = case.problem_as(Merge)
        self._run, self._unit = run, np.float32(np.log(2) if problem.in_base_2 else 1)
        is_empty, parts = np.isinf(problem.partial_lse), problem.partial_lse.shape[2]
        lses = np.where(is_empty, -np.inf, self._unit * problem.partial_lse)
        merged = covered(run.fault, "merged_parts", Axis(np.arange(parts), parts, problem))
        lses = np.where(merged, run.stage("lses", lses, problem), -np.inf)
        outs = run.stage("outs", np.where(is_empty[..., None], 0, problem.partial_out), problem)
        self.logits, self.v = lses.reshape(-1, 1, parts), outs.reshape(-1, *outs.shape[2:])
        self.copies = self.logits != -np.inf
        self.empty = ~self.copies.any(axis=2, keepdims=True)

    def tensors(self) -> Tensors:
        stage, largest = self._run.stage, self.logits.max(axis=2, keepdims=True)
        self.largest = stage("largest", np.where(np.isinf(largest), 0, largest), self)
        self.weights = stage("terms", np.exp(self.logits - self.largest), self)
        summed = stage("summed", self.weights, self).sum(axis=2, keepdims=True)
        self.total = stage("total", summed, self)
        self.divisor = np.where(self.empty, 1, stage("divisor", self.total, self))
        shares = stage("normalised", stage("weights", self.weights, self) / self.divisor, self)
        out = stage("out", shares @ self.v, self)
        lse = stage("lse", self.largest + np.log(self.total), self) / self._unit
        shape = self.problem.shape_of
        return {"out": out.reshape(shape("out")), "lse": lse.reshape(shape("lse"))}

    def running_maxima(self) -> Running:
        return running(self.logits, np.arange(self.logits.shape[2])[None])


def run_merge(case: Case, run: Run) -> Tensors:
    return MergeModel(case, run).tensors()
