"""Tell whether a result's NaN comes of memory that the kernel allocated and never wrote."""

import numpy as np

from sparsecheck.properties.diagnosis.evidence import Evidence
from sparsecheck.properties.diagnosis.experiments import Experiments
from sparsecheck.properties.diagnosis.matches import UNWRITTEN, Causes
from sparsecheck.spec.layout import ALLOCATED


def unwritten_scratch(experiments: Experiments, evidence: Evidence) -> Causes:
    """Arithmetic loses the mark of that NaN, so the case runs again with ones in its place."""
    name = evidence.failing[0]
    is_nan = evidence.wrong[name] & np.isnan(evidence.got[name])
    if not is_nan.any():
        return ()
    tensors = experiments.launch(evidence.recipe, evidence.case.laid_out(refilled=ALLOCATED))
    is_gone = tensors and name in tensors and not np.isnan(tensors[name][is_nan]).any()
    return (UNWRITTEN,) if is_gone else ()
