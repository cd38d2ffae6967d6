"""The kernels that have a short name. Each is imported only when it is asked for."""

import functools
import importlib
from dataclasses import dataclass

from sparsecheck.impls.adapters import Adapter
from sparsecheck.impls.calls import Function
from sparsecheck.impls.operators import table
from sparsecheck.impls.operators.masks import call_masked
from sparsecheck.oracle import evaluate
from sparsecheck.spec.case import Case
from sparsecheck.spec.catalogue import BUILT_IN, OUR_DOMAINS, our_conventions
from sparsecheck.spec.errors import UnavailableError
from sparsecheck.spec.kernel import ONCE, Claims, Kernel, Repeats
from sparsecheck.spec.verdict import Result


@dataclass(frozen=True)
class Oracle:
    claims: Claims

    def run(self, case: Case, device: str, repeats: Repeats = ONCE) -> Result:
        return Result(evaluate(case).values)


def load_builtin(name: str, op: str | None) -> Kernel:
    sources, package, _ = BUILT_IN[name]
    op = op or next(iter(sources))
    if op not in sources:
        raise UnavailableError(f"{name} has no {op}, only {', '.join(sources)}")
    try:
        importlib.import_module(package)
    except Exception as error:
        is_absent = isinstance(error, ModuleNotFoundError) and error.name == package
        reason = "is not installed" if is_absent else f"does not import: {error!r}"
        raise UnavailableError(f"{package} {reason}") from error
    module, _, attribute = sources[op].partition(":")
    found = getattr(importlib.import_module(f"{__package__}.{module}"), attribute)
    if isinstance(found, Adapter):
        return found
    claims = Claims(OUR_DOMAINS[op], OUR_DOMAINS[op], our_conventions(op))
    if found is Oracle:
        return Oracle(claims)
    return adapt_ours(found, claims, simulates=name.endswith("-simulate"))


def adapt_ours(function: Function, claims: Claims, *, simulates: bool = False) -> Adapter:
    """A function with the signature that `operators` gives the claims' operator."""
    if not simulates:
        return Adapter(functools.partial(table("CALLS")[claims.forward.op], function), claims)
    # Dense tiles give an unselected block a weight of 0, which does not stop its NaN.
    finite = claims.override({"dead_memory": "plain,junk"}, {})
    return Adapter(functools.partial(call_masked, function, repeats_kv=True), finite)
