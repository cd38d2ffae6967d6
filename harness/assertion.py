"""The pass rule as an assertion, for tests that already call their kernel."""

import numbers
import warnings
from dataclasses import replace
from typing import Any

from sparsecheck.listeners import ON_ASSERTION
from sparsecheck.oracle import evaluate
from sparsecheck.oracle.sampling import sampled_if_large
from sparsecheck.properties.pass_rule import judge, needed_for
from sparsecheck.spec.arrays import float_dtype_name
from sparsecheck.spec.case import Case
from sparsecheck.spec.errors import InputError, invalid, require_choice
from sparsecheck.spec.kernel import Launch
from sparsecheck.spec.operators import GRADIENTS, TENSORS
from sparsecheck.spec.sifting import read_result
from sparsecheck.spec.threads import spare_threads
from sparsecheck.spec.verdict import Backend


def assert_correct(case: Case, *, max_pairs: float | None = None, **tensors: Any) -> None:
    """Raise AssertionError unless every element is within its budget of the float64 truth.

    Pass any of out [B, Tq, Hq, Dv], lse [B, Tq, Hq], and dq, dk and dv shaped like q, k and v.
    Past `max_pairs` visible query-key pairs, 2²⁷ by default, it judges a sample and warns of that.
    """
    __tracebackhide__ = True
    if not isinstance(case, Case):
        raise invalid("case", case, "a sparsecheck.Case, as Case.from_nsa returns")
    if not tensors:
        raise InputError(f"nothing to check; expected at least one of {', '.join(TENSORS)}")
    if max_pairs is not None and not (isinstance(max_pairs, numbers.Real) and max_pairs >= 1):
        raise invalid("max_pairs", max_pairs, "a number of at least 1, or math.inf")
    packed = {name: _packed(case, name, tensor) for name, tensor in tensors.items()}
    needed = sampled_if_large(needed_for(case, tensors), max_pairs)
    device = str(getattr(next(iter(tensors.values())), "device", "cpu")).partition(":")[0]
    launch = Launch(read_result(needed, packed), Backend(device))
    verdict = judge(replace(case, sample=needed.sample), launch, evaluate(needed, spare_threads()))
    for listener in ON_ASSERTION:
        listener(case, verdict)
    note = f"only a sample was judged: {verdict.sampled}; max_pairs sets its size"
    if verdict.detail:
        lines = "the kernel disagrees with the float64 oracle", verdict.detail
        raise AssertionError("\n".join((*lines, note) if verdict.sampled else lines))
    if verdict.sampled:
        warnings.warn(note, stacklevel=2)


def _packed(case: Case, name: str, tensor: Any) -> Any:
    """Shaped as `Case.shape_of` says, and not yet copied."""
    require_choice("a keyword of assert_correct", name, TENSORS)
    if name in GRADIENTS and case.grad_out is None:
        raise InputError(f"{name} is given and the case has no grad_out; expected both or neither")
    # None is an error too: a gradient that backward() never filled in must not pass unchecked.
    float_dtype_name(name, tensor)
    packed = case.shape_of(name)
    batch = len(case.q_lens) if case.layout == "batched" else 1
    batched = batch, packed[0] // max(1, batch), *packed[1:]
    if tuple(tensor.shape) not in (batched, packed):
        raise invalid(f"{name}.shape", tuple(tensor.shape), str(batched))
    return tensor.reshape(packed)
