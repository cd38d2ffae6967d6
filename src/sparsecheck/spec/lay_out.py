"""The arguments of the call that a case stands for. `Case.of` is the inverse."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from sparsecheck.spec.arrays import Flags
from sparsecheck.spec.axes import PARAMETERS
from sparsecheck.spec.case import Case

_AS_THEY_ARE = "q", "k", "v", "grad_out", "dtype", "scale", "causal", "value_dim"


def lay_out(case: Case) -> dict[str, Any]:
    """Numbers and numpy arrays, shaped as `PARAMETERS` says. A packed case has no batch axis."""
    parameters, cache, selection = PARAMETERS[case.op], case.cache, case.selection
    known: dict[str, Any] = {
        **case.options,
        **dict.fromkeys(case.operator.inputs),  # in place of any option of the same name
        **{name: getattr(case, name) for name in _AS_THEY_ARE},
        **case.extras,
        **tables_of(case),
        "block_size": selection.block_size,
        "left_padded": cache and cache.kind == "left",
        "num_splits": cache and cache.splits,
    }
    if case.has_lists:
        known |= {"block_indices": selection.indices, "block_counts": selection.counts}
    if case.causal:
        known["lookahead"] = None
    if case.layout == "packed":
        known["cu_seqlens"] = np.cumsum([0, *case.q_lens])
        known["cu_seqlens_k"] = np.cumsum([0, *case.k_lens])
    arguments = {name: known[name] for name in parameters.names if known.get(name) is not None}
    for name, axes in parameters.tensors.items():
        if not isinstance(array := arguments.get(name), np.ndarray):
            continue
        if cache and axes.startswith("pages"):
            arguments[name] = cache.holding(array, case.k_lens, case.past_end)
        elif case.layout == "batched" and axes.startswith("B T"):
            lengths = case.k_lens if "Tk" in axes else case.q_lens
            arguments[name] = array.reshape(len(lengths), max(lengths), *array.shape[1:])
    return arguments


def tables_of(case: Case) -> dict[str, NDArray[Any]]:
    """Those that the case has, by their names in `Tensors`. Each has a row for each sequence."""
    tables: dict[str, NDArray[Any]] = {}
    if not case.has_lists and case.operator.selects != "all":
        tables["block_mask"] = _block_mask(case)[:, :, 0] if case.cache else _block_mask(case)
    if case.cache:
        tables["cache_seqlens"] = np.array(case.k_lens)
        if case.cache.kind == "paged":
            tables["block_table"] = case.cache.block_table(case.k_lens)
    return tables


def _block_mask(case: Case) -> Flags:
    """[sequences, list heads, query tokens or blocks, key blocks], padded to the longest.

    Entries that stand for no token are dead memory: true where that holds junk, and else false.
    """
    size, step = case.selection.block_size, case.query_block
    shape = len(case.q_lens), case.list_heads, -(-max(case.q_lens) // step), case.most_blocks
    mask = np.full(shape, case.past_end != 0)
    for own, span in zip(mask, case.sequences(), strict=True):
        lists = case.selection.indices[span.queries][::step]
        blocks = span.blocks(size)
        own[:, : len(lists), blocks.start : blocks.stop] = False
        rows, heads, slots = np.nonzero((lists >= blocks.start) & (lists < blocks.stop))
        own[heads, rows, lists[rows, heads, slots]] = True
    return mask
