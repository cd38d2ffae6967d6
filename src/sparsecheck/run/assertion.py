"""The pass rule as an assertion, for tests that already call their kernel."""

import numbers
import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from sparsecheck.oracle.devices import device_for
from sparsecheck.oracle.evaluate import evaluate_in_pieces, sampled_if_large
from sparsecheck.oracle.sampling import can_be_sampled, most_pairs
from sparsecheck.properties.judge.pass_rule import judge, needed_for
from sparsecheck.properties.judge.style_choice import judge_by_its_own_style
from sparsecheck.properties.judge.style_fit import styles_of
from sparsecheck.recipes.kernel import Launch
from sparsecheck.run.listeners import ON_ASSERTION
from sparsecheck.spec.arrays import copy_integers, float_dtype_name
from sparsecheck.spec.case import Case
from sparsecheck.spec.errors import InputError, invalid, require_choice
from sparsecheck.spec.result_copy import read_result
from sparsecheck.spec.styles import Rounding
from sparsecheck.spec.tensors import GRADIENTS, MAPS, OUTPUTS
from sparsecheck.spec.threads import spare_threads
from sparsecheck.spec.verdict import Backend, Verdict

_MOST_UNSAMPLED = 2**30  # query-key pairs; they take a few minutes


def assert_correct(
    case: Case, *, max_pairs: float | None = None, rounding: str | None = None, **tensors: Any
) -> None:
    """Raise AssertionError unless every element is within its tolerance of the float64 truth.

    Pass any of the operator's results, such as out [B, Tq, Hq, Dv], lse [B, Tq, Hq], and gradients
    shaped like their inputs.
    All are held to one style of forming the logits: `rounding`, or else the one that they show.
    CUDA tensors are judged on their GPU. Past `max_pairs` visible query-key pairs, by default 2³⁶
    there and else 2²⁷, it judges a sample and warns of that.
    """
    __tracebackhide__ = True
    verdict = verdict_on(case, tensors, max_pairs=max_pairs, rounding=rounding)
    for listener in ON_ASSERTION:
        listener(case, verdict)
    notes = []
    if verdict.sampled:
        notes.append(f"only a sample was judged: {verdict.sampled}; max_pairs sets its size")
    if verdict.detail:
        style_line = [f"its logits are formed as {verdict.rounding}"] if verdict.rounding else []
        lines = "the kernel disagrees with the float64 oracle", verdict.detail, *style_line, *notes
        raise AssertionError("\n".join(lines))
    if unjudged := [name for name, found in verdict.comparisons.items() if found.unjudged]:
        notes.append(f"not judged, since zeros would pass on these inputs: {', '.join(unjudged)}")
    for note in notes:
        warnings.warn(note, stacklevel=2)


def verdict_on(
    case: Case,
    tensors: Mapping[str, Any],
    *,
    max_pairs: float | None = None,
    rounding: str | None = None,
) -> Verdict:
    """What `assert_correct` asserts."""
    if not isinstance(case, Case):
        raise invalid("case", case, "a sparsecheck.Case, as Case.of returns")
    if not tensors:
        raise InputError(f"nothing to check; expected at least one of {', '.join(case.results)}")
    if max_pairs is not None and not (isinstance(max_pairs, numbers.Real) and max_pairs >= 1):
        raise invalid("max_pairs", max_pairs, "a number of at least 1, or math.inf")
    where = str(getattr(next(iter(tensors.values())), "device", "cpu"))
    device = device_for(case.problem, where)
    pairs, limit = most_pairs(case.problem), max_pairs or max(_MOST_UNSAMPLED, device.max_pairs)
    if not can_be_sampled(case.problem) and pairs > limit:
        raise InputError(
            f"the case is too large: it has up to {pairs:,} query-key pairs, and cannot be "
            f"sampled; expected at most {limit:,}, or a larger max_pairs"
        )
    if case.op == "dsa":  # a later stage cannot be judged without what it was handed
        last = max((n for n, name in enumerate(case.results) if name in tensors), default=0)
        for name in (name for name in case.results[:last] if name not in (*tensors, "out")):
            raise InputError(f"{name} is missing; expected every stage before {case.results[last]}")
    packed = {name: _packed(case, name, tensor) for name, tensor in tensors.items()}
    needed = sampled_if_large(needed_for(case, tensors), max_pairs, device)
    result = read_result(needed, packed, stays=device.name is not None)
    launch = Launch(result, Backend(where.partition(":")[0]))
    judged = replace(case, sample=needed.sample)
    if rounding is None:
        return judge_by_its_own_style(judged, launch, spare_threads(), device)
    style = _read_style(case, rounding)
    truth = evaluate_in_pieces(replace(needed, rounding=style), spare_threads(), device)
    return replace(judge(judged, launch, truth), rounding=str(style))


def _read_style(case: Case, text: str) -> Rounding:
    rounding = Rounding.parse(text)
    for name in (rounding.style, *(name for _, name in rounding.paths)):
        require_choice(f"rounding in {case.problem.dtype}", name, styles_of(case))
    return rounding


def _packed(case: Case, name: str, tensor: Any) -> Any:
    """Shaped as `Problem.shape_of` says, and not yet copied."""
    require_choice("a keyword of assert_correct", name, case.operator.results)
    if name not in case.results:
        lacked = "grad_out" if name in GRADIENTS and not case.has_gradients else OUTPUTS[name].needs
        raise InputError(f"{name} is given and the case has no {lacked}; expected both or neither")
    if name in MAPS:
        return _packed_map(case, name, tensor)
    if name == "indices":
        tensor = copy_integers(name, tensor).astype(float)
    # None is an error too: a gradient that backward() never filled in must not pass unchecked.
    float_dtype_name(name, tensor)
    packed = rows, *rest = case.problem.shape_of(name)
    batch = len(case.problem.q_lens) if case.has_batch_axis else 1
    usual = case.problem.fixed_shape_of(name) or (batch, rows // max(1, batch), *rest)
    if tuple(tensor.shape) not in (usual, packed):
        raise invalid(f"{name}.shape", tuple(tensor.shape), str(usual))
    return tensor.reshape(packed)


def _packed_map(case: Case, name: str, given: Any) -> Any:
    import torch

    from sparsecheck.impls.adapter.maps import map_by_row

    def as_tensor(each: Any) -> Any:
        return torch.from_numpy(each) if isinstance(each, np.ndarray) else each

    is_list = isinstance(given, list | tuple)
    return map_by_row(name, [*map(as_tensor, given)] if is_list else as_tensor(given), case)
