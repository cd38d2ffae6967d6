"""The seam between the search and the kernels that it checks."""

import threading
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from sparsecheck.recipes.catalogue import BUILT_IN, canonical_kernel
from sparsecheck.recipes.domain import Domain, narrow, override, violations
from sparsecheck.recipes.features import CONFLICTS, GRADIENTS
from sparsecheck.recipes.key import words
from sparsecheck.recipes.keys import KEYS
from sparsecheck.recipes.operator_domains import has_key
from sparsecheck.recipes.recipe import Recipe
from sparsecheck.spec.arrays import Floats
from sparsecheck.spec.case import Case
from sparsecheck.spec.conventions import Conventions
from sparsecheck.spec.errors import invalid
from sparsecheck.spec.operators import OPERATORS
from sparsecheck.spec.verdict import Backend, Result, Status

BACKWARD = "backward"


@dataclass(frozen=True)
class KernelRef:
    """A kernel by name, which is how it crosses processes and enters case files."""

    name: str  # built in, "path.py:function" or "module:function"
    like: str | None = None
    domain: dict[str, str] = field(default_factory=dict)  # overrides, as typed
    conventions: dict[str, str] = field(default_factory=dict)
    op: str | None = None  # None is the adapter's or preset's own, or a built-in's first

    def __post_init__(self) -> None:
        object.__setattr__(self, "name", canonical_kernel(self.name))

    @property
    def label(self) -> str:
        return kernel_label(self.name, self.op)


def kernel_label(name: str, op: str | None) -> str:
    """Only a built-in kernel has several operators, and so needs them told apart."""
    has_several = name in BUILT_IN and len(BUILT_IN[name].sources) > 1
    return f"{name} {op}" if has_several and op not in (None, "nsa") else name


def split_backward(domain: Mapping[str, Any]) -> tuple[bool, dict[str, Any], dict[str, Any]]:
    """`backward=false`, the keys that are written `backward.KEY`, and the rest."""
    prefix = f"{BACKWARD}."
    has_backward = words(BACKWARD, "", (False, True)).read_one(domain.get(BACKWARD, True))
    own = {key.removeprefix(prefix): v for key, v in domain.items() if key.startswith(prefix)}
    rest = {key: v for key, v in domain.items() if key != BACKWARD and not key.startswith(prefix)}
    return has_backward, own, rest


@dataclass(frozen=True)
class Capabilities:
    """What a kernel says of itself."""

    forward: Domain
    backward: Domain | None  # None: it gives no gradients
    conventions: Conventions = field(default_factory=Conventions)
    declared: bool = True  # False under a preset, where a refusal is no finding

    def __post_init__(self) -> None:
        if not OPERATORS[self.forward.op].has_gradients:
            object.__setattr__(self, "backward", None)
        if self.backward:
            object.__setattr__(self, "backward", _with_gradients(self.backward))
        if True in self.forward["duplicates"] and self.conventions.duplicates == "undefined":
            expected = "once or twice, since the domain has duplicates"
            raise invalid("the duplicates convention", "undefined", expected)

    def override(self, domain: Mapping[str, Any], conventions: Mapping[str, Any]) -> "Capabilities":
        """In a key where the backward is narrower than the forward, it stays so."""
        has_backward, of_backward, domain = split_backward(domain)
        forward, backward = override(self.forward, domain), None
        if self.backward and has_backward:
            limits = {
                key: self.backward[key]
                for key in domain.keys() & KEYS.keys()
                if self.backward[key] != self.forward[key]
            }
            backward = override(self.backward, domain)
            for narrower in (limits, of_backward):
                backward = backward and narrow(backward, override(Domain(op=forward.op), narrower))
            if of_backward and backward is None:
                raise invalid("the backward's domain", of_backward, "a part of the forward's")
        return Capabilities(
            forward, backward, self.conventions.override(conventions), self.declared
        )

    def violations(self, recipe: Recipe) -> list[str]:
        """The keys in which a recipe lies outside what is claimed."""
        if recipe.grad_values is None:
            return violations(self.forward, recipe)
        return violations(self.backward, recipe) if self.backward else ["grad_values"]


def _with_gradients(domain: Domain) -> Domain | None:
    """Its part in which there can be any."""
    keys = [key for c in CONFLICTS if GRADIENTS in c.tests for key in c.tests if key != GRADIENTS]
    keys = [key for key in keys if has_key(domain.op, key) and domain[key] != ("none",)]
    if not keys:
        return domain
    if any("none" not in domain[key] for key in keys):
        return None
    return override(domain, dict.fromkeys(keys, "none"))


@dataclass(frozen=True)
class Launch:
    """One call of a kernel: a result, or the status that took its place."""

    outcome: Result | Status
    backend: Backend
    detail: str = ""
    compile_seconds: float = 0.0  # the whole of a specialisation's first call, and any start-up


@dataclass(frozen=True)
class Repeats:
    """How often to launch, and how far two launches may differ: by default, not at all."""

    launches: int = 1
    tolerances: dict[str, Floats] = field(default_factory=dict)
    after: Case | None = None  # of the same shapes; it is launched first, in the same tensors


ONCE = Repeats()
RELAUNCHED = threading.Event()  # set by each repeat, since a timeout is for one launch


class Kernel(Protocol):
    @property
    def capabilities(self) -> Capabilities: ...

    def run(self, case: Case, device: str, repeats: Repeats = ONCE) -> Result: ...


class Runner(Protocol):
    """Launches one kernel on one device, and turns whatever goes wrong into a status."""

    @property
    def capabilities(self) -> Capabilities: ...

    @property
    def device(self) -> str: ...

    def launch(
        self, case: Case, specialisation: Hashable = None, repeats: Repeats = ONCE
    ) -> Launch:
        """The first launch with each specialisation is given time to compile."""
