"""Find a kernel by name."""

import contextlib
import inspect

from sparsecheck.impls.adapter.adapters import Adapter
from sparsecheck.impls.builtin import load_builtin
from sparsecheck.impls.packages import package_presets
from sparsecheck.impls.presets.binding import adapt, bound
from sparsecheck.impls.presets.signatures import Function
from sparsecheck.impls.presets.table import PRESETS
from sparsecheck.recipes.catalogue import BUILT_IN
from sparsecheck.recipes.declarations import loading_kernels
from sparsecheck.recipes.domain import KNOB
from sparsecheck.recipes.kernel import Capabilities, Kernel, KernelRef
from sparsecheck.spec.errors import InputError, UnavailableError, invalid, one_of, require_choice
from sparsecheck.spec.importing import import_source


def load_kernel(ref: KernelRef) -> tuple[Kernel, Capabilities]:
    """The kernel, and its claims after the reference's overrides."""
    if ref.like is not None and ref.like not in PRESETS:
        require_choice("--like", ref.like, [*PRESETS, *package_presets()])
    kernel = load_builtin(ref.name, ref.op) if ref.name in BUILT_IN else _load_named(ref)
    if ref.op not in (None, own := kernel.capabilities.forward.op):
        raise UnavailableError(f"{ref.name} has no {ref.op}, only {own}")
    return kernel, kernel.capabilities.override(ref.domain, ref.conventions)


def _load_named(ref: KernelRef) -> Kernel:
    source, _, attribute = ref.name.rpartition(":")
    if not source or not attribute:
        if preset := package_presets().get(ref.name):
            return preset.adapt(preset.installed_function(), ref.domain)
        known = one_of([*BUILT_IN, *package_presets()], ref.name)
        raise invalid("kernel", ref.name, f"path.py:name, module:name or {known}")
    with loading_kernels():
        module = import_source(source)
    if not hasattr(module, attribute):
        names = [
            name
            for name, value in vars(module).items()
            if isinstance(value, Adapter) or getattr(value, "__module__", "") == module.__name__
        ]
        expected = one_of(names, attribute) if names else "a function that it defines"
        raise invalid(f"the name in {source}", attribute, expected)
    found = getattr(module, attribute)
    if isinstance(found, Adapter):
        if found.mistake:
            raise found.mistake
        return found
    if not callable(found):
        raise invalid(ref.name, found, "a function")
    if ref.like is None:
        raise InputError(
            f"{ref.name} is a plain function; expected one decorated with @sparsecheck.adapter, "
            f"or {_advice_on_presets(found)}"
        )
    if ref.like not in PRESETS:
        return package_presets()[ref.like].adapt(found, ref.domain)
    knobs = [key.removeprefix(KNOB) for key in ref.domain if key.startswith(KNOB)]
    return adapt(PRESETS[ref.like], found, knobs)


def _advice_on_presets(function: Function) -> str:
    """Any preset with as many parameters binds by position, so those are the last resort."""
    by_name = [name for name, preset in package_presets().items() if not preset.mismatch(function)]
    by_position: list[str] = []
    for name, preset in PRESETS.items():
        with contextlib.suppress(InputError):
            bound(preset, function)
            is_named = inspect.isbuiltin(function) or all(
                each in inspect.signature(function).parameters for each in preset.by_position
            )
            (by_name if is_named else by_position).append(name)
    if fitting := by_name or by_position:
        return f"a preset that fits its parameters: --like {' or '.join(fitting)}"
    return "a preset such as --like nsa, though none fits its parameters"
