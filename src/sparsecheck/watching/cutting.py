"""Cut a smaller call out of the arguments of `Case.of`, as torch tensors or numpy arrays."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from sparsecheck.spec.axes import Shapes, axes_of

Cut = dict[str, slice]  # by the name of an axis
_OFFSETS = {"cu_seqlens": "Tq", "cu_seqlens_k": "Tk"}


def sequences(shapes: Shapes, start: int, stop: int) -> Cut:
    if "B" in shapes.sizes or "capacity" in shapes.sizes:
        return dict.fromkeys(("B", "N"), slice(start, stop)) | _packed_queries(shapes, start, stop)
    longest = slice(max(shapes.k_lens[start:stop]))
    own = {"N": slice(start, stop), "Tk": _tokens(shapes.k_lens, start, stop), "longest": longest}
    return own | _packed_queries(shapes, start, stop)


def _packed_queries(shapes: Shapes, start: int, stop: int) -> Cut:
    return {} if "B" in shapes.sizes else {"Tq": _tokens(shapes.q_lens, start, stop)}


def _tokens(lengths: tuple[int, ...], start: int, stop: int) -> slice:
    return slice(sum(lengths[:start]), sum(lengths[:stop]))


def kv_heads(shapes: Shapes, start: int, stop: int) -> Cut:
    """With the query heads that read them."""
    sizes = shapes.sizes
    group = sizes["Hq"] // sizes["Hkv"]
    own, readers = slice(start, stop), slice(group * start, group * stop)
    return {"Hkv": own, "Hq": readers, "H": own if sizes.get("H") == sizes["Hkv"] else readers}


def query_heads(start: int, stop: int) -> Cut:
    """Of one KV head."""
    return dict.fromkeys(("Hq", "H"), slice(start, stop))


def tokens(queries: slice, keys: slice) -> Cut:
    """Of one sequence."""
    return {"Tq": queries, "new": queries, "Tk": keys, "longest": keys, "keys": keys}


def cut_tensor(tensor: Any, axes: list[str], cut: Mapping[str, slice]) -> Any:
    """A view. An axis of one entry stays whole, since it may stand for all."""
    if len(tensor.shape) < len(axes):
        axes = [axis for axis in axes if axis[-1] not in "1?"][-len(tensor.shape) :]
    ranges = (
        slice(None) if size == 1 else cut.get(axis.rstrip("?"), slice(None))
        for axis, size in zip(axes, tensor.shape, strict=True)
    )
    return tensor[tuple(ranges)]


def cut_arguments(op: str, given: Mapping[str, Any], cut: Mapping[str, slice]) -> dict[str, Any]:
    smaller = dict(given)
    for name, axes in axes_of(op, given).items():
        if axes[0] == "pages" and "block_table" not in given:
            axes = ["N", *axes[1:]]
        smaller[name] = cut_tensor(given[name], axes, cut)
    if isinstance(pair := given.get("cu_seqlens"), tuple | list) and np.ndim(pair[0]):
        smaller |= dict(zip(_OFFSETS, pair, strict=True))
    for name in smaller.keys() & _OFFSETS:
        offsets = smaller[name]
        if "N" in cut:
            offsets = offsets[cut["N"].start : cut["N"].stop + 1]
            smaller[name] = offsets - offsets[0]
        elif _OFFSETS[name] in cut:
            smaller[name] = np.array([0, len(range(offsets[-1])[cut[_OFFSETS[name]]])])
    return smaller
