"""A preset for one function of a public package: where it lies, its domain, and how to call it."""

import functools
import importlib
import importlib.metadata
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from sparsecheck.impls.adapter.adapters import Adapter, declare
from sparsecheck.impls.adapter.view import CaseView
from sparsecheck.impls.presets.signatures import Function as Function
from sparsecheck.recipes.domain import Domain
from sparsecheck.recipes.kernel import Capabilities
from sparsecheck.recipes.key import format_options
from sparsecheck.recipes.keys import KEYS
from sparsecheck.spec.conventions import Conventions
from sparsecheck.spec.errors import InputError, UnavailableError, invalid
from sparsecheck.spec.features import FEATURES
from sparsecheck.spec.places import call_the_kernel

Call = Callable[[Function, CaseView], Any]  # it passes every argument by name
_TOLD = "causal", "layout", "cache", "counts", "blocks_as", "scale"  # through its arguments


class Package(NamedTuple):
    distribution: str
    releases: tuple[str, ...]  # that its presets were read against and run on

    @property
    def tried(self) -> str:
        return f"the preset was tried on {self.distribution} {', '.join(self.releases)}"

    def installed_release(self) -> str:
        found = importlib.metadata.distributions(name=self.distribution)
        return next((distribution.version for distribution in found), "not installed")


@dataclass(frozen=True)
class PackagePreset:
    package: Package
    source: str  # "module:name"
    parameters: tuple[str, ...]  # those that every call passes
    capabilities: Capabilities
    call: Call

    @property
    def summary(self) -> str:
        return (self.call.__doc__ or "").partition("\n")[0]

    def installed_function(self) -> Function:
        module, _, name = self.source.partition(":")
        try:
            function: Function = getattr(importlib.import_module(module), name)
        except Exception as error:
            raise UnavailableError(
                f"{self.source} does not import: {error!r}; {self.package.tried}"
            ) from error
        return function

    def mismatch(self, function: Function, names: tuple[str, ...] | None = None) -> str:
        """Why the function cannot be called with these names, or else nothing."""
        if inspect.isbuiltin(function):  # it has no signature to read
            return ""
        try:
            bind_by_name(function, dict.fromkeys(names or self.parameters))
        except TypeError as error:
            return str(error)
        return ""

    def adapt(self, function: Function, overrides: Mapping[str, Any] = {}) -> Adapter:
        """`overrides` are the user's changes to the domain."""

        def require_signature(*names: str) -> None:
            if mismatch := self.mismatch(function, names):
                tried = self.package.tried
                raise InputError(f"the signature is not {self.source}'s: {mismatch}; {tried}")

        @functools.wraps(function, updated=())
        def by_name(**arguments: Any) -> Any:
            require_signature(*arguments)
            return call_the_kernel(function, **arguments)

        require_signature()
        self._require_passed(self.capabilities.override(overrides, {}).forward)
        return Adapter(functools.partial(self.call, by_name), self.capabilities)

    def _require_passed(self, wanted: Domain) -> None:
        """A function that is not told of a feature would be blamed for lacking it."""
        own = self.capabilities.forward
        for key in filter(own.has, (*FEATURES, *_TOLD)):
            takes_any = KEYS[key].has_sizes and own[key] != KEYS[key].default[:1]
            if not takes_any and not set(wanted[key]) <= set(own[key]):
                expected = f"some of {format_options(own[key])}, as this preset passes no other"
                raise invalid(key, format_options(wanted[key]), expected)


def bind_by_name(function: Function, arguments: Mapping[str, Any]) -> inspect.BoundArguments:
    """An unknown name is reported before a missing one, so a renamed one is named as we know it."""
    signature = inspect.signature(function)
    signature.bind_partial(**arguments)
    return signature.bind(**arguments)


def package_preset(
    package: Package,
    source: str,
    parameters: str,
    domain: Domain,
    *,
    backward: Domain | bool = False,
    **conventions: Any,
) -> Callable[[Call], PackagePreset]:
    """`parameters` has the names that every call passes, with spaces between them."""
    assumed = Conventions(repeats="budget", **conventions)  # none promises equal bits
    capabilities = replace(declare(domain, backward, assumed), declared=False)
    return lambda call: PackagePreset(
        package, source, tuple(parameters.split()), capabilities, call
    )
