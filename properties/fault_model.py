"""Run an operator's model over a whole case."""

import numpy as np

from sparsecheck.properties.faults.registry import Fault
from sparsecheck.properties.faults.run import Run, Tensors
from sparsecheck.properties.faults.walks import BY_SLOT, Walk
from sparsecheck.properties.operators import HINTS
from sparsecheck.spec.arrays import Integers
from sparsecheck.spec.case import Case
from sparsecheck.spec.tensors import APPENDED, OUTPUTS


def run_model(
    case: Case,
    fault: Fault | None = None,
    *,
    walk: Walk = BY_SLOT,
    backward_only: bool = False,
    eager: bool = False,
    chosen: Integers | None = None,
) -> Tensors:
    """With gradients if the case has a grad_out. `backward_only` spares the forward."""
    with np.errstate(all="ignore"):
        run = Run(fault, walk, case if backward_only else None, eager, chosen)
        tensors = run.through(HINTS[case.op].model, case)
        return {
            name: tensors[name]
            if OUTPUTS[name].is_float32 or name in ("indices", *APPENDED)
            else case.problem.precision.round(tensors[name])
            for name in case.results
        }
