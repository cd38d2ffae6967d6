"""A preset and a function make an adapter, whose domain follows the keywords that it names."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from sparsecheck.impls.adapter.adapters import Adapter
from sparsecheck.impls.adapter.view import CaseView
from sparsecheck.impls.presets.signatures import Function
from sparsecheck.impls.presets.table import Keyword, Preset
from sparsecheck.impls.presets.vocabulary import is_needed, meaning_of, value_of
from sparsecheck.recipes.domain import Domain
from sparsecheck.recipes.kernel import Capabilities
from sparsecheck.recipes.key import format_options
from sparsecheck.spec.conventions import Conventions
from sparsecheck.spec.errors import InputError
from sparsecheck.spec.operators import OPERATORS
from sparsecheck.spec.places import call_the_kernel

_NEED_NO_ARGUMENT = "filled", "page_layout", "grad_lse"


@dataclass(frozen=True)
class Bound:
    preset: Preset
    function: Function
    # The optional keywords that it names, each with whether it has no default.
    named: Mapping[str, bool] = field(default_factory=dict)
    as_keywords: Callable[[dict[str, Any]], dict[str, Any]] = dict  # of a case's knobs

    def knobs(self, case: CaseView) -> dict[str, Any]:
        return self.as_keywords(case.knobs)

    def keywords(self, case: CaseView) -> list[str]:
        passes = {*self.preset.passes, *_NEED_NO_ARGUMENT}.union(
            *(k.adds for k in self.preset.optional)
        )
        for key in OPERATORS[case.op].features:
            if key not in passes and getattr(case, key) is not None:
                raise InputError(f"the domain has {key}; expected none, as this preset passes none")
        passed = list(self.preset.by_name)
        for keyword in self.preset.optional:
            names = [name for name in keyword.names if name in self.named]
            is_due = is_needed(keyword.names[0], self.preset, case)
            if is_due and not names and not self._passes_otherwise(keyword):
                needed = keyword.names[0]
                raise InputError(f"the domain needs {needed}; expected a function that names it")
            passed += [n for n in names if is_due or keyword.is_always_passed or self.named[n]]
        return passed

    def _passes_otherwise(self, keyword: Keyword) -> bool:
        meaning = meaning_of(keyword.names[0], self.preset)
        return any(meaning_of(name, self.preset) == meaning for name in self.named)

    def __call__(self, case: CaseView) -> Any:
        preset = self.preset
        args = [value_of(name, preset, case) for name in preset.by_position]
        kwargs = {name: value_of(name, preset, case) for name in self.keywords(case)}
        got = call_the_kernel(self.function, *args, **kwargs, **self.knobs(case))
        if preset.has_lse_by_head and isinstance(got, tuple | list):
            return got[0], None if got[1] is None else got[1].transpose(-1, -2)
        return got


def bound(preset: Preset, function: Function, knobs: Sequence[str] = ()) -> Bound:
    optional = [name for keyword in preset.optional for name in keyword.names]
    if inspect.isbuiltin(function):  # such as PyTorch's own; it has no signature to read
        return Bound(preset, function, dict.fromkeys(optional, False))
    signature = inspect.signature(function)
    parameters = signature.parameters
    for other, marks in preset.lookalikes.items():
        if all(name in parameters for name in marks):
            raise InputError(
                f"the function has {' and '.join(marks)}, like one that lays out its "
                f"tensors otherwise; expected --like {other}"
            )
    named = {
        n: parameters[n].default is inspect.Parameter.empty for n in optional if n in parameters
    }
    own = _in_the_order_of(signature, preset)
    try:
        signature.bind(*own.by_position, **dict.fromkeys((*own.by_name, *named, *knobs)))
    except TypeError as error:
        taken = ", ".join(parameters)
        raise InputError(
            f"the function's parameters are ({taken}); expected {_described(preset)} ({error})"
        ) from None
    return Bound(own, function, named)


def _in_the_order_of(signature: inspect.Signature, preset: Preset) -> Preset:
    """A parameter with the name of an argument gets it. The others get the rest, in order."""
    named = [name for name in preset.by_position if name in signature.parameters]
    unnamed = [name for name in preset.by_position if name not in named]
    leading = []
    for name, parameter in signature.parameters.items():
        if parameter.kind > parameter.POSITIONAL_OR_KEYWORD or not (name in named or unnamed):
            break
        leading.append(name if name in named else unnamed.pop(0))
    later = (name for name in named if name not in leading)
    return preset._replace(by_position=(*leading, *unnamed), by_name=(*later, *preset.by_name))


def adapt(preset: Preset, function: Function, knobs: Sequence[str] = ()) -> Adapter:
    call, choices = bound(preset, function, knobs), dict[str, Any](preset.domain)
    for keyword in preset.optional:
        if is_required := [call.named[name] for name in keyword.names if name in call.named]:
            _widen(choices, preset.op, keyword, is_all=keyword.is_never_none and any(is_required))
    for key in (key for key, values in choices.items() if not values):
        names = (keyword.names[0] for keyword in preset.optional if key in keyword.adds)
        raise InputError(f"the function names no {' or '.join(names)}; expected one of them")
    domain = Domain(op=preset.op, **choices)
    assumed = Conventions(repeats="budget").override(preset.conventions)
    return Adapter(call, Capabilities(domain, domain, assumed, declared=False))


def _widen(choices: dict[str, Any], op: str, keyword: Keyword, *, is_all: bool) -> None:
    for key, values in keyword.adds.items():
        if values is None:
            del choices[key]
        else:
            before = choices.get(key, format_options(Domain(op=op)[key][:1]))
            choices[key] = values if is_all else f"{before},{values}"


def _described(preset: Preset) -> str:
    positions, names = ", ".join(preset.by_position), ", ".join(preset.by_name)
    if not (positions and names):
        return f"({positions}), by position" if positions else f"the keywords {names}"
    return f"({positions}), then the keywords {names}"
