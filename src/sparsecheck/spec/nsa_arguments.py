"""Check the arguments of an NSA call, in the caller's own shapes, and copy them for a case."""

import numbers
from typing import Any

import numpy as np

from sparsecheck.spec.arrays import copy_floats, copy_integers, dtype_name
from sparsecheck.spec.errors import invalid, require_integer, require_scale
from sparsecheck.spec.precision import canonical_dtype
from sparsecheck.spec.selection import Selection

Lengths = tuple[int, ...]


def read_nsa_arguments(
    q: Any,
    k: Any,
    v: Any,
    block_indices: Any,
    block_size: int,
    scale: float | None,
    block_counts: Any,
    cu_seqlens: Any,
    grad_out: Any,
) -> dict[str, Any]:
    """The fields of a `Case`. See `Case.from_nsa` for the shapes."""
    q_lens, k_lens = check_nsa_shapes(q, k, v, block_indices, block_counts, cu_seqlens)
    dtype = canonical_dtype(dtype_name("q", q), "q.dtype")
    if grad_out is not None:
        _require_shape("grad_out", grad_out, (*q.shape[:-1], v.shape[-1]))

    def pack(array: Any, trailing: int = 2) -> Any:
        tokens = int(np.prod(array.shape[:-trailing]))
        return array.reshape(tokens, *array.shape[-trailing:])

    if is_tensor(block_counts):
        block_counts = pack(copy_integers("block_counts", block_counts), trailing=1)
    indices = pack(copy_integers("block_indices", block_indices))
    return {
        "q": pack(copy_floats("q", q)),
        "k": pack(copy_floats("k", k)),
        "v": pack(copy_floats("v", v)),
        "grad_out": None if grad_out is None else pack(copy_floats("grad_out", grad_out)),
        "selection": Selection(indices, block_size, block_counts),
        "q_lens": q_lens,
        "k_lens": k_lens,
        "dtype": dtype,
        "scale": q.shape[-1] ** -0.5 if scale is None else require_scale(scale),
        "layout": "batched" if cu_seqlens is None else "packed",
    }


def check_nsa_shapes(
    q: Any, k: Any, v: Any, block_indices: Any, block_counts: Any, cu_seqlens: Any
) -> tuple[Lengths, Lengths]:
    """Check that the tensors fit together, and return the query and key lengths."""
    dtype = dtype_name("q", q)
    for name, tensor in (("k", k), ("v", v)):
        if dtype_name(name, tensor) != dtype:
            raise invalid(f"{name}.dtype", dtype_name(name, tensor), f"q's dtype, {dtype}")
    shape = tuple(q.shape)
    if cu_seqlens is None and len(shape) != 4:
        raise invalid("q.shape", shape, "(B, Tq, Hq, D)")
    if cu_seqlens is not None and (len(shape) < 3 or shape[:-3] not in ((), (1,))):
        raise invalid("q.shape", shape, "(1, Tq, Hq, D) or (Tq, Hq, D) with cu_seqlens")

    *batch, queries, heads, head_dim = shape
    _require_shape("k", k, (*batch, "Tk", "Hkv", head_dim))
    keys, kv_heads = k.shape[-3:-1]
    _require_shape("v", v, (*batch, keys, kv_heads, "Dv"))
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        if 0 in tensor.shape[-2:]:
            raise invalid(f"{name}.shape", tuple(tensor.shape), "at least one head and channel")
    if heads % kv_heads:
        raise invalid("q's head count", heads, f"a multiple of k's {kv_heads} heads")
    _require_ids("block_indices", block_indices, (*batch, queries, kv_heads, "S"))
    if is_tensor(block_counts):
        _require_ids("block_counts", block_counts, (*batch, queries, kv_heads))
    elif block_counts is not None:
        require_integer("block_counts", block_counts, 0)

    if cu_seqlens is None:
        return (queries,) * batch[0], (keys,) * batch[0]
    is_pair = isinstance(cu_seqlens, tuple | list) and len(cu_seqlens) == 2
    is_pair = is_pair and not isinstance(cu_seqlens[0], numbers.Number)
    q_bounds, k_bounds = cu_seqlens if is_pair else (cu_seqlens, cu_seqlens)
    q_lens, k_lens = _lengths(q_bounds, queries, "q"), _lengths(k_bounds, keys, "k")
    if len(q_lens) != len(k_lens):
        expected = f"as many as for q, {len(q_lens)}"
        raise invalid("the number of sequences in cu_seqlens for k", len(k_lens), expected)
    return q_lens, k_lens


def is_tensor(value: Any) -> bool:
    return hasattr(value, "shape") and not isinstance(value, numbers.Number)


def _require_shape(field: str, tensor: Any, expected: tuple[int | str, ...]) -> None:
    """A name in `expected` stands for any size."""
    dtype_name(field, tensor)
    shape = tuple(tensor.shape)
    if len(shape) != len(expected) or any(
        not isinstance(wanted, str) and size != wanted
        for size, wanted in zip(shape, expected, strict=True)
    ):
        raise invalid(f"{field}.shape", shape, f"({', '.join(map(str, expected))})")


def _require_ids(field: str, tensor: Any, expected: tuple[int | str, ...]) -> None:
    _require_shape(field, tensor, expected)
    if "int" not in dtype_name(field, tensor):
        raise invalid(f"{field}.dtype", dtype_name(field, tensor), "an integer type")


def _lengths(cu_seqlens: Any, tokens: int, owner: str) -> Lengths:
    bounds = copy_integers("cu_seqlens", cu_seqlens)
    is_list = bounds.ndim == 1 and len(bounds) >= 2
    if not is_list or bounds[0] != 0 or bounds[-1] != tokens or (np.diff(bounds) < 0).any():
        expected = f"offsets that rise from 0 to {owner}'s {tokens} tokens"
        raise invalid("cu_seqlens", bounds.tolist(), expected)
    return tuple(np.diff(bounds).tolist())
