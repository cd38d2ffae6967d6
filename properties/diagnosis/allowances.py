"""The rows of a result in which a model cannot know what a kernel with its fault would give."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from sparsecheck.properties.diagnosis.evidence import Evidence, is_blank
from sparsecheck.properties.faults import FAULTS
from sparsecheck.properties.faults.arithmetic import RANGE
from sparsecheck.properties.faults.run import Tensors
from sparsecheck.spec.arrays import Flags, Floats

# These strike from some size of logit on, which moves with the kernel's exp and its order of sums.
WITH_AN_EDGE = {
    *(fault.cause.id for fault in FAULTS.values() if fault.kind == RANGE),
    *("product-in-half", "finite-mask", "own-maxima", "merges-without-maximum", "cap-overflows"),
    *("shifted-by-first", "shifted-by-last", "padded-keys-overflow"),
}
_FINITE, _ZERO, _INFINITE = range(3)


def side_effects(evidence: Evidence, name: str, predicted: Tensors) -> Flags:
    """In a row that a fault strikes, a wholly masked tile may leave 0 or NaN in place of values.

    Where it leaves a row no key, a finite mask may leave anything.
    """
    expected, other = evidence.expected[name], predicted[name]
    with np.errstate(all="ignore"):
        is_moved = (other != expected) & ~(abs(other - expected) <= evidence.tolerance[name])
    is_hidden = is_blank(evidence.got[name])
    if name in ("out", "lse") and "lse" in predicted:
        is_hidden = is_hidden | (predicted["lse"] == -np.inf).reshape(
            *other.shape[:2], *_one(other)
        )
    return np.asarray(is_hidden & _in_row(is_moved) & _in_row(evidence.wrong[name]))


def past_the_edge(got: Floats, own: Floats, right: Floats, nearby: Iterable[Floats]) -> Floats:
    """A model's `own` result, with the rows that it would agree on under other sizes of logit."""
    state = _state(got)
    is_unsure = state != _state(own)
    if is_unsure.any():
        is_unsure &= np.any([state == _state(each) for each in nearby], axis=0)
    is_unsure |= (state == _INFINITE) & (_state(own) == _INFINITE)  # in whichever channels
    return np.where(is_unsure, np.where(state == _FINITE, right, got), own)


def _one(tensor: Any) -> tuple[int, ...]:
    return (1,) * (tensor.ndim - 2)


def _in_row(flags: Flags) -> Any:
    return flags.any(axis=2, keepdims=True) if flags.ndim > 2 else flags


def _state(values: Floats) -> Any:
    finite = np.where(_in_row(values != 0), _FINITE, _ZERO)
    return np.where(_in_row(~np.isfinite(values)), _INFINITE, finite)
