"""The common interface: any function from a case to tensors becomes a kernel."""

import functools
import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, overload

import torch

from sparsecheck.impls.adapter.blame import Raised
from sparsecheck.impls.adapter.guards import BadKernelError, Guards
from sparsecheck.impls.adapter.repeating import (
    compare_copies,
    for_each_copy,
    repeat,
    tolerances_for,
)
from sparsecheck.impls.adapter.returns import collect
from sparsecheck.impls.adapter.view import CaseView
from sparsecheck.impls.emulation.provenance import NoBfloat16Error, note_fallback
from sparsecheck.recipes.declarations import DeclarationError, postponed
from sparsecheck.recipes.domain import Domain, narrow
from sparsecheck.recipes.kernel import ONCE, Capabilities, Repeats
from sparsecheck.spec.case import Case
from sparsecheck.spec.conventions import Conventions
from sparsecheck.spec.errors import InputError, UnavailableError, invalid
from sparsecheck.spec.memory import memory_shortfall
from sparsecheck.spec.places import call_the_kernel
from sparsecheck.spec.result_copy import read_result
from sparsecheck.spec.verdict import Result

Function = Callable[[Any], Any]
Launcher = Callable[[], dict[str, torch.Tensor]]
_REJECTS_AUTOGRAD = re.compile(r"(Tensor|tensors) that requires? grad")
_MET_NONE = re.compile(r"None|does not require grad")
_ASKS_FOR_A_DTYPE = re.compile(r"bf16|bfloat16|dtype", re.IGNORECASE)


