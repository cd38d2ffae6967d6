"""The pass rule as an assertion, for tests that already call their kernel."""

from typing import Any

from sparsecheck.listeners import ON_ASSERTION
from sparsecheck.oracle.threads import spare_threads
from sparsecheck.properties.pass_rule import judge, truth_for
from sparsecheck.spec.arrays import Floats, copy_floats, dtype_name
from sparsecheck.spec.case import Case
from sparsecheck.spec.errors import InputError, invalid, require_choice
from sparsecheck.spec.kernel import Launch
from sparsecheck.spec.operators import GRADIENTS, TENSORS
from sparsecheck.spec.verdict import Backend, Result


def assert_correct(case: Case, **tensors: Any) -> None:
    """Raise AssertionError unless every element is within its budget of the float64 truth.

    Pass any of out [B, Tq, Hq, Dv], lse [B, Tq, Hq], and dq, dk and dv shaped like q, k and v.
    """
    __tracebackhide__ = True
    if not isinstance(case, Case):
        raise invalid("case", case, "a sparsecheck.Case, as Case.from_nsa returns")
    if not tensors:
        raise InputError(f"nothing to check; expected at least one of {', '.join(TENSORS)}")
    arrays = {name: _read(case, name, tensor) for name, tensor in tensors.items()}
    lse_dtype = dtype_name("lse", tensors["lse"]) if "lse" in tensors else "float32"
    device = str(getattr(next(iter(tensors.values())), "device", "cpu")).partition(":")[0]
    result = Result(arrays, lse_dtype)
    verdict = judge(case, Launch(result, Backend(device)), truth_for(case, result, spare_threads()))
    for listener in ON_ASSERTION:
        listener(case, verdict)
    if verdict.detail:
        raise AssertionError(f"the kernel disagrees with the float64 oracle\n{verdict.detail}")


def _read(case: Case, name: str, tensor: Any) -> Floats:
    require_choice("a keyword of assert_correct", name, TENSORS)
    if name in GRADIENTS and case.grad_out is None:
        raise InputError(f"{name} is given and the case has no grad_out; expected both or neither")
    # None is an error too: a gradient that backward() never filled in must not pass unchecked.
    array = copy_floats(name, tensor)
    packed = case.shape_of(name)
    batch = len(case.q_lens) if case.layout == "batched" else 1
    batched = batch, packed[0] // max(1, batch), *packed[1:]
    if array.shape not in (batched, packed):
        raise invalid(f"{name}.shape", array.shape, str(batched))
    return array.reshape(packed)
