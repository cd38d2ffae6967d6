"""Read what an adapter returned, and take the gradients that it left to autograd."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from sparsecheck.impls.guards import BadKernelError
from sparsecheck.impls.maps import collect_maps
from sparsecheck.impls.view import CaseView, Tensors, arrange, repack, request_of
from sparsecheck.spec.case import Case
from sparsecheck.spec.errors import InputError, invalid, require_choice
from sparsecheck.spec.operators import GRADIENTS, TENSORS

_RETURNS = "out, (out, lse), or a dict of some of out, lse, dq, dk and dv"


def collect(returned: Any, view: CaseView, case: Case) -> dict[str, Tensor]:
    """The kernel's tensors, still on its device, shaped as `Case.shape_of` says."""
    request = request_of(view)
    if request is None:
        raise InputError("the adapter returned without calling case.tensors(); expected one call")
    if not case.operator.attends:
        return collect_maps(returned, case)
    layout, inputs = request
    tensors = _by_name(returned)
    if case.grad_out is None:
        tensors = {name: tensor for name, tensor in tensors.items() if name not in GRADIENTS}
    for name, tensor in tensors.items():
        _check(name, tensor, case, layout)
    if not any(name in tensors for name in GRADIENTS):
        tensors |= _gradients(tensors["out"], inputs)
    return {name: repack(tensor.detach(), layout) for name, tensor in tensors.items()}


def _by_name(returned: Any) -> dict[str, Any]:
    if isinstance(returned, Tensor):
        returned = {"out": returned}
    elif isinstance(returned, tuple | list) and len(returned) == 2:
        returned = dict(zip(("out", "lse"), returned, strict=True))
    elif isinstance(returned, tuple | list):
        raise InputError(f"the kernel returned {len(returned)} values; expected {_RETURNS}")
    elif not isinstance(returned, Mapping):
        raise invalid("the kernel's return value", returned, _RETURNS)
    for name in returned:
        require_choice("a key of the returned dict", name, TENSORS)
    if returned.get("out") is None:
        raise invalid("the returned out", None, "a tensor")
    return {name: tensor for name, tensor in returned.items() if tensor is not None}


def _check(name: str, tensor: Any, case: Case, layout: str) -> None:
    if not isinstance(tensor, Tensor):
        raise invalid(f"the returned {name}", tensor, "a torch tensor")
    if not tensor.is_floating_point():
        raise invalid(f"the returned {name}.dtype", tensor.dtype, "a floating-point type")
    tokens, *rest = case.shape_of(name)
    shape = tuple(
        arrange(torch.empty(tokens * case.copies, *rest, device="meta"), case, layout).shape
    )
    if tensor.shape != shape:
        error = invalid(f"the returned {name}.shape", tuple(tensor.shape), f"{shape} in {layout}")
        is_misread = tensor.ndim != len(shape) or sorted(tensor.shape) == sorted(shape)
        raise error if is_misread else BadKernelError(f"wrong shape: {error}")


def _gradients(out: Tensor, inputs: Tensors) -> dict[str, Tensor]:
    if inputs.grad_out is None or not (out.requires_grad and inputs.q.requires_grad):
        return {}
    leaves = inputs.q, inputs.k, inputs.v
    grad_out = inputs.grad_out.to(out.device, out.dtype)
    gradients = torch.autograd.grad(out, leaves, grad_out, materialize_grads=True)
    return dict(zip(GRADIENTS, gradients, strict=True))
