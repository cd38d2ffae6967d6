"""A script that shows a finding to someone who has never heard of sparsecheck."""

import base64
import io
import textwrap
from string import Template
from typing import Any

import numpy as np

from sparsecheck.oracle import evaluate
from sparsecheck.properties.pass_rule import expectation
from sparsecheck.properties.trial import Trial
from sparsecheck.properties.wording import describe_recipe
from sparsecheck.spec.build import build_case
from sparsecheck.spec.case import Case
from sparsecheck.spec.kernel import KernelRef

MAX_ELEMENTS = 300_000  # of q; past that, a script is no use in a bug report

# Whatever came from a user enters as a Python literal, never as code or a comment.
_SCRIPT = Template('''\
"""Shows a fault in an attention kernel. Needs numpy, torch and the kernel; exits 1 if it fails.

DATA holds the inputs, the float64 truth, and each element's allowance for rounding.
"""

import base64, importlib, io, pathlib, runpy, sys, types

import numpy as np
import torch

FINDING = $finding
SOURCE, NAME = $source, $name
DTYPE, LAUNCHES = torch.$dtype, $launches
SIZES = $sizes
DATA = """
$data
"""

data = np.load(io.BytesIO(base64.b64decode(DATA)), allow_pickle=False)
device = "cuda" if torch.cuda.is_available() else "cpu"
sys.path[:0] = [str(pathlib.Path(SOURCE).parent), "."]
names = runpy.run_path(SOURCE) if SOURCE.endswith(".py") else vars(importlib.import_module(SOURCE))
kernel = names[NAME]


def load(name, layout):
    if name not in data:
        return None
    tensor = torch.from_numpy(data[name]).to(device)
    if tensor.ndim < 2:
        return tensor if tensor.ndim else int(tensor)
    if layout == "bhtd":
        tensor = tensor.transpose(1, 2)
    return (tensor.flatten(0, 1) if layout == "thd" else tensor).contiguous()


def launch():
    t = types.SimpleNamespace()

    def tensors(layout="bthd"):
        t.layout = layout
        for name in ("q", "k", "v", "grad_out"):
            setattr(t, name, load(name, layout).to(DTYPE) if name in data else None)
        for leaf in (t.q, t.k, t.v):
            leaf.requires_grad_(t.grad_out is not None)
        t.block_indices = load("block_indices", layout)
        t.block_counts = load("block_counts", layout)
        is_packed = SIZES["packed"] or layout == "thd"
        t.cu_seqlens = load("cu_q", layout) if is_packed else None
        t.cu_seqlens_k = load("cu_k", layout) if is_packed else None
        return t

$call
    if not isinstance(got, dict):
        got = dict(zip(("out", "lse"), got if isinstance(got, (tuple, list)) else [got]))
    if "dq" not in got and t.grad_out is not None and got["out"].requires_grad:
        gradients = torch.autograd.grad(got["out"], (t.q, t.k, t.v), t.grad_out)
        got.update(zip(("dq", "dk", "dv"), gradients))
    failed = False
    for name, tensor in got.items():
        if tensor is not None and f"expected_{name}" in data:
            expected, budget = (load(f"{part}_{name}", t.layout) for part in ("expected", "budget"))
            tensor = tensor.detach().double()
            right = ((tensor - expected).abs() <= budget) | (tensor == expected) | budget.isinf()
            if not right.all():
                where = tuple((~right).nonzero()[0].tolist())
                print(f"{name}{list(where)} is {tensor[where]:.6g}; expected {expected[where]:.6g}")
                failed = True
    return failed


print(FINDING)
failures = sum(launch() for _ in range(LAUNCHES))
print(f"{failures} of {LAUNCHES} launches are wrong")
sys.exit(1 if failures else 0)
''')

_CALL_PRESET = """\
    tensors()
    extras = {"block_counts": t.block_counts, "cu_seqlens": t.cu_seqlens, **SIZES["knobs"]}
    if not SIZES["causal"]:
        extras["causal"] = False
    got = kernel(
        q=t.q, k=t.k, v=t.v, block_indices=t.block_indices,
        block_size=SIZES["block_size"], scale=SIZES["scale"],
        **{name: value for name, value in extras.items() if value is not None},
    )"""
_CALL_ADAPTER = """\
    case = types.SimpleNamespace(**SIZES, tensors=tensors, dtype=DTYPE, device=torch.device(device))
    got = kernel.function(case)  # the adapter's own file imports sparsecheck"""


def reproducer(ref: KernelRef, trial: Trial, *, is_adapter: bool) -> str | None:
    """None where only the harness can show the failure, as with its guard bands or strides."""
    recipe, verdict = trial.recipe, trial.verdict
    shows_alone = any(c.failed for c in verdict.comparisons.values()) or verdict.status == "crash"
    if ":" not in ref.name or not shows_alone or recipe.encoding.strided or recipe.copies > 1:
        return None
    case = build_case(recipe)
    if case.q.size > MAX_ELEMENTS:
        return None
    archive = io.BytesIO()
    np.savez_compressed(archive, **_arrays(case, trial))
    source, _, name = ref.name.rpartition(":")
    return _SCRIPT.substitute(
        finding=ascii(f"{trial.symptom}: {describe_recipe(recipe)}"),
        source=ascii(source),
        name=ascii(name),
        dtype=case.dtype,
        launches=verdict.launches,
        sizes=ascii(_sizes(case)),
        data="\n".join(textwrap.wrap(base64.b64encode(archive.getvalue()).decode(), 100)),
        call=_CALL_ADAPTER if is_adapter else _CALL_PRESET,
    )


def _sizes(case: Case) -> dict[str, Any]:
    names = (
        "heads",
        "kv_heads",
        "group",
        "head_dim",
        "value_dim",
        "width",
        "scale",
        "causal",
        "knobs",
    )
    return {name: getattr(case, name) for name in names} | {
        "sequences": len(case.q_lens),
        "q_len": max(case.q_lens),
        "k_len": max(case.k_lens),
        "block_size": case.selection.block_size,
        "packed": case.layout == "packed",
    }


def _arrays(case: Case, trial: Trial) -> dict[str, Any]:
    """Everything per token as [B, T, heads, ...]."""
    arrays: dict[str, Any] = {"q": case.q, "k": case.k, "v": case.v, "grad_out": case.grad_out}
    for name, ids in (
        ("block_indices", case.selection.indices),
        ("block_counts", case.selection.counts),
    ):
        arrays[name] = None if ids is None else np.asarray(ids, dtype=np.int32)
    if trial.result is not None:
        truth = evaluate(case)
        for name in trial.result.tensors:
            expected, budget = expectation(case, name, truth, trial.result)
            arrays[f"expected_{name}"] = expected
            arrays[f"budget_{name}"] = np.where(np.isnan(expected), np.inf, budget)
    batch = len(case.q_lens) if case.layout == "batched" else 1
    batched = {
        name: array.reshape(batch, -1, *array.shape[1:]) if array.ndim else array
        for name, array in arrays.items()
        if array is not None
    }
    for name, lengths in (("cu_q", case.q_lens), ("cu_k", case.k_lens)):
        batched[name] = np.cumsum([0, *lengths], dtype=np.int32)
    return batched
