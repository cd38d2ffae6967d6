"""Adapters for well-known signatures, so that a plain function needs none of its own."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from sparsecheck.impls.adapters import Adapter
from sparsecheck.impls.view import CaseView, cu_seqlens_argument
from sparsecheck.spec.conventions import Conventions
from sparsecheck.spec.domain import Domain
from sparsecheck.spec.errors import InputError
from sparsecheck.spec.kernel import Claims

_NSA_KEYWORDS = ("q", "k", "v", "block_indices", "block_size", "scale")


def like_nsa(function: Callable[..., Any], knobs: Sequence[str] = ()) -> Adapter:
    signature = inspect.signature(function)
    parameters = signature.parameters
    optional = [name for name in ("block_counts", "cu_seqlens") if name in parameters]
    try:
        signature.bind(**dict.fromkeys([*_NSA_KEYWORDS, *optional, *knobs]))
    except TypeError as error:
        raise InputError(
            f"the function's parameters are ({', '.join(parameters)}); expected the keywords "
            f"{', '.join(_NSA_KEYWORDS)}, and optionally block_counts and cu_seqlens ({error})"
        ) from None

    def ways(name: str, without: str, given: str) -> tuple[str, ...]:
        if name not in parameters:
            return (without,)
        is_required = parameters[name].default is inspect.Parameter.empty
        return (given,) if is_required else (without, given)

    def call(case: CaseView) -> Any:
        t = case.tensors("bthd")
        arguments = {"block_counts": t.block_counts, "cu_seqlens": cu_seqlens_argument(t)}
        extras: dict[str, Any] = {name: a for name, a in arguments.items() if a is not None}
        extras |= case.knobs
        if not case.causal:
            extras["causal"] = False
        for name in extras.keys() - parameters.keys():
            raise InputError(f"the domain needs {name}; expected a function that names it")
        inputs = t.q, t.k, t.v, t.block_indices, case.block_size, case.scale
        return function(**dict(zip(_NSA_KEYWORDS, inputs, strict=True)), **extras)

    domain = Domain(
        counts=ways("block_counts", "none", "tensor"),
        layout=ways("cu_seqlens", "batched", "packed"),
    )
    return Adapter(call, Claims(domain, domain, Conventions(repeats="budget"), declared=False))


PRESETS = {"nsa": like_nsa}
