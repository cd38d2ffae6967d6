"""Find a kernel by name."""

from sparsecheck.impls.adapter.adapters import Adapter
from sparsecheck.impls.builtin import load_builtin
from sparsecheck.impls.presets.binding import adapt
from sparsecheck.impls.presets.table import PRESETS
from sparsecheck.recipes.catalogue import BUILT_IN
from sparsecheck.recipes.declarations import loading_kernels
from sparsecheck.recipes.domain import KNOB
from sparsecheck.recipes.kernel import Capabilities, Kernel, KernelRef
from sparsecheck.spec.errors import InputError, UnavailableError, invalid, one_of, require_choice
from sparsecheck.spec.importing import import_source


def load_kernel(ref: KernelRef) -> tuple[Kernel, Capabilities]:
    """The kernel, and its claims after the reference's overrides."""
    if ref.like is not None:
        require_choice("--like", ref.like, PRESETS)
    kernel = load_builtin(ref.name, ref.op) if ref.name in BUILT_IN else _load_named(ref)
    if ref.op not in (None, own := kernel.capabilities.forward.op):
        raise UnavailableError(f"{ref.name} has no {ref.op}, only {own}")
    return kernel, kernel.capabilities.override(ref.domain, ref.conventions)


def _load_named(ref: KernelRef) -> Kernel:
    source, _, attribute = ref.name.rpartition(":")
    if not source or not attribute:
        raise invalid(
            "kernel", ref.name, f"path.py:name, module:name or {one_of(BUILT_IN, ref.name)}"
        )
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
            f"or a preset such as --like nsa"
        )
    knobs = [key.removeprefix(KNOB) for key in ref.domain if key.startswith(KNOB)]
    return adapt(PRESETS[ref.like], found, knobs)
