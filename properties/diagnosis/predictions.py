"""What each suspect would give on one case. Nothing here launches a kernel."""

import functools
import math
from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import numpy as np

from sparsecheck.oracle import Truth, evaluate
from sparsecheck.oracle.truth import SIGMAS
from sparsecheck.properties.diagnosis.confinement import PATHS, REGIONS, region_of
from sparsecheck.properties.diagnosis.evidence import CLEAR_SHARE
from sparsecheck.properties.diagnosis.key_loops import KEY_LOOPS
from sparsecheck.properties.diagnosis.signatures import NO_EFFECT, Signatures
from sparsecheck.properties.diagnosis.suspects import Suspect
from sparsecheck.properties.fault_model import run_model
from sparsecheck.properties.faults.registry import traits_of
from sparsecheck.properties.faults.run import Tensors
from sparsecheck.spec.arrays import Flags, Floats, Integers
from sparsecheck.spec.case import Case
from sparsecheck.spec.errors import InputError
from sparsecheck.spec.tensors import GRADIENTS

_NEARBY = 0.8, 1.25
_APART = 0.1  # of the larger effect; a kernel's result cannot tell closer predictions apart


class Predictions:
    """On a case with gradients a fault strikes only the backward, since the forward was right."""

    def __init__(self, case: Case, chosen: Integers | None = None) -> None:
        self.case, self._chosen, self._traits = case, chosen, traits_of(case)
        self._run = functools.partial(run_model, case, chosen=chosen)
        self.names = [name for name in case.results if (name in GRADIENTS) == case.has_gradients]
        self._signatures = Signatures(case, chosen)
        self._split: dict[int, Predictions] = {}

    @functools.cached_property
    def right(self) -> Tensors:
        return _spelled(self.case, self._run())

    @functools.cached_property
    def nearby(self) -> list["Predictions"]:
        """On the same case, with logits that are a little smaller and a little larger."""
        name = "partial_lse" if self.case.op == "merge" else "q"
        scaled = (getattr(self.case.problem, name) * np.float32(by) for by in _NEARBY)
        return [Predictions(self.case.having(**{name: x}), self._chosen) for x in scaled]

    @functools.cached_property
    def _truth(self) -> Truth:
        return evaluate(self.case)

    def of(self, suspect: Suspect) -> Tensors | None:
        """None if such a kernel would read outside its tensors, and so give anything."""
        fault, case = suspect.fault, self.case
        if suspect.splits:
            return self._with_splits(suspect.splits).of(suspect._replace(splits=0))
        if not self._reaches(suspect):
            return self.right
        if suspect.path in REGIONS:
            return self._in_region(suspect)
        if suspect.path in KEY_LOOPS:
            fault = KEY_LOOPS[suspect.path].confining(fault, case.has_gradients)
        try:
            with np.errstate(all="ignore"):
                if fault.stage == "results" and not fault.beside:
                    changed: Tensors = fault.change(self.right, case)
                    return changed
                tensors = self._run(fault, walk=suspect.walk, backward_only=case.has_gradients)
                return _spelled(fault.applied("case", case, None), tensors)
        except (IndexError, InputError):
            return None

    def _with_splits(self, count: int) -> "Predictions":
        if count not in self._split:
            layout = replace(self.case.layout, splits=count)
            self._split[count] = Predictions(replace(self.case, layout=layout))
        return self._split[count]

    def _in_region(self, suspect: Suspect) -> Tensors | None:
        everywhere = self.of(suspect._replace(path=""))
        return everywhere and self.right | {
            name: np.where(
                region_of(suspect.path, self.case, name), everywhere[name], self.right[name]
            )
            for name in self.names
        }

    def signature(self, suspect: Suspect) -> Hashable:
        """Equal for suspects that predict the same. It is much quicker than a prediction."""
        if count := suspect.splits:
            signature = self._with_splits(count).signature(suspect._replace(splits=0))
            return signature if signature == NO_EFFECT else (signature, count)
        if not self._reaches(suspect):
            return NO_EFFECT
        signature = self._signatures.of(suspect.fault, suspect.walk)
        is_whole = signature == NO_EFFECT or not suspect.path or suspect.path in PATHS
        if not is_whole and suspect.path in KEY_LOOPS:
            return self._signatures.in_loop(signature, KEY_LOOPS[suspect.path], suspect.walk)
        return signature if is_whole else (signature, suspect.path)

    def _reaches(self, suspect: Suspect) -> bool:
        if suspect.path in KEY_LOOPS and KEY_LOOPS[suspect.path].trait not in self._traits:
            return False
        is_on_its_path = suspect.path not in PATHS or PATHS[suspect.path](self.case)
        return is_on_its_path and self._traits.issuperset(suspect.fault.needs)

    def clear_errors(self, name: str, predicted: Tensors) -> Flags:
        if name == "indices":
            assert self._truth.ranking is not None
            return self._truth.ranking.shares(predicted[name].astype(np.int64)) > CLEAR_SHARE
        return self._apart(name, predicted[name], self.right[name])

    def is_right(self, predicted: Tensors) -> bool:
        return all(np.array_equal(predicted[n], self.right[n], equal_nan=True) for n in self.names)

    def tell_apart(self, one: Tensors, other: Tensors) -> bool:
        """Whether no result of a kernel could agree with both."""
        return any(self._differ(name, one, other) for name in self.names)

    def _differ(self, name: str, one: Tensors, other: Tensors) -> bool:
        wrong = self.clear_errors(name, one) | self.clear_errors(name, other)
        if name == "indices":
            differing = np.sort(one[name]) != np.sort(other[name])
            return bool((differing.any(axis=2) & wrong.any(axis=2)).any())
        with np.errstate(all="ignore"):
            effect = np.fmax(*(abs(each[name] - self.right[name]) for each in (one, other)))
            margin = _APART * np.nan_to_num(effect, posinf=0.0)
        return bool((wrong & self._apart(name, one[name], other[name], margin)).any())

    def _apart(self, name: str, one: Floats, other: Floats, margin: Any = 0.0) -> Flags:
        allowed = CLEAR_SHARE * SIGMAS * self._truth.sigmas[name] + margin
        with np.errstate(all="ignore"):
            is_near = (abs(one - other) <= allowed) | np.isinf(allowed)
        return np.asarray(~is_near & (np.isfinite(one) | np.isfinite(other)))


def _spelled(case: Case, tensors: Tensors) -> Tensors:
    """The model gives a natural LSE, and 0 and -inf for an empty row."""
    if "lse" not in tensors:
        return tensors
    conventions, lse, out = case.conventions, tensors["lse"], tensors["out"]
    if conventions.lse_base == "2" and case.op != "merge":  # that model knows its base
        lse = lse / np.float32(math.log(2))
    if conventions.empty_out == "nan":
        out = np.where((lse == -np.inf)[..., None], np.nan, out)
    if conventions.empty_lse != "any":
        lse = np.where(lse == -np.inf, float(conventions.empty_lse), lse)
    return tensors | {"out": out, "lse": lse}
