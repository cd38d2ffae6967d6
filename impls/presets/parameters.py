"""What presets are made of. They spare a function with a known signature its adapter."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from sparsecheck.impls.adapter.adapters import Adapter
from sparsecheck.impls.adapter.view import CaseView
from sparsecheck.impls.presets.calls import Function
from sparsecheck.recipes.domain import Domain
from sparsecheck.recipes.kernel import Capabilities
from sparsecheck.spec.conventions import Conventions
from sparsecheck.spec.errors import InputError


class Parameters:
    def __init__(self, function: Function) -> None:
        self._function, self._signature = function, inspect.signature(function)
        self.names = self._signature.parameters

    def require(self, positions: int, keywords: Sequence[str], expected: str) -> None:
        try:
            self._signature.bind(*[None] * positions, **dict.fromkeys(keywords))
        except TypeError as error:
            raise self.mismatch(f"{expected} ({error})") from None

    def require_in_order(self, names: Sequence[str], keywords: Sequence[str]) -> None:
        self.require(len(names), keywords, f"({', '.join(names)}), by position")

    def mismatch(self, expected: str) -> InputError:
        taken = ", ".join(self.names)
        return InputError(f"the function's parameters are ({taken}); expected {expected}")

    def require_named(self, *names: str) -> None:
        for name in names:
            if name not in self.names:
                raise InputError(f"the domain needs {name}; expected a function that names it")

    def calling(
        self, call: Callable[[Function, CaseView], Any], needs: Callable[[CaseView], dict[str, Any]]
    ) -> Callable[[CaseView], Any]:
        """`needs` gives optional parameters, each with whether the case calls for it."""

        def checked(case: CaseView) -> Any:
            self.require_named(*(name for name, is_needed in needs(case).items() if is_needed))
            return call(self._function, case)

        return checked

    def cache_choices(self) -> dict[str, Any]:
        """The part of a decoder's domain that its optional parameters decide."""
        caches = self.ways("block_table", "right", "paged")
        is_left_too = "left_padded" in self.names and "right" in caches
        choices = {"cache": (*caches, "left") if is_left_too else caches}
        return choices if "num_splits" in self.names else {**choices, "splits": 1}

    def ways(self, name: str, without: str, given: str) -> tuple[str, ...]:
        """The values of a domain key that an optional argument allows."""
        if name not in self.names:
            return (without,)
        is_required = self.names[name].default is inspect.Parameter.empty
        return (given,) if is_required else (without, given)


def preset(call: Callable[[CaseView], Any], domain: Domain, **conventions: str) -> Adapter:
    assumed = Conventions(repeats="budget", **conventions)
    return Adapter(call, Capabilities(domain, domain, assumed, declared=False))
