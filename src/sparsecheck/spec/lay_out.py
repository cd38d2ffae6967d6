"""The arguments of the call that a case stands for. `Case.of` is the inverse."""

import math
from typing import Any

import numpy as np

from sparsecheck.spec.arrays import Flags
from sparsecheck.spec.axes import PARAMETERS
from sparsecheck.spec.case import Case
from sparsecheck.spec.masks import Blocks
from sparsecheck.spec.problem import Inputs

_OF_ALL = "block_size", "head_dim", "value_dim", "group", "kv_heads", "scale", "causal"


def lay_out(case: Case) -> dict[str, Any]:
    """Numbers and numpy arrays, shaped as `PARAMETERS` says. A packed case has no batch axis."""
    parameters, problem, cache = PARAMETERS[case.op], case.problem, case.layout.cache
    known = problem.settings() | problem.inputs() | tables_of(case) | {"dtype": problem.dtype}
    if cache:
        known |= {"left_padded": cache.kind == "left", "num_splits": cache.splits}
    if case.selection and case.has_lists:
        known |= {"block_indices": case.selection.indices, "block_counts": case.selection.counts}
    if case.layout.tokens == "packed":
        known["cu_seqlens"] = np.cumsum([0, *problem.q_lens])
        known["cu_seqlens_k"] = np.cumsum([0, *problem.k_lens])
    arguments = {name: known[name] for name in parameters.names if known.get(name) is not None}
    for name, axes in parameters.tensors.items():
        if not isinstance(array := arguments.get(name), np.ndarray):
            continue
        if cache and axes.startswith("pages"):
            arguments[name] = cache.holding(array, problem.k_lens, case.layout.fill)
        elif case.layout.tokens == "batched" and axes.startswith("B T"):
            lengths = problem.k_lens if "Tk" in axes else problem.q_lens
            arguments[name] = array.reshape(len(lengths), max(lengths), *array.shape[1:])
    return arguments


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
        **dict.fromkeys(inputs.keys() & {"sinks", "scores"}, "normal"),
        **case.drawn,
    }
    return {name: known.get(name) for name in (*_OF_ALL, *case.operator.options)}


def tables_of(case: Case) -> Inputs:
    """Those that the case has, by their names in `Tensors`. Each has a row for each sequence."""
    cache, k_lens = case.layout.cache, case.problem.k_lens
    tables: Inputs = {}
    if case.selection and case.layout.as_mask:
        mask = _block_mask(case, case.selection)
        tables["block_mask"] = mask[:, :, 0] if cache else mask
    if cache:
        tables["cache_seqlens"] = np.array(k_lens)
        if cache.kind == "paged":
            tables["block_table"] = cache.block_table(k_lens)
    return tables


def _block_mask(case: Case, selection: Blocks) -> Flags:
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
