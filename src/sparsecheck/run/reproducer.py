"""A script that shows a finding to someone who has never heard of sparsecheck."""

import ast
import base64
import io
import textwrap
from importlib import resources
from typing import Any

import numpy as np

from sparsecheck.oracle import evaluate
from sparsecheck.properties.describe import describe_recipe
from sparsecheck.properties.judge.pass_rule import expectation
from sparsecheck.properties.search.trial import Trial
from sparsecheck.recipes.build import build_case
from sparsecheck.recipes.kernel import KernelRef
from sparsecheck.run import script_parts
from sparsecheck.spec.case import Case
from sparsecheck.spec.lay_out import tables_of
from sparsecheck.spec.operators import INPUTS, MAPS, OUTPUTS

MAX_ELEMENTS = 300_000  # of q; past that, a script is no use in a bug report
_VALUES = "q", "k", "v", "grad_out"
_TABLES = "block_indices", "block_counts", "block_mask", "block_table", "cache_seqlens"


def reproducer(ref: KernelRef, trial: Trial, *, is_adapter: bool) -> str | None:
    """None where only the harness can show the failure, as with its guard bands or strides."""
    recipe, verdict = trial.recipe, trial.verdict
    # Indices have many right answers, so a script sees only what follows from them.
    compared = (c for name, c in verdict.comparisons.items() if name != "indices")
    shows_alone = any(c.failed for c in compared) or verdict.status == "crash"
    needs_storage = recipe.encoding.strided or recipe.encoding.reused or recipe.copies > 1
    if ":" not in ref.name or not shows_alone or needs_storage:
        return None
    elements = sum(recipe.q_lens) * recipe.group * recipe.kv_heads * recipe.head_dim
    elements += sum(recipe.q_lens) * sum(recipe.k_lens) * recipe.operator.is_square
    if elements > MAX_ELEMENTS or verdict.sampled:
        return None
    case = build_case(recipe)
    archive = io.BytesIO()
    by_token, as_they_are = _arrays(case, trial)
    np.savez_compressed(archive, **by_token, **as_they_are)
    inputs = dict.fromkeys(_VALUES, True) | dict.fromkeys(_TABLES, False)
    for extra, kind in INPUTS.items():
        is_float = extra in case.extras and case.extras[extra].dtype.kind == "f"
        inputs[extra] = is_float and not kind.is_float32
    gradients = {n: of for n in case.results if (of := OUTPUTS[n].gradient_of)}
    definitions, call = _call(None if is_adapter else ref.like or "nsa")
    source, _, name = ref.name.rpartition(":")
    return script_parts.SCRIPT.substitute(
        finding=ascii(f"{trial.symptom}: {describe_recipe(recipe)}"),
        source=ascii(source),
        name=ascii(name),
        dtype=case.dtype,
        launches=verdict.launches,
        sizes=ascii(_sizes(case)),
        data="\n".join(textwrap.wrap(base64.b64encode(archive.getvalue()).decode(), 100)),
        inputs=ascii(inputs),
        gradients=ascii(gradients),
        as_they_are=ascii([n for n in as_they_are if n not in ("k", "v")]),
        definitions=definitions,
        call=call,
        read=_read(case),
    )


def _call(preset: str | None) -> tuple[str, str]:
    """Functions that the script needs, and the lines that call the kernel."""
    if preset is None:
        return "", script_parts.CALL_ADAPTER
    if preset in script_parts.CALL_PRESET:
        return "", script_parts.CALL_PRESET[preset]
    function = f"call_like_{preset.replace('-', '_').replace('_varlen', '')}"
    # Read, not imported: this process has no use for torch.
    files = resources.files("sparsecheck.impls.presets").iterdir()
    (definition,) = (
        ast.get_source_segment(source, node)
        for source in (file.read_text("utf-8") for file in files if file.name.endswith(".py"))
        for node in ast.parse(source).body
        if isinstance(node, ast.FunctionDef) and node.name == function
    )
    return f"{definition}\n\n", script_parts.CALL_COPIED.substitute(function=function)


def _read(case: Case) -> str:
    names = case.operator.tensors
    if names == MAPS:
        return script_parts.READ_MAPS
    if "top_scores" in names:
        return script_parts.READ_CHOICE
    pair = ("out", "indices") if "indices" in names else names[:2]
    return script_parts.READ_NAMED.substitute(names=ascii(pair))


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
    return (
        {name: getattr(case, name) for name in names}
        | case.options
        | {
            "latent": case.operator.is_latent,
            "sequences": len(case.q_lens),
            "q_len": max(case.q_lens),
            "k_len": max(case.k_lens),
            "block_size": case.selection.block_size,
            "packed": case.layout == "packed",
            "cache": case.cache and case.cache.kind,
            "capacity": case.cache.capacity if case.cache else max(case.k_lens),
            "splits": case.cache.splits if case.cache else 1,
        }
    )


def _arrays(case: Case, trial: Trial) -> tuple[dict[str, Any], dict[str, Any]]:
    """Everything per token as [B, T, heads, ...], and then the rest as the kernel has it."""
    arrays: dict[str, Any] = {"q": case.q, "k": case.k, "v": case.v, "grad_out": case.grad_out}
    for name, ids in (
        ("block_indices", case.selection.indices),
        ("block_counts", case.selection.counts),
    ):
        arrays[name] = None if ids is None else np.asarray(ids, dtype=np.int32)
    as_is: dict[str, Any] = {}
    for name, extra in case.extras.items():
        held = arrays if INPUTS[name].rows == "queries" else as_is
        held[name] = extra.astype(np.int32) if extra.dtype.kind == "i" else extra
    if trial.result is not None:
        truth = evaluate(case)
        for name in trial.result.tensors.keys() - {"indices"}:
            expected, budget = expectation(case, name, truth, trial.result)
            parts = {"expected": expected, "budget": np.where(np.isnan(expected), np.inf, budget)}
            for part, array in parts.items():
                if name in MAPS:
                    as_is |= _by_sequence(case, name, f"{part}_{name}", array)
                elif case.operator.is_square or OUTPUTS[name].rows == "one":
                    as_is[f"{part}_{name}"] = array[:, 0] if case.operator.is_square else array[0]
                else:
                    arrays[f"{part}_{name}"] = array
    if case.cache:
        for name in ("k", "v"):
            as_is[name] = case.cache.holding(arrays.pop(name), case.k_lens, case.past_end)
    for name, table in tables_of(case).items():
        as_is[name] = table if table.dtype == bool else table.astype(np.int32)
    batch = len(case.q_lens) if case.layout == "batched" or case.cache else 1
    batched = {
        name: array.reshape(batch, -1, *array.shape[1:]) if array.ndim else array
        for name, array in arrays.items()
        if array is not None
    }
    for name, lengths in (("cu_q", case.q_lens), ("cu_k", case.k_lens)):
        batched[name] = np.cumsum([0, *lengths], dtype=np.int32)
    return batched, as_is


def _by_sequence(case: Case, tensor: str, prefix: str, rows: Any) -> dict[str, Any]:
    """A pooled map as one [heads, rows, blocks] for each sequence."""
    parts = np.split(rows, np.cumsum(case.rows_of(tensor))[:-1])
    size = 1 if tensor == "pool2d" else case.selection.block_size
    return {
        f"{prefix}_{number}": part[..., : -(-len(part) // size)].swapaxes(0, 1)
        for number, part in enumerate(parts)
    }
