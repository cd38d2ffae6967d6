"""Tell which suspects predict the same on one case, much more quickly than by predicting."""

import copy
from collections.abc import Hashable, Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np

from sparsecheck.properties.diagnosis.key_loops import KeyLoop
from sparsecheck.properties.fault_model import run_model
from sparsecheck.properties.faults.caches import split_of_keys
from sparsecheck.properties.faults.parts import IN_A_PART
from sparsecheck.properties.faults.registry import Fault, variant
from sparsecheck.properties.faults.walks import Walk
from sparsecheck.spec.arrays import Integers
from sparsecheck.spec.case import Case
from sparsecheck.spec.features import Score
from sparsecheck.spec.masks import Mask

NO_EFFECT = "no effect"
Visits = list[tuple[Any, Any]]  # each right value of a stage, with the model so far


class Signatures:
    def __init__(self, case: Case, chosen: Integers | None = None) -> None:
        self._case, self._run = case, partial(run_model, case, chosen=chosen)
        self._stages: dict[tuple[str, Walk], tuple[Visits, int]] = {}
        self._parts: dict[tuple[str, Walk], tuple[int, Signatures]] = {}
        self._equal_parts: dict[tuple[str, int], Signatures] = {}
        self._courses: dict[Walk, Hashable] = {}
        self._loops: dict[KeyLoop, int | None] = {}
        self._known: dict[tuple[Fault, Walk], Hashable] = {}

    def of(self, fault: Fault, walk: Walk) -> Hashable:
        if (fault, walk) not in self._known:
            with np.errstate(all="ignore"):
                self._known[fault, walk] = self._worked_out(fault, walk)
        return self._known[fault, walk]

    def in_loop(self, signature: Hashable, loop: KeyLoop, walk: Walk) -> Hashable:
        """Of a fault that is confined to it. On a short case, many loops have the same keys."""
        if loop not in self._loops:
            heads = (at for _, at in self._visits("attended", Walk())[0])
            keys = [np.broadcast_to(loop.keys(at) & at.exists, at.copies.shape) for at in heads]
            self._loops[loop] = _digest(keys) if any(map(np.any, keys)) else None
        digest = self._loops[loop]
        return NO_EFFECT if digest is None else (signature, digest, loop.is_later, walk)

    def _worked_out(self, fault: Fault, walk: Walk) -> Hashable:
        if fault.beside or fault.stage in ("results", "gates"):
            return fault, self._course(walk)
        if fault.stage == "case":
            changed = fault.change(self._case, None)
            return (
                NO_EFFECT if changed is self._case else (changed.conventions, _digest_of(changed))
            )
        if fault.kind == IN_A_PART:
            return self._in_part(fault, walk)
        if fault.kind != "variants":  # it may change the model that it is handed
            return fault, self._course(walk)
        visits, right = self._visits(fault.stage, walk)
        try:
            wrong = _digest(fault.change(value, at) for value, at in visits)
        except IndexError:  # it reads outside a tensor, and so predicts nothing
            return fault, walk
        return NO_EFFECT if wrong == right else (fault.stage, wrong)

    def _course(self, walk: Walk) -> Hashable:
        """On a short case, many walks take the same keys in the same order."""
        if walk not in self._courses:
            heads = [at for _, at in self._visits("attended", walk)[0]]
            steps = (np.unique(walk.steps(at), return_inverse=True)[1] for at in heads)
            course = _digest(steps), _digest(map(split_of_keys, heads))
            self._courses[walk] = course if heads else walk
        return self._courses[walk]

    def _in_part(self, fault: Fault, walk: Walk) -> Hashable:
        outer, inner = (walk, Walk()) if fault.follows_splits else (Walk(), walk)
        if (key := (fault.stage, outer)) not in self._parts:
            for _, case in self._visits(*key)[0]:
                digest = _digest_of(case)
                same = self._equal_parts.setdefault((fault.stage, digest), Signatures(case))
                self._parts[key] = digest, same
        if key not in self._parts:
            return NO_EFFECT
        digest, part = self._parts[key]
        signature = part.of(fault.change(None, None), inner)
        return NO_EFFECT if signature == NO_EFFECT else (fault.stage, digest, signature)

    def _visits(self, stage: str, walk: Walk) -> tuple[Visits, int]:
        """With the digest of the values."""
        if (stage, walk) not in self._stages:
            visits = []

            def record(value: Any, at: Any) -> Any:
                visits.append((value, copy.copy(at)))
                return value

            self._run(variant("", "", stage, record), walk=walk)
            self._stages[stage, walk] = visits, _digest(value for value, _ in visits)
        return self._stages[stage, walk]


def _digest_of(case: Case) -> int:
    return _digest([case.problem.q_lens, case.problem.k_lens, *_arrays_of(case.problem)])


def _arrays_of(holder: Any) -> Iterator[Any]:
    """Those of a problem, and of its masks, scores and gates."""
    for value in (holder if isinstance(holder, dict) else vars(holder)).values():
        if isinstance(value, np.ndarray):
            yield value
        for part in value if isinstance(value, tuple) else [value]:
            yield from _arrays_of(part) if isinstance(part, dict | Mask | Score) else ()


def _digest(values: Iterable[Any]) -> int:
    return hash(
        tuple(
            _digest(x) if isinstance(x, list | tuple) else np.asarray(x, np.float32).tobytes()
            for x in values
        )
    )
