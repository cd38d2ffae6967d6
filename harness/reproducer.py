"""A script that shows a finding to someone who has never heard of sparsecheck."""

import base64
import io
import textwrap
from typing import Any

import numpy as np

from sparsecheck import script_parts
from sparsecheck.oracle import evaluate
from sparsecheck.properties.pass_rule import expectation
from sparsecheck.properties.trial import Trial
from sparsecheck.properties.wording import describe_recipe
from sparsecheck.spec.build import build_case
from sparsecheck.spec.case import Case
from sparsecheck.spec.kernel import KernelRef
from sparsecheck.spec.tables import tables_of

MAX_ELEMENTS = 300_000  # of q; past that, a script is no use in a bug report


def reproducer(ref: KernelRef, trial: Trial, *, is_adapter: bool) -> str | None:
    """None where only the harness can show the failure, as with its guard bands or strides."""
    recipe, verdict = trial.recipe, trial.verdict
    shows_alone = any(c.failed for c in verdict.comparisons.values()) or verdict.status == "crash"
    if ":" not in ref.name or not shows_alone or recipe.encoding.strided or recipe.copies > 1:
        return None
    elements = sum(recipe.q_lens) * recipe.group * recipe.kv_heads * recipe.head_dim
    if elements > MAX_ELEMENTS or verdict.sampled:
        return None
    case = build_case(recipe)
    archive = io.BytesIO()
    np.savez_compressed(archive, **_arrays(case, trial))
    source, _, name = ref.name.rpartition(":")
    return script_parts.SCRIPT.substitute(
        finding=ascii(f"{trial.symptom}: {describe_recipe(recipe)}"),
        source=ascii(source),
        name=ascii(name),
        dtype=case.dtype,
        launches=verdict.launches,
        sizes=ascii(_sizes(case)),
        data="\n".join(textwrap.wrap(base64.b64encode(archive.getvalue()).decode(), 100)),
        call=script_parts.CALL_ADAPTER
        if is_adapter
        else script_parts.CALL_PRESET[ref.like or "nsa"],
        read=script_parts.READ_ATTENTION if case.operator.attends else script_parts.READ_MAPS,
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
        "cache": case.cache and case.cache.kind,
        "capacity": case.cache.capacity if case.cache else max(case.k_lens),
        "splits": case.cache.splits if case.cache else 1,
    }


def _arrays(case: Case, trial: Trial) -> dict[str, Any]:
    """Everything per token as [B, T, heads, ...], and the rest as the kernel has it."""
    arrays: dict[str, Any] = {"q": case.q, "k": case.k, "v": case.v, "grad_out": case.grad_out}
    for name, ids in (
        ("block_indices", case.selection.indices),
        ("block_counts", case.selection.counts),
    ):
        arrays[name] = None if ids is None else np.asarray(ids, dtype=np.int32)
    as_is: dict[str, Any] = {}
    if trial.result is not None:
        truth = evaluate(case)
        for name in trial.result.tensors:
            expected, budget = expectation(case, name, truth, trial.result)
            parts = {"expected": expected, "budget": np.where(np.isnan(expected), np.inf, budget)}
            for part, array in parts.items():
                if case.operator.attends:
                    arrays[f"{part}_{name}"] = array
                else:
                    as_is |= _by_sequence(case, name, f"{part}_{name}", array)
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
    return batched | as_is


def _by_sequence(case: Case, tensor: str, prefix: str, rows: Any) -> dict[str, Any]:
    """A pooled map as one [heads, rows, blocks] for each sequence."""
    parts = np.split(rows, np.cumsum(case.rows_of(tensor))[:-1])
    size = 1 if tensor == "pool2d" else case.selection.block_size
    return {
        f"{prefix}_{number}": part[..., : -(-len(part) // size)].swapaxes(0, 1)
        for number, part in enumerate(parts)
    }