@dataclass(eq=False)
class Adapter:
    function: Function
    capabilities: Capabilities
    mistake: DeclarationError | None = None  # in its declaration, which then means nothing

    def __post_init__(self) -> None:
        functools.update_wrapper(self, self.function, updated=())
        signature = inspect.signature(self.function)
        try:
            signature.bind(None)
        except TypeError:
            taken = ", ".join(signature.parameters)
            raise InputError(
                f"the adapter takes ({taken}); expected one parameter, the case"
            ) from None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return call_the_kernel(self.function, *args, **kwargs)

    def run(self, case: Case, device: str, repeats: Repeats = ONCE) -> Result:
        sizes = (x.nbytes for name, x in case.problem.inputs().items() if name != "grad_out")
        copied = 4 * case.layout.copies * sum(sizes)
        if device == "cpu" and (shortfall := memory_shortfall("the case", copied)):
            raise UnavailableError(shortfall)
        try:
            return self._run_in(case.problem.dtype, case, device, repeats)
        except Exception as error:
            raised = Raised(error)
            if not case.has_gradients and _misses_grad_out(raised):
                reason = f"the adapter uses grad_out, which a forward-only case lacks: {raised}"
                raise UnavailableError(reason) from error
            if not isinstance(raised.error, NoBfloat16Error):
                raise
        return self._run_in_float32(raised.text, case, device, repeats)

    def _run_in_float32(self, limit: str, case: Case, device: str, repeats: Repeats) -> Result:
        """The inputs are already rounded, so float32 arithmetic answers the same question."""
        note_fallback("emulator")
        try:
            return self._run_in("float32", case, device, repeats)
        except Exception as error:
            raised = Raised(error)
            if isinstance(raised.error, InputError | BadKernelError | UnavailableError):
                raise
            if self._fails_whatever_the_dtype(raised, case, device):
                raise
            reason = f"{limit}, and the kernel does not take float32 in its place: {raised}"
            raise UnavailableError(reason) from error

    def _fails_whatever_the_dtype(self, raised: Raised, case: Case, device: str) -> bool:
        condition = raised.line if isinstance(raised.error, AssertionError) else ""
        if _ASKS_FOR_A_DTYPE.search(raised.text + condition):
            return False
        try:
            self._run_in("float16", case, device, ONCE)
        except Exception as error:
            return str(Raised(error)) == str(raised)
        return False

    def _run_in(self, dtype: str, case: Case, device: str, repeats: Repeats) -> Result:
        # Round the copies of a case, guards would double the memory.
        copies = case.layout.copies
        guards = Guards(torch.device(device), copies == 1, case.layout)
        first = repeats.after or case
        view = CaseView(first, device, dtype, guards, requires_grad=case.has_gradients)

        def alone() -> dict[str, torch.Tensor]:
            with guards.allocations():
                tensors = collect(self.function(view), view, case)
            guards.check()
            return tensors

        launch: Launcher = alone
        try:
            tensors, deviating = launch(), 0
        except (RuntimeError, BufferError) as error:
            # numpy and DLPack reject such tensors. The kernel is forward-only, not broken.
            if not case.has_gradients or not _REJECTS_AUTOGRAD.search(str(error)):
                raise
            view = CaseView(first, device, dtype, guards, requires_grad=False)
            tensors, deviating = launch(), 0
        if repeats.after:
            views = (CaseView(c, device, dtype, guards, "dq" in tensors) for c in (first, case))
            launch = self._among_other_calls(launch, view, *views)
            tensors = launch()
        tolerances = tolerances_for(tensors, case, repeats)
        if repeats.launches > 1:
            is_bitwise = case.conventions.repeats == "bitwise"
            of_all = {} if is_bitwise else for_each_copy(tolerances, copies)
            tensors, deviating = repeat(tensors, launch, repeats.launches, of_all)
        if copies > 1 and not deviating:
            tensors = compare_copies(tensors, copies, tolerances)
        elif copies > 1:
            tensors = {name: t[: len(t) // copies] for name, t in tensors.items()}
        return read_result(case, tensors, deviating)

    def _among_other_calls(
        self, launch: Launcher, view: CaseView, other: CaseView, own: CaseView
    ) -> Launcher:
        """As in a model: the last step used these tensors, and the next layer's forward follows."""

        def among() -> dict[str, torch.Tensor]:
            view.before_backward = lambda: None
            view.refill(other)
            launch()
            view.refill(own)
            view.before_backward = lambda: self.function(other)
            return launch()

        return among


def _misses_grad_out(raised: Raised) -> bool:
    return "grad_out" in raised.statement() and bool(_MET_NONE.search(raised.text))


@overload
def adapter(domain: Function, /) -> Adapter: ...
@overload
def adapter(
    domain: Domain | None = None,
    *,
    backward: Domain | bool = True,
    conventions: Conventions | None = None,
) -> Callable[[Function], Adapter]: ...
def adapter(
    domain: Domain | Function | None = None,
    *,
    backward: Domain | bool = True,
    conventions: Conventions | None = None,
) -> Adapter | Callable[[Function], Adapter]:
    """Declare a function that calls `case.tensors(layout)` and returns what its kernel gave.

    It returns `out`, `(out, lse)`, or a dict of some of out, lse, dq, dk and dv. Gradients that it
    does not return are taken by autograd if `out` requires them. `backward` is False for a
    forward-only kernel, or a `Domain` of the keys in which the backward is narrower. The domain
    names the operator, and so any other results.
    """
    if callable(domain):
        return adapter()(domain)
    try:
        capabilities = declare(Domain() if domain is None else domain, backward, conventions)
    except InputError as error:
        mistake = postponed(error)
        return lambda function: Adapter(function, Capabilities(Domain(), None), mistake)
    return lambda function: Adapter(function, capabilities)


def declare(
    forward: Domain, backward: Domain | bool, conventions: Conventions | None
) -> Capabilities:
    if not isinstance(forward, Domain):
        raise invalid("domain", forward, "a sparsecheck.Domain")
    if not isinstance(backward, Domain | bool):
        raise invalid("backward", backward, "true, false or a sparsecheck.Domain")
    if not isinstance(conventions, Conventions | None):
        raise invalid("conventions", conventions, "a sparsecheck.Conventions")
    for domain in (forward, backward):
        if isinstance(domain, Domain) and domain.mistake:
            raise domain.mistake
    if isinstance(backward, Domain):
        with_gradients = narrow(forward, backward)
        if with_gradients is None:
            raise invalid("backward", backward, f"a part of the forward's {forward}")
    else:
        with_gradients = forward if backward else None
    return Capabilities(forward, with_gradients, conventions or Conventions())
