"""The rows of a result in which a model cannot know what a kernel with its fault would give."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from sparsecheck.properties.diagnosis.evidence import CLEAR_SHARE, Evidence, is_blank
from sparsecheck.properties.faults import FAULTS
from sparsecheck.properties.faults.arithmetic import RANGE
from sparsecheck.properties.faults.run import Tensors
from sparsecheck.spec.arrays import Flags, Floats

# These strike from some size of logit on, which moves with the kernel's exp and its order of sums.
WITH_AN_EDGE = {
    *(fault.cause.id for fault in FAULTS.values() if fault.kind == RANGE),
    *("product-in-half", "finite-mask", "own-maxima", "merges-without-maximum", "cap-overflows"),
    *("shifted-by-first", "shifted-by-last", "padded-keys-overflow", "maximum-scaled"),
}
_FINITE, _ZERO, _INFINITE = range(3)


def with_side_effects(evidence: Evidence, predicted: Tensors) -> tuple[Tensors, set[str]]:
    """The kernel's own values where they may be those, and the results that show others too."""
    excused, telling = dict(predicted), set()
    for name in set(evidence.failing) - {"indices"}:
        got, is_excused = evidence.got[name], _side_effects(evidence, name, predicted)
        excused[name] = np.where(is_excused, got, predicted[name])
        if ((evidence.shares[name] > CLEAR_SHARE) & ~is_blank(got) & ~is_excused).any():
            telling.add(name)
    return excused, telling


def _side_effects(evidence: Evidence, name: str, predicted: Tensors) -> Flags:
    """In a row that a fault strikes, a wholly masked tile may leave 0 or NaN in place of values.

    Where it leaves a row no key, a finite mask may leave anything.
    """
    expected, other = evidence.expected[name], predicted[name]
    with np.errstate(all="ignore"):
        is_moved = (other != expected) & ~(abs(other - expected) <= evidence.tolerance[name])
    is_hidden = is_blank(evidence.got[name])
    if name in ("out", "lse") and "lse" in predicted:
        is_emptied = np.isinf(predicted["lse"])
        is_hidden = is_hidden | (is_emptied[..., None] if name == "out" else is_emptied)
    return np.asarray(is_hidden & _in_row(is_moved) & _in_row(evidence.wrong[name]))


def past_the_edge(got: Tensors, own: Tensors, right: Tensors, nearby: Iterable[Tensors]) -> Tensors:
    """A model's `own` results, with the rows that it would agree on under other sizes of logit."""
    states = {name: (_state(got[name]), _state(own[name])) for name in got}
    is_needed = any((state != its).any() for state, its in states.values())
    others, moved = [*nearby] if is_needed else [], dict(own)
    for name, (state, its) in states.items():
        is_unsure = (state != its) & np.any([state == _state(x[name]) for x in others], axis=0)
        is_unsure |= (state == its) & (its == _INFINITE)  # in whichever channels
        agreed = np.where(state == _FINITE, right[name], got[name])
        moved[name] = np.where(is_unsure, agreed, own[name])
    return moved


def _in_row(flags: Flags) -> Any:
    return flags.any(axis=2, keepdims=True) if flags.ndim > 2 else flags


def _state(values: Floats) -> Any:
    finite = np.where(_in_row(values != 0), _FINITE, _ZERO)
    return np.where(_in_row(~np.isfinite(values)), _INFINITE, finite)
