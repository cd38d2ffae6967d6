"""Fit the one unknown of a fault to a wrong result. Only fresh cases can then prove it."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from sparsecheck.properties.diagnosis.observations import Observation
from sparsecheck.properties.diagnosis.signatures import NO_EFFECT
from sparsecheck.properties.diagnosis.suspects import FITTED_IDS, Suspect, fitted


def fitted_suspects(seen: Observation) -> Iterator[Suspect]:
    for cause_id in FITTED_IDS if "indices" not in seen.owed else ():
        if seen.predictions.signature(fitted(cause_id, -2.0)) != NO_EFFECT:
            yield fitted(cause_id, _best(partial(_error, seen, cause_id)))


def _error(seen: Observation, cause_id: str, value: float) -> float:
    assert seen.evidence is not None
    name, predicted = seen.evidence.failing[0], seen.predictions.of(fitted(cause_id, value))
    got = seen.evidence.got[name].astype(np.float64)
    with np.errstate(all="ignore"):
        errors = (predicted[name] - got)[np.isfinite(got)] ** 2 if predicted else np.inf
        return float(np.nan_to_num(np.sum(errors), nan=np.inf))


def _best(error: Callable[[float], float]) -> float:
    best = min((sign * 2.0**n for sign in (1, -1) for n in range(-12, 9)), key=error)
    for step in 4.0 ** -np.arange(1, 9):
        best = min(best * 2 ** (step * np.arange(-3, 4)), key=error)
    return float(f"{best:.6g}")
