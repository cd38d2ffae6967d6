"""How much a launch tells, if a suspect predicts its result."""

from enum import IntEnum

import numpy as np

from sparsecheck.properties.diagnosis.evidence import CLEAR_SHARE, Evidence, is_blank
from sparsecheck.properties.diagnosis.lineup import Lineup
from sparsecheck.properties.diagnosis.predictions import Predictions
from sparsecheck.spec.arrays import Flags, Floats


class Worth(IntEnum):
    """What it says that a model gives a kernel's errors."""

    NONE = -1  # they are faint, or there are none
    BLANK = 0  # all rows are 0 or NaN, as many faults make them
    PATTERN = 1  # just those rows are 0 or NaN
    VALUES = 2


def forecast(predictions: Predictions, lineup: Lineup) -> tuple[Worth, bool]:
    """What a launch would be worth if the first suspect is right, and whether the others differ."""
    distinct = {predictions.signature(s): s for s in reversed(lineup.suspects)}
    outputs = filter(None, map(predictions.of, reversed(distinct.values())))
    if (first := next(outputs, None)) is None:
        return Worth.NONE, False
    worth = max(
        _worth(name, first[name], predictions.clear_errors(name, first), predictions.right[name])
        for name in lineup.owed & first.keys() or predictions.names
    )
    return worth, lineup.has_rivals and any(predictions.tell_apart(first, o) for o in outputs)


def worth_of(evidence: Evidence | None) -> Worth:
    if evidence is None:
        return Worth.NONE
    name = evidence.failing[0]
    is_clear = evidence.shares[name] > CLEAR_SHARE
    return _worth(name, evidence.got[name], is_clear, evidence.expected[name])


def _worth(name: str, values: Floats, is_wrong: Flags, right: Floats) -> Worth:
    if not is_wrong.any():
        return Worth.NONE
    if name == "indices" or not is_blank(values[is_wrong]).all():
        return Worth.VALUES
    return Worth.PATTERN if np.any(~is_blank(right) & ~is_blank(values)) else Worth.BLANK
