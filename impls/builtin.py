"""The kernels that have a short name. Each is imported only when it is asked for."""

import importlib
from collections.abc import Callable
from typing import Any

from sparsecheck.impls.adapters import Adapter
from sparsecheck.impls.view import CaseView, cu_seqlens_argument
from sparsecheck.oracle import evaluate
from sparsecheck.spec.case import Case
from sparsecheck.spec.catalogue import BUILT_IN, OUR_CONVENTIONS, OUR_DOMAIN
from sparsecheck.spec.errors import UnavailableError
from sparsecheck.spec.kernel import ONCE, Claims, Kernel, Repeats
from sparsecheck.spec.verdict import Result

_OUR_CLAIMS = Claims(OUR_DOMAIN, OUR_DOMAIN, OUR_CONVENTIONS)


class Oracle:
    claims = _OUR_CLAIMS

    def run(self, case: Case, device: str, repeats: Repeats = ONCE) -> Result:
        return Result(evaluate(case).values)


ORACLE = Oracle()


def load_builtin(name: str) -> Kernel:
    package = BUILT_IN[name].package
    try:
        importlib.import_module(package)
    except Exception as error:
        is_absent = isinstance(error, ModuleNotFoundError) and error.name == package
        reason = "is not installed" if is_absent else f"does not import: {error!r}"
        raise UnavailableError(f"{package} {reason}") from error
    module, _, attribute = BUILT_IN[name].source.partition(":")
    found = getattr(importlib.import_module(module), attribute)
    return (
        found
        if isinstance(found, Adapter | Oracle)
        else Adapter(call_like_ours(found), _OUR_CLAIMS)
    )


def call_like_ours(function: Callable[..., Any]) -> Callable[[CaseView], Any]:
    def call(case: CaseView) -> Any:
        t = case.tensors("bthd")
        return function(
            *(t.q, t.k, t.v, t.block_indices),
            block_size=case.block_size,
            scale=case.scale,
            block_counts=t.block_counts,
            cu_seqlens=cu_seqlens_argument(t),
            causal=case.causal,
        )

    return call
