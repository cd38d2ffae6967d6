"""Each operator's arguments, with the named axes of its tensors.

B is the batch, which with `cu_seqlens` is 1 or absent. An axis named 1 may be absent too. N counts
sequences. A mask may have more rows and blocks than the longest sequence needs.
"""

import numbers
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from sparsecheck.spec.arrays import copy_integers, dtype_name, float_dtype_name
from sparsecheck.spec.errors import invalid
from sparsecheck.spec.span import Lengths


class Parameters(NamedTuple):
    tensors: dict[str, str]  # the first has the case's dtype
    required: tuple[str, ...] = ()  # this and `optional` name all but those tensors
    optional: tuple[str, ...] = ()

    @property
    def names(self) -> tuple[str, ...]:
        return *self.tensors, *self.required, *self.optional, "dtype"


_QK = {"q": "B Tq Hq D", "k": "B Tk Hkv D"}
_QKV = _QK | {"v": "B Tk Hkv Dv"}
_GRAD = {"grad_out": "B Tq Hq Dv"}
_LISTS = {"block_indices": "B Tq Hkv S", "block_counts": "B Tq Hkv"}
_CACHED = {"q": "N 1 Hq D", "k": "pages page_size Hkv D"}
_PAGES = {"cache_seqlens": "N", "block_table": "N P"}
_RANGES = {"starts": "Tq", "ends": "Tq"}
_VARLEN = "scale", "cu_seqlens", "cu_seqlens_k"
_PREFILL = *_VARLEN, "causal"
_DECODING = "scale", "left_padded", "num_splits"

PARAMETERS = {
    "nsa": Parameters(_QKV | _GRAD | _LISTS, ("block_size",), _PREFILL),
    "mask1d": Parameters(
        _QKV | _GRAD | {"block_mask": "N Hkv rows blocks"}, ("block_size",), _PREFILL
    ),
    "mask2d": Parameters(
        _QKV | _GRAD | {"block_mask": "N Hq rows blocks"}, ("block_size",), _PREFILL
    ),
    "decode": Parameters(
        _CACHED
        | {"v": "pages page_size Hkv Dv"}
        | _PAGES
        | {"block_indices": "N 1 Hkv S", "block_mask": "N Hkv blocks"},
        ("block_size",),
        _DECODING,
    ),
    "pooling": Parameters(_QK, ("block_size",), ("scale", "cu_seqlens")),
    "nsa-full": Parameters(
        _QKV | _GRAD | dict.fromkeys(("g_cmp", "g_slc", "g_swa"), "B Tq Hq"),
        ("block_size", "top_k"),
        (*_VARLEN, "window"),
    ),
    "dense": Parameters(_QKV | _GRAD | {"sinks": "Hq"}, (), (*_PREFILL, "window", "lookahead")),
    "sparse-mla": Parameters(_QK | _GRAD | _LISTS, ("value_dim",), _PREFILL),
    "mla-decode": Parameters(_CACHED | _PAGES, ("value_dim",), _DECODING),
    "vertical-slash": Parameters(
        _QKV | {"columns": "B Hq columns", "diagonals": "B Hq diagonals"},
        ("block_size",),
        ("scale",),
    ),
    "indexer": Parameters(
        {"q": "Tq Hq D", "k": "Tk 1 D", "k_scale": "Tk", "weights": "Tq Hq"} | _RANGES
    ),
    "topk": Parameters({"scores": "Tq Tk"} | _RANGES, ("top_k",)),
}
INTEGERS = {*_LISTS, *_PAGES, *_RANGES, "columns", "diagonals"}
_NEVER_EMPTY = "Hq", "Hkv", "D", "Dv", "page_size", "columns", "diagonals"


class Shapes(NamedTuple):
    sizes: dict[str, int]  # of the named axes
    q_lens: Lengths
    k_lens: Lengths


