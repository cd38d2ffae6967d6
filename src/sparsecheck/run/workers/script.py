"""Write a script that holds a kernel's finished arguments, with their strides, and the truth.

It runs in the worker, which alone knows the kernel's parameters and its adapter's layout.
"""

import base64
import contextlib
import io
import textwrap
import zlib
from collections.abc import Iterator
from importlib import resources
from typing import Any

import jinja2
import numpy as np
import torch
from torch import Tensor

from sparsecheck.impls.adapter.adapters import Adapter
from sparsecheck.impls.adapter.guards import Guards
from sparsecheck.impls.adapter.maps import by_sequence
from sparsecheck.impls.adapter.operands import arrange
from sparsecheck.impls.adapter.view import CaseView
from sparsecheck.impls.emulation.triton_interpreter import lacks_run_time_ranges
from sparsecheck.impls.packages import package_presets
from sparsecheck.impls.presets.binding import Bound
from sparsecheck.impls.presets.vocabulary import meaning_of, value_of
from sparsecheck.recipes.catalogue import BUILT_IN
from sparsecheck.recipes.kernel import KernelRef
from sparsecheck.run.workers.isolation import ScriptOrder
from sparsecheck.spec.case import Case
from sparsecheck.spec.tensors import MAPS, OUTPUTS


def write_script(
    ref: KernelRef, kernel: Adapter, device: str, case: Case, order: ScriptOrder
) -> str:
    name, call = ref.name, kernel.function
    if name in BUILT_IN:
        name = f"sparsecheck.impls.{BUILT_IN[name].sources[case.op]}"
    is_plain = ref.name in BUILT_IN or not kernel.capabilities.declared  # no adapter has its name
    view = _view(case, "cpu")
    if isinstance(call, Bound) and is_plain:
        inputs, parts = _of_function(call, view)
    else:
        inputs, parts = _of_adapter(view, case, _layout_asked_for(kernel, case, device))
        if name in package_presets():
            name, parts["package_preset"] = package_presets()[name].source, name
        elif is_plain and ref.like in package_presets():
            parts["package_preset"] = ref.like
    inputs |= {name: getattr(view.tensors(view.layout), name) for name in ("grad_out", "grad_lse")}
    expected = dict(_expected(case, order, view.layout))
    torch.save((inputs, expected), archive := io.BytesIO())
    data = base64.b64encode(zlib.compress(archive.getvalue())).decode()

    # Whatever came from a user enters as a Python literal, never as code or a comment.
    environment = jinja2.Environment(trim_blocks=True, keep_trailing_newline=True)
    environment.filters["literal"] = ascii
    text = resources.files(__package__).joinpath("script.py.jinja").read_text("utf-8")
    return environment.from_string(text).render(
        order=order,
        case=case,
        kernel=name.rpartition(":")[::2],
        data="\n".join(textwrap.wrap(data, 100)),
        gradients={n: of for n in case.results if (of := OUTPUTS[n].gradient_of)},
        mends_interpreter=lacks_run_time_ranges(),
        **parts,
    )


def _view(case: Case, device: str, kind: type[CaseView] = CaseView) -> CaseView:
    guards = Guards(torch.device(device), enabled=True)  # the inputs then have their margins
    return kind(case, device, case.problem.dtype, guards, requires_grad=False)


def _of_function(call: Bound, view: CaseView) -> tuple[dict[str, Any], dict[str, Any]]:
    inputs = {}

    def source(name: str) -> str:
        value, meaning = value_of(name, call.preset, view), meaning_of(name, call.preset)
        if not isinstance(value[0] if isinstance(value, tuple) else value, Tensor):
            return ascii(value)
        inputs[meaning] = value
        return f"t.{meaning}"

    arguments = [source(name) for name in call.preset.by_position]
    arguments += [f"{name}={source(name)}" for name in call.keywords(view)]
    return inputs, {"arguments": arguments, "knobs": call.knobs(view), "preset": call.preset}


def _of_adapter(view: CaseView, case: Case, layout: str) -> tuple[dict[str, Any], dict[str, Any]]:
    t = view.tensors(layout)
    is_size = (bool, int, float, str, dict, type(None))
    sizes = {n: size for n, size in vars(view).items() if n[0] != "_" and isinstance(size, is_size)}
    return dict(vars(t)), {"sizes": sizes}


def _layout_asked_for(kernel: Adapter, case: Case, device: str) -> str:
    asked = []

    class Asking(CaseView):
        def tensors(self, layout: str = "bthd") -> Any:
            asked.append(str(layout).lower())
            raise InterruptedError  # before the kernel is launched

    with contextlib.suppress(Exception):  # also its own, which may be the finding
        kernel(_view(case, device, Asking))
    return asked[0] if asked else "bthd"


def _expected(
    case: Case, order: ScriptOrder, layout: str
) -> Iterator[tuple[str, tuple[Tensor, ...]]]:
    """Values and tolerances, shaped as the kernel returns them: a map by sequence."""
    for name, (values, tolerance) in order.expected.items():
        arrays = values, np.where(np.isnan(values), np.inf, tolerance)
        pair = [torch.tensor(array, dtype=torch.float32) for array in arrays]
        if name in MAPS:
            size = 1 if name == "pool2d" else case.problem.block_size
            parts = (by_sequence(each, list(case.problem.rows_of(name)), size) for each in pair)
            yield from ((f"{name}[{n}]", both) for n, both in enumerate(zip(*parts, strict=True)))
        elif shape := case.problem.fixed_shape_of(name):
            yield name, tuple(each.reshape(shape) for each in pair)
        else:
            yield name, tuple(arrange(each, case, layout) for each in pair)
