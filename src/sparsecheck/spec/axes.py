"""Each operator's arguments, with the named axes of its tensors.

B is the batch, which with `cu_seqlens` is 1 or absent. An axis named 1 may be absent too, as may
one marked "?". N counts sequences, and `longest` the most keys of one.
 A mask may have more rows and blocks than the longest sequence needs.
"""

import numbers
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from sparsecheck.spec.arrays import copy_integers, dtype_name, float_dtype_name
from sparsecheck.spec.errors import invalid
from sparsecheck.spec.features import FEATURES
from sparsecheck.spec.operators import OPERATORS
from sparsecheck.spec.quantized import FP8
from sparsecheck.spec.span import Lengths


class Parameters(NamedTuple):
    tensors: dict[str, str]  # the first has the case's dtype
    required: tuple[str, ...] = ()  # this and `optional` name all but those tensors
    optional: tuple[str, ...] = ()

    def having(self, op: str) -> "Parameters":
        """With the arguments of the operator's features."""
        features = [FEATURES[key] for key in OPERATORS[op].features]
        rows = " ".join(self.tensors["q"].split()[:2]) if features else ""
        tensors = {n: a.replace("B Tq", rows) for f in features for n, a in f.tensors.items()}
        tensors.pop("v_scale" if OPERATORS[op].is_latent else "k_rope", None)
        settings = (name for feature in features for name in feature.settings)
        optional = tuple(dict.fromkeys((*self.optional, *settings)))
        return Parameters(self.tensors | tensors, self.required, optional)

    @property
    def names(self) -> tuple[str, ...]:
        return *self.tensors, *self.required, *self.optional, "dtype"


_QK = {"q": "B Tq Hq D", "k": "B Tk Hkv D"}
_QKV = _QK | {"v": "B Tk Hkv Dv"}
_GRAD = {"grad_out": "B Tq Hq Dv"}
_LISTS = {"block_indices": "B Tq Hkv S", "block_counts": "B Tq Hkv"}
_PAGES = {"cache_seqlens": "N", "block_table": "N P"}
_RANGES = {"starts": "Tq", "ends": "Tq"}
_VARLEN = "scale", "cu_seqlens", "cu_seqlens_k"
_PREFILL = *_VARLEN, "causal"
_DECODING = "scale", "left_padded", "num_splits"