def read_shapes(op: str, given: Mapping[str, Any]) -> Shapes:
    """Check that the given tensors fit together. None of them is copied."""
    table, sizes = PARAMETERS[op].tensors, {"1": 1}
    if "value_dim" in given:
        sizes["Dv"] = given["value_dim"]
    offsets = _offsets(given)
    if offsets:
        sizes["N"] = len(offsets[0]) - 1
    renamed = {"B": "1"} if offsets else {}
    if "block_table" not in given:
        renamed |= {"pages": "N", "page_size": "capacity"}
    for name, axes in table.items():
        if name in given and (name != "block_counts" or is_tensor(given[name])):
            _check_dtype(name, given)
            _bind(name, given[name], [renamed.get(axis, axis) for axis in axes.split()], sizes)
            if "B" in sizes:
                sizes.setdefault("N", sizes["B"])
    if sizes.get("Hq", 1) % sizes.get("Hkv", 1):
        raise invalid("q's head count", sizes["Hq"], f"a multiple of k's {sizes['Hkv']} heads")

    if "cache_seqlens" in table:
        return Shapes(sizes, (1,) * sizes["N"], _cached_lengths(given["cache_seqlens"], sizes))
    if not offsets:
        return Shapes(sizes, *((sizes[axis],) * sizes.get("B", 1) for axis in ("Tq", "Tk")))
    return Shapes(
        sizes, _lengths(offsets[0], sizes["Tq"], "q"), _lengths(offsets[1], sizes["Tk"], "k")
    )


def is_tensor(value: Any) -> bool:
    return hasattr(value, "shape") and not isinstance(value, numbers.Number)


def _check_dtype(name: str, given: Mapping[str, Any]) -> None:
    dtype = dtype_name(name, given[name])
    if name in ("k", "v") and dtype != dtype_name("q", given["q"]):
        raise invalid(f"{name}.dtype", dtype, f"q's dtype, {dtype_name('q', given['q'])}")
    if name == "block_mask":
        if dtype != "bool" and "int" not in dtype:  # a float mask may be additive
            raise invalid("block_mask.dtype", dtype, "bool or an integer type")
    elif name not in INTEGERS:
        float_dtype_name(name, given[name])
    elif "int" not in dtype:
        raise invalid(f"{name}.dtype", dtype, "an integer type")


def _bind(name: str, tensor: Any, axes: list[str], sizes: dict[str, int]) -> None:
    """An axis takes its size from the first tensor that has it."""
    shape = tuple(tensor.shape)
    present = [axis for axis in axes if axis != "1" or len(shape) >= len(axes)]
    if len(shape) != len(present) or any(
        sizes.get(axis, size) != size for axis, size in zip(present, shape, strict=True)
    ):
        expected = ", ".join(str(sizes.get(axis, axis)) for axis in axes)
        raise invalid(f"{name}.shape", shape, f"({expected})")
    sizes.update(zip(present, shape, strict=True))
    for axis in _NEVER_EMPTY:
        if sizes.get(axis) == 0:
            raise invalid(f"{name}.shape", shape, f"({', '.join(axes)}) with {axis} above 0")


def _offsets(given: Mapping[str, Any]) -> list[Any]:
    """Those of the queries and of the keys, or none. `cu_seqlens` may be such a pair itself."""
    if "cu_seqlens" not in given:
        if "cu_seqlens_k" in given:
            raise invalid("cu_seqlens", None, "offsets, since cu_seqlens_k is given")
        return []
    first = given["cu_seqlens"]
    is_pair = isinstance(first, tuple | list) and len(first) == 2
    is_pair = is_pair and not isinstance(first[0], numbers.Number)
    pair = first if is_pair else (first, given.get("cu_seqlens_k", first))
    q_bounds, k_bounds = (np.atleast_1d(copy_integers("cu_seqlens", each)) for each in pair)
    if len(q_bounds) != len(k_bounds):
        expected = f"as many as for q, {len(q_bounds) - 1}"
        raise invalid("the number of sequences in cu_seqlens for k", len(k_bounds) - 1, expected)
    return [q_bounds, k_bounds]


def _lengths(bounds: Any, tokens: int, owner: str) -> Lengths:
    is_list = bounds.ndim == 1 and len(bounds) >= 2
    if not is_list or bounds[0] != 0 or bounds[-1] != tokens or (np.diff(bounds) < 0).any():
        expected = f"offsets that rise from 0 to {owner}'s {tokens} tokens"
        raise invalid("cu_seqlens", bounds.tolist(), expected)
    return tuple(np.diff(bounds).tolist())


def _cached_lengths(cache_seqlens: Any, sizes: dict[str, int]) -> Lengths:
    if "P" in sizes:
        sizes["capacity"] = sizes["P"] * sizes["page_size"]
    lengths = copy_integers("cache_seqlens", cache_seqlens).tolist()
    if not lengths or not all(0 <= length <= sizes["capacity"] for length in lengths):
        expected = f"lengths from 0 to the cache's capacity, {sizes['capacity']}"
        raise invalid("cache_seqlens", lengths, expected)
    return tuple(lengths)
