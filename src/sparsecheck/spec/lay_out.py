"""The arguments of the call that a case stands for. `Case.of` is the inverse."""

import math
from typing import Any

import numpy as np

from sparsecheck.spec.arrays import Flags, Floats
from sparsecheck.spec.axes import PARAMETERS, axes_of
from sparsecheck.spec.case import Case
from sparsecheck.spec.features import FEATURES
from sparsecheck.spec.masks import Blocks
from sparsecheck.spec.problem import Inputs
from sparsecheck.spec.span import last_keys

_OF_ALL = "block_size", "head_dim", "value_dim", "group", "kv_heads", "scale", "causal"


def lay_out(case: Case) -> dict[str, Any]:
    """Numbers and numpy arrays, shaped as `PARAMETERS` says. A packed case has no batch axis."""
    parameters, problem, cache = PARAMETERS[case.op], case.problem, case.layout.cache
    known: dict[str, Any] = problem.settings() | problem.inputs() | tables_of(case)
    known["dtype"] = problem.dtype
    known |= {"num_splits": case.layout.splits, "left_padded": cache and cache.kind == "left"}
    if case.selection and case.has_lists:
        known |= {"block_indices": case.selection.indices, "block_counts": case.selection.counts}
    elif case.selection:
        known["query_block"] = case.selection.query_block
    if case.layout.tokens == "packed":
        known["cu_seqlens"] = np.cumsum([0, *problem.q_lens])
        known["cu_seqlens_k"] = None if cache else np.cumsum([0, *problem.k_lens])
    arguments = {name: known[name] for name in parameters.names if known.get(name) is not None}
    for name, axes in axes_of(case.op, arguments).items():
        array, lengths = arguments[name], problem.k_lens if "Tk" in axes else problem.q_lens
        is_batched = case.layout.tokens == "batched" and axes[:2] in (["B", "Tq"], ["B", "Tk"])
        if axes[0] == "pages":
            arguments[name] = in_cache(case, name, array)
        elif is_batched or ("Tq?" in axes and max(lengths) != 1):
            arguments[name] = array.reshape(len(lengths), max(lengths), *array.shape[1:])
    return arguments


def in_cache(case: Case, name: str, by_key: Floats) -> Floats:
    """Where new keys are to go, it is still dead."""
    problem, cache, fill = case.attention, case.layout.cache, case.layout.fill
    assert cache is not None
    if problem.appends and name in ("k", "v"):
        by_key = by_key.copy()
        by_key[last_keys(problem.q_lens, problem.k_lens)] = fill
    return cache.holding(by_key, problem.k_lens, fill)


def keys_of(case: Case) -> dict[str, Any]:
    """Its value of each domain key that an adapter can read. None stands for "none"."""
    problem, inputs = case.problem, case.problem.inputs()
    known = {
        "scale": 1 / math.sqrt(problem.head_dim),
        "causal": False,
        **{
            name: getattr(problem, name) for name in ("block_size", "head_dim", "group", "kv_heads")
        },
        **problem.settings(),
        "value_dim": problem.value_dim or problem.head_dim,
        "rope_dim": problem.head_dim - problem.value_dim or None,
        **{name: inputs[name].shape[2] for name in inputs.keys() & {"columns", "diagonals"}},
        # A user's own values are of no family, and any will do.
        "gates": "raw",
        **dict.fromkeys(("scores", "lses"), "normal"),
        "empty_parts": True,
        **_features_of(case, inputs),
        **case.drawn,
    }
    return {name: known.get(name) for name in (*_OF_ALL, *case.operator.keys)}


def _features_of(case: Case, inputs: Inputs) -> dict[str, Any]:
    """Those whose key is not an argument itself."""
    if not case.operator.attends:
        return {}
    known = {
        key: feature.key_value
        for key, feature in FEATURES.items()
        if not inputs.keys().isdisjoint(feature.tensors)
    }
    fp8, cache, blocks = case.attention.quantized, case.layout.cache, case.selection
    return known | {
        "fp8": fp8 and fp8.kind,
        "page_layout": cache and cache.page_layout,
        "blocks": blocks and ("tiles" if blocks.query_block > 1 else "tokens"),
    }


def tables_of(case: Case) -> Inputs:
    """Those that the case has, by their names in `Tensors`. Each has a row for each sequence."""
    cache, k_lens = case.layout.cache, case.problem.k_lens
    tables: Inputs = {}
    if case.selection and case.layout.as_mask:
        mask = padded_mask(case, case.selection)
        tables["block_mask"] = mask[:, :, 0] if case.operator.is_cached else mask
    if cache:
        tables["cache_seqlens"] = np.subtract(
            k_lens, case.problem.q_lens if case.attention.appends else 0
        )
        if cache.kind == "paged":
            tables["block_table"] = cache.block_table(k_lens)
    return tables


def padded_mask(case: Case, selection: Blocks) -> Flags:
    """[sequences, list heads, query tokens or blocks, key blocks], padded to the longest.

    Entries that stand for no token are dead memory: true where that holds junk, and else false.
    """
    q_lens, step = case.problem.q_lens, selection.query_block
    shape = len(q_lens), selection.indices.shape[1], -(-max(q_lens) // step), case.most_blocks
    mask = np.full(shape, case.layout.fill != 0)
    for own, span in zip(mask, case.problem.sequences(), strict=True):
        lists = selection.indices[span.queries][::step]
        blocks = span.blocks(selection.size)
        own[:, : len(lists), blocks.start : blocks.stop] = False
        rows, heads, slots = np.nonzero((lists >= blocks.start) & (lists < blocks.stop))
        own[heads, rows, lists[rows, heads, slots]] = True
    return mask