_OWN = {
    "nsa": Parameters(_QKV | _GRAD | _LISTS, ("block_size",), _PREFILL),
    "mask1d": Parameters(
        _QKV | _GRAD | {"block_mask": "N Hkv rows blocks"}, ("block_size",), _PREFILL
    ),
    "mask2d": Parameters(
        _QKV | _GRAD | {"block_mask": "N Hq rows blocks"}, ("block_size",), _PREFILL
    ),
    "decode": Parameters(
        _QKV
        | {"q": "N 1 Hq D"}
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
    "mla-decode": Parameters(_QK | {"q": "N Tq? Hq D"} | _PAGES, ("value_dim",), _DECODING),
    "vertical-slash": Parameters(
        _QKV | {"columns": "B Hq columns", "diagonals": "B Hq diagonals"},
        ("block_size",),
        ("scale",),
    ),
    "indexer": Parameters(
        {"q": "Tq Hq D", "k": "Tk 1 D", "k_scale": "Tk", "weights": "Tq Hq"} | _RANGES
    ),
    "topk": Parameters({"scores": "Tq Tk"} | _RANGES, ("top_k",)),
    "attention": Parameters(
        _QKV
        | _GRAD
        | _PAGES
        | {"block_indices": "B Tq H S", "block_counts": "B Tq H", "block_mask": "N H rows blocks"},
        (),
        (*_PREFILL, "left_padded", "num_splits", "block_size", "query_block"),
    ),
    "dsa": Parameters(
        {"q": "B Tq Hq D", "k": "B Tk Hkv D"}
        | {"index_q": "B Tq Hi Di", "index_k": "B Tk Hkv Di", "index_weights": "B Tq Hi"},
        ("value_dim", "top_k"),
        _VARLEN,
    ),
    "merge": Parameters(
        {"partial_out": "B Tq Hq parts Dv", "partial_lse": "B Tq Hq parts"}, (), ("cu_seqlens",)
    ),
}
PARAMETERS = {op: _OWN[op].having(op) for op in OPERATORS}
INTEGERS = {*_LISTS, *_PAGES, *_RANGES, "columns", "diagonals", "block_lengths"}
FLAGS = {"block_mask", "tree_mask", "key_mask"}
SCALES = "k_scale", "v_scale"
_NEVER_EMPTY = "Hq", "Hkv", "D", "Dv", "page_size", "columns", "diagonals", "parts", "Hi", "Di"


class Shapes(NamedTuple):
    sizes: dict[str, int]  # of the named axes
    q_lens: Lengths
    k_lens: Lengths


def axes_of(op: str, given: Mapping[str, Any]) -> dict[str, list[str]]:
    """Of those arguments that are tensors."""
    table = {}
    for name, text in PARAMETERS[op].tensors.items():
        if name not in given or (name == "block_counts" and not is_tensor(given[name])):
            continue
        if "cache_seqlens" in given:
            text = text.replace("B Tk", "pages page_size")
        if name in SCALES and OPERATORS[op].attends and len(getattr(given[name], "shape", ())) < 2:
            text = f"{name}_heads?"
        table[name] = text.split()
    if "k_rope" in given:
        table["k"][-1] = "Dv"
    return table


def is_in_fp8(op: str, given: Mapping[str, Any]) -> bool:
    is_said = "kv_dtype" in given or ("k" in given and dtype_name("k", given["k"]) == FP8)
    return is_said and OPERATORS[op].attends


def read_shapes(op: str, given: Mapping[str, Any]) -> Shapes:
    """Check that the given tensors fit together. None of them is copied."""
    sizes = {"1": 1}
    if "value_dim" in given:
        sizes["Dv"] = given["value_dim"]
    offsets = _offsets(given)
    if offsets:
        sizes["N"] = len(offsets[0]) - 1
    renamed = {"B": "1"} if offsets else {}
    if "block_table" not in given:
        renamed |= {"pages": "N", "page_size": "capacity"}
    for name, axes in axes_of(op, given).items():
        _check_dtype(op, name, given)
        _bind(name, given[name], [renamed.get(axis, axis) for axis in axes], sizes)
        if "B" in sizes:
            sizes.setdefault("N", sizes["B"])
    if sizes.get("Hq", 1) % sizes.get("Hkv", 1):
        raise invalid("q's head count", sizes["Hq"], f"a multiple of k's {sizes['Hkv']} heads")

    def lengths(side: int, axis: str, owner: str) -> Lengths:
        if offsets:
            return _lengths(offsets[side], sizes[axis], owner)
        return (sizes.get(axis, 1),) * sizes.get("N", 1)

    q_lens = lengths(0, "Tq", "q")
    if "cache_seqlens" not in given:
        return Shapes(sizes, q_lens, lengths(1, "Tk", "k") if "Tk" in sizes else q_lens)
    new = np.multiply(q_lens, "k_new" in given)
    return Shapes(sizes, q_lens, _cached_lengths(given["cache_seqlens"], new, sizes))


def is_tensor(value: Any) -> bool:
    return hasattr(value, "shape") and not isinstance(value, numbers.Number)


def _check_dtype(op: str, name: str, given: Mapping[str, Any]) -> None:
    dtype = dtype_name(name, given[name])
    like = {"k": "q", "v": "k", "k_new": "k", "v_new": "k", "k_rope": "q"}.get(name)
    if (
        like
        and dtype != dtype_name(like, given[like])
        and not (name == "k" and is_in_fp8(op, given))
    ):
        owner = like if is_in_fp8(op, given) else "q"
        raise invalid(f"{name}.dtype", dtype, f"{owner}'s dtype, {dtype_name(like, given[like])}")
    if name in FLAGS:
        if dtype != "bool" and "int" not in dtype:  # a float mask may be additive
            raise invalid(f"{name}.dtype", dtype, "bool or an integer type")
    elif name not in INTEGERS:
        float_dtype_name(name, given[name])
    elif "int" not in dtype:
        raise invalid(f"{name}.dtype", dtype, "an integer type")


def _bind(name: str, tensor: Any, axes: list[str], sizes: dict[str, int]) -> None:
    """An axis takes its size from the first tensor that has it."""
    shape = tuple(tensor.shape)
    is_whole = len(shape) >= len(axes)
    present = [axis.rstrip("?") for axis in axes if is_whole or axis[-1] not in "1?"]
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


def _cached_lengths(cache_seqlens: Any, new: Any, sizes: dict[str, int]) -> Lengths:
    """With the new keys."""
    if "P" in sizes:
        sizes["capacity"] = sizes["P"] * sizes["page_size"]
    lengths = copy_integers("cache_seqlens", cache_seqlens)
    if not len(lengths) or (lengths < 0).any() or (lengths + new > sizes["capacity"]).any():
        expected = f"lengths from 0 to the cache's capacity, {sizes['capacity']}"
        room = ", less the new keys" if new.any() else ""
        raise invalid("cache_seqlens", lengths.tolist(), expected + room)
    return tuple((lengths + new).tolist())
