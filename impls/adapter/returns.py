"""Read what an adapter returned, and take the gradients that it left to autograd."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from sparsecheck.impls.adapter.guards import BadKernelError
from sparsecheck.impls.adapter.maps import collect_maps
from sparsecheck.impls.adapter.operands import arrange, repack
from sparsecheck.impls.adapter.view import CaseView
from sparsecheck.spec.case import Case
from sparsecheck.spec.errors import InputError, ShapeError, invalid, require_choice
from sparsecheck.spec.tensors import APPENDED, GRADIENTS, OUTPUTS

Pair = tuple[str | None, str]  # the names of two returned values; None is not read


class BackwardError(Exception):
    """Its cause was raised while autograd ran the kernel's backward."""


def collect(returned: Any, view: CaseView, case: Case) -> dict[str, Tensor]:
    """The kernel's tensors, still on its device, shaped as `Problem.shape_of` says."""
    if not view.layout:
        raise InputError("the adapter returned without calling case.tensors(); expected one call")
    try:
        if case.op == "pooling":
            return collect_maps(returned, case)
        if case.op == "topk":
            return _read_choice(returned, view, case)
        second = "indices" if case.op == "nsa-full" else "lse"
        return _read_named(returned, view, case, ("out", second))
    except InputError as error:  # it may be well formed on every other case
        symptom = "wrong shape" if isinstance(error, ShapeError) else "bad return"
        raise BadKernelError(f"{symptom}: {error}") from None


def _read_choice(returned: Any, view: CaseView, case: Case) -> dict[str, Tensor]:
    """Right launches may break ties differently, but the scores that they choose are the same."""
    indices = _read_named(returned, view, case, pair=(None, "indices"))["indices"]
    scores = view.tensors(view.layout).scores[:, None].float()
    columns, keys = indices.to(scores.device).long(), case.problem.keys
    padded = torch.nn.functional.pad(scores, (0, 1), value=-torch.inf)
    chosen = padded.gather(2, columns.where((columns >= 0) & (columns < keys), keys))
    return {"indices": indices, "top_scores": chosen.sort(descending=True).values}


def _read_named(returned: Any, view: CaseView, case: Case, pair: Pair) -> dict[str, Tensor]:
    tensors = _by_name(returned, case, pair)
    for name, tensor in tensors.items():
        _check(name, tensor, case, view.layout)
    if "out" in tensors:
        _check_dtype(tensors["out"], view, case)
    if "out" in tensors and not any(name in tensors for name in GRADIENTS):
        tensors |= _gradients(tensors["out"], tensors.get("lse"), view, case)
    packed = {name: _packed(name, t.detach(), case, view.layout) for name, t in tensors.items()}
    return packed | view.take_appended()


def _by_name(returned: Any, case: Case, pair: Pair) -> dict[str, Any]:
    names = [name for name in case.operator.results if name not in APPENDED]
    main = "out" if "out" in names else names[0]
    forms = main
    if len(names) > 1:
        forms += f", ({pair[0] or 'values'}, {pair[1]}), or a dict of some of "
        *first, last = (name for name in names if name in (*case.operator.tensors, *case.results))
        forms += f"{', '.join(first)} and {last}"
    if isinstance(returned, Tensor):
        returned = {main: returned}
    elif isinstance(returned, tuple | list) and len(returned) == 2 and len(names) > 1:
        returned = {name: value for name, value in zip(pair, returned, strict=True) if name}
    elif isinstance(returned, tuple | list):
        raise InputError(f"the kernel returned {len(returned)} values; expected {forms}")
    elif not isinstance(returned, Mapping):
        raise invalid("the kernel's return value", returned, forms)
    for name in returned:
        require_choice("a key of the returned dict", name, names)
    tensors = {name: returned[name] for name in case.results if returned.get(name) is not None}
    if case.op == "dsa" and (missing := [n for n in names[:-1] if n not in tensors]):
        raise InputError(f"the kernel returned no {missing[0]}; expected a dict of every stage")
    is_a_stage = names[0] != main and tensors.keys() - set(GRADIENTS)
    if main not in tensors and not is_a_stage:
        raise invalid(f"the returned {main}", None, "a tensor")
    return tensors


def _check(name: str, tensor: Any, case: Case, layout: str) -> None:
    if not isinstance(tensor, Tensor):
        raise invalid(f"the returned {name}", tensor, "a torch tensor")
    if tensor.is_floating_point() == (name == "indices"):
        kind = "an integer" if name == "indices" else "a floating-point"
        raise invalid(f"the returned {name}.dtype", tensor.dtype, f"{kind} type")
    if (shape := case.problem.fixed_shape_of(name)) is None:
        rows, *rest = case.problem.shape_of(name)
        whole = torch.empty(rows * case.layout.copies, *rest, device="meta")
        shape = tuple(arrange(whole, case, layout).shape)
    if tensor.shape != shape:
        expected = f"{shape} in {layout}"
        raise invalid(f"the returned {name}.shape", tuple(tensor.shape), expected, ShapeError)


def _check_dtype(out: Tensor, view: CaseView, case: Case) -> None:
    is_wide = case.conventions.out_dtype == "float32"
    declared = torch.float32 if is_wide else getattr(torch, case.problem.dtype)
    if out.dtype is not declared and (is_wide or out.dtype is not view.dtype):  # a fallback's
        advice = ", or the convention out_dtype=float32" if out.dtype is torch.float32 else ""
        error = invalid("the returned out.dtype", out.dtype, f"{declared}{advice}")
        raise BadKernelError(f"wrong dtype: {error}")


def _packed(name: str, tensor: Tensor, case: Case, layout: str) -> Tensor:
    if not tensor.is_floating_point():
        tensor = tensor.double()
    elif tensor.itemsize == 1:  # torch has next to no arithmetic on fp8
        tensor = tensor.float()
    if case.problem.fixed_shape_of(name):
        return tensor.reshape(case.problem.shape_of(name))
    return repack(tensor, layout)


def _gradients(out: Tensor, lse: Tensor | None, view: CaseView, case: Case) -> dict[str, Tensor]:
    inputs = view.tensors(view.layout)
    if inputs.grad_out is None or not (out.requires_grad and inputs.q.requires_grad):
        return {}
    leaves = {n: getattr(inputs, of) for n in case.results if (of := OUTPUTS[n].gradient_of)}
    flows = [(out, inputs.grad_out)]
    if inputs.grad_lse is not None:
        if lse is None:
            raise InputError("the domain has grad_lse and the kernel returned no LSE; expected one")
        unit = math.log(2) if case.conventions.lse_base == "2" else 1.0
        flows += [(lse, unit * inputs.grad_lse)] if lse.requires_grad else []
    ends, grads = [end for end, _ in flows], [grad.to(end) for end, grad in flows]
    view.before_backward()
    try:
        found = torch.autograd.grad(ends, list(leaves.values()), grads, materialize_grads=True)
    except Exception as error:
        raise BackwardError from error
    return dict(zip(leaves, found, strict=True))
