"""The kernels that have a short name. Each is imported only when it is asked for."""

import importlib
from dataclasses import dataclass
from typing import Any

from sparsecheck.impls.adapter.adapters import Adapter
from sparsecheck.impls.presets.binding import Bound
from sparsecheck.impls.presets.signatures import OURS, Function
from sparsecheck.impls.presets.tuning import Tuning
from sparsecheck.oracle import evaluate
from sparsecheck.recipes.catalogue import (
    BUILT_IN,
    OUR_DOMAINS,
    OUR_KNOB,
    OUR_MODS,
    TUNED_OPS,
    our_conventions,
)
from sparsecheck.recipes.domain import override
from sparsecheck.recipes.kernel import ONCE, Capabilities, Kernel, Repeats
from sparsecheck.spec.case import Case
from sparsecheck.spec.errors import UnavailableError, require_choice
from sparsecheck.spec.verdict import Result

_BY_PAIR = "torch", "oracle"  # too large or too slow at a real size, so they state their lengths


@dataclass(frozen=True)
class Oracle:
    capabilities: Capabilities

    def run(self, case: Case, device: str, repeats: Repeats = ONCE) -> Result:
        return Result(evaluate(case).values)


def load_builtin(name: str, op: str | None) -> Kernel:
    sources, package, _ = BUILT_IN[name]
    op = op or next(iter(sources))
    if op not in sources:
        raise UnavailableError(f"{name} has no {op}, only {', '.join(sources)}")
    try:
        importlib.import_module(package)
    except UnavailableError:
        raise
    except Exception as error:
        is_absent = isinstance(error, ModuleNotFoundError) and error.name == package
        reason = "is not installed" if is_absent else f"does not import: {error!r}"
        raise UnavailableError(f"{package} {reason}") from error
    module, _, attribute = sources[op].partition(":")
    found = getattr(importlib.import_module(f"{__package__}.{module}"), attribute)
    if isinstance(found, Adapter):
        return found
    domain = OUR_DOMAINS[op]
    if op == "attention":
        domain = override(domain, OUR_MODS)
    if name in _BY_PAIR:
        domain = override(domain, {"length": domain["length"]})
    capabilities = Capabilities(domain, domain, our_conventions(op))
    if found is Oracle:
        return Oracle(capabilities)
    if attribute.endswith("_attention"):  # it serves any operator that is one softmax
        return Adapter(Bound(OURS["attention"], found, as_keywords=_no_knobs), capabilities)
    is_tuned = package in ("triton", "tilelang") and op in TUNED_OPS
    return adapt_ours(found, capabilities, simulates=name.endswith("-simulate"), is_tuned=is_tuned)


def adapt_ours(
    function: Function,
    capabilities: Capabilities,
    *,
    simulates: bool = False,
    is_tuned: bool = False,
) -> Adapter:
    """A function with our signature for the kernel's operator."""
    preset = OURS[capabilities.forward.op]._replace(repeats_kv=simulates)
    if simulates:  # dense tiles give an unselected block a weight of 0, which does not stop its NaN
        capabilities = capabilities.override({"dead_memory": "plain,junk"}, {})
    keywords = _tuning if is_tuned else _no_knobs
    return Adapter(Bound(preset, function, as_keywords=keywords), capabilities)


def _no_knobs(knobs: dict[str, Any]) -> dict[str, Any]:
    return {}


def _tuning(knobs: dict[str, Any]) -> dict[str, Any]:
    """A case may come from another kernel, whose own knobs mean nothing here."""
    ours = {n.removeprefix(OUR_KNOB): x for n, x in knobs.items() if n.startswith(OUR_KNOB)}
    for name in ours:
        require_choice(f"a knob's name after {OUR_KNOB}", name, Tuning._fields)
    return {"tuning": ours} if ours else {}
