"""Lay q, k, v and what lies beside them out: by sequence, or in a cache."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sparsecheck.impls.adapter.placing import Placer
from sparsecheck.spec.attention import Attention
from sparsecheck.spec.case import Case
from sparsecheck.spec.lay_out import in_cache
from sparsecheck.spec.problem import Inputs
from sparsecheck.spec.span import last_keys

_BY_KEY, _BY_QUERY = (
    ("k", "v", "k_rope", "k_scale", "v_scale", "index_k"),
    ("q", "grad_out", "k_new", "v_new", "index_q"),
)


def place_operands(
    case: Case, inputs: Inputs, layout: str, placer: Placer, dtype: torch.dtype
) -> dict[str, Tensor]:
    """Those inputs that are [tokens, heads, channels]."""
    problem, cache = case.problem, case.layout.cache
    names = [n for n in (*_BY_KEY, *_BY_QUERY) if n in inputs and inputs[n].ndim == 3]
    dtypes = dict.fromkeys(names, dtype) | dict.fromkeys(("k_scale", "v_scale"), torch.float32)
    if isinstance(problem, Attention) and problem.quantized:
        dtypes |= dict.fromkeys(("k", "v", "k_new", "v_new"), torch.float8_e4m3fn)

    def arranged(name: str, order: str) -> Tensor:
        is_cached = cache is not None and name in _BY_KEY
        array = in_cache(case, name, inputs[name]) if is_cached else inputs[name]
        tensor = copied(array, case, placer.device, dtypes[name])
        if is_cached:
            return tensor.transpose(1, 2) if order == "bhtd" else tensor
        return arrange(tensor, case, order)

    def alone(name: str) -> Tensor:
        return placer.alone(name, arranged(name, layout), dtypes[name], inputs[name].shape[1])

    def interleaved(*together: str) -> dict[str, Tensor]:
        order = "bthd" if layout == "bhtd" else layout
        tensors = {name: arranged(name, order) for name in together}
        # In a cache, a page of keys is followed by its values.
        axes = 1 if cache and together[0] == "k" else tensors[together[0]].ndim - 2
        # A projection has room for V even if this operator reads none.
        lacks_v = together == ("k",) and not case.operator.is_latent
        spare = problem.kv_heads * (problem.value_dim or problem.head_dim) if lacks_v else 0
        views = placer.interleaved(tensors, dtypes[together[0]], axes, spare)
        return {n: t if order == layout else t.transpose(1, 2) for n, t in views.items()}

    pair, placed = [name for name in names if name in ("k", "v")], dict[str, Tensor]()
    if cache and cache.page_layout != "nhd":
        by_head: dict[str, Tensor] = {name: arranged(name, "bhtd") for name in pair}
        views = placer.side_by_side(by_head, dtypes["k"], is_fused=cache.page_layout == "fused")
        placed = {n: t if layout == "bhtd" else t.transpose(1, 2) for n, t in views.items()}
    if case.layout.strided == "interleaved":
        placed |= interleaved(*pair) if pair and not placed else {}
        for name in (name for name in names if name in _BY_QUERY):
            placed |= interleaved(name)
    return placed | {name: alone(name) for name in names if name not in placed}


def take_new_keys(case: Case, caches: Sequence[Tensor]) -> list[Tensor]:
    """Each cache is [sequences or pages, places, Hkv, channels], and gives [query tokens, ...]."""
    problem, cache, copies = case.problem, case.layout.cache, case.layout.copies
    assert cache is not None
    table = cache.block_table(problem.k_lens) if cache.kind == "paged" else None
    is_new = last_keys(problem.q_lens, problem.k_lens)
    pages, places = (index[is_new] for index in cache.places(problem.k_lens, table))
    pages = (pages + len(caches[0]) // copies * np.arange(copies)[:, None]).ravel()
    at = torch.from_numpy(pages), torch.from_numpy(np.tile(places, copies))
    taken = [held[at].float() for held in caches]
    for held in caches:
        held[at] = held.new_full((), case.layout.fill)
    return taken


def copied(array: NDArray[Any], case: Case, device: torch.device, dtype: torch.dtype) -> Tensor:
    """As many times along the first axis as the case has copies. `dtype` is that of floats."""
    tensor = torch.from_numpy(np.require(array, requirements="W"))
    if case.layout.copies == 1:
        return tensor
    narrow = {"f": dtype, "i": torch.int32, "b": torch.bool}[array.dtype.kind]
    return tensor.to(device, narrow).repeat(case.layout.copies, *[1] * (tensor.ndim - 1))


def arrange(packed: Tensor, case: Case, layout: str) -> Tensor:
    """[tokens, heads, ...] in the given layout."""
    if layout == "thd":
        return packed
    batch = len(case.problem.q_lens) * case.layout.copies if case.has_batch_axis else 1
    batched = packed.reshape(batch, len(packed) // batch, *packed.shape[1:])
    return batched.transpose(1, 2) if layout == "bhtd" else batched


def repack(arranged: Tensor, layout: str) -> Tensor:
    """The inverse of `arrange`."""
    if layout == "thd":
        return arranged
    return (arranged.transpose(1, 2) if layout == "bhtd" else arranged).flatten(0, 1)
