"""PyTorch's flex_attention: compiled on a GPU, and in its unfused form on the CPU.

All sequences share one row of the batch, and the mask keeps them apart.
"""

import functools
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import pad

from sparsecheck.impls.adapter.adapters import Adapter, adapter
from sparsecheck.impls.adapter.view import CaseView, Tensors
from sparsecheck.impls.emulation.provenance import note_emulator
from sparsecheck.recipes.catalogue import OUR_CONVENTIONS, OUR_DOMAINS
from sparsecheck.recipes.domain import override

_TILE = 128
_ON_GPU = torch.cuda.is_available()
_LIMITS = {
    "head_dim": "16..128:8",
    "value_dim": "same,16..128:8",
    "dead_memory": "plain,junk",  # a tile that is masked only in part is loaded whole
    "static": "dtype,head_dim,value_dim,group,kv_heads,scale",
}


class Pattern(NamedTuple):
    """A query sees a key of its own sequence, up to its last place, in a selected block."""

    sequence: Tensor  # [queries]
    last_place: Tensor  # [queries]
    selected: Tensor  # [queries, heads with a selection, blocks]
    owner: Tensor  # [keys], the sequence; -1 for dead memory
    place: Tensor  # [keys]


def _attend(case: CaseView, q: Tensor, k: Tensor, v: Tensor, pattern: Pattern) -> Any:
    """q: [queries, Hq, D]; k: [keys, Hkv, D]; v: [keys, Hkv, Dv]."""
    sequence, last_place = _in_tiles(pattern.sequence, -2), _in_tiles(pattern.last_place)
    owner, place = _in_tiles(pattern.owner, -1), _in_tiles(pattern.place)
    selected = pattern.selected.repeat_interleave(case.heads // pattern.selected.shape[1], dim=1)
    selected, block = pad(_in_tiles(selected), (0, 2)), place // case.block_size

    def sees(batch: Tensor, head: Tensor, i: Tensor, j: Tensor) -> Tensor:
        in_reach = (sequence[i] == owner[j]) & (place[j] <= last_place[i])
        return in_reach & selected[i, head, block[j]]

    mask = create_block_mask(sees, 1, case.heads, len(sequence), len(owner), device=q.device)
    inputs = (_in_tiles(tensor).transpose(0, 1)[None] for tensor in (q, k, v))
    with warnings.catch_warnings(action="ignore"):  # that it is not compiled, and on return_lse
        results = _kernel()(
            *inputs, block_mask=mask, scale=case.scale, enable_gqa=True, return_lse=True
        )
    return tuple(tensor[0].transpose(0, 1)[: len(q)] for tensor in results)


def _in_tiles(tensor: Tensor, fill: int = 0) -> Tensor:
    """Whole tiles and at least two, since each other kind of length would be compiled anew."""
    missing = max(-len(tensor) % _TILE, 2 * _TILE - len(tensor))
    return torch.cat([tensor, tensor.new_full((missing, *tensor.shape[1:]), fill)])


def _kernel() -> Callable[..., Any]:
    if _ON_GPU:
        return _compiled()
    note_emulator("flex_attention, not compiled")
    return flex_attention


@functools.cache
def _compiled() -> Callable[..., Any]:
    torch.fx.experimental._config.use_duck_shape = False
    return torch.compile(flex_attention, dynamic=True, fullgraph=True)


def _packed(case: CaseView, select: Callable[[Tensors, Tensor, Tensor], Tensor]) -> Any:
    """`select` gives the pattern's blocks from each query's sequence and its number in it."""
    t = case.tensors("thd")
    assert t.cu_seqlens is not None and t.cu_seqlens_k is not None  # noqa: PT018 - true in "thd"
    (sequence, token), (owner, place) = _numbered(t.cu_seqlens), _numbered(t.cu_seqlens_k)
    later = t.cu_seqlens.diff()[sequence] - 1 - token
    last_place = t.cu_seqlens_k.diff()[sequence] - 1 - later * case.causal
    pattern = Pattern(sequence, last_place, select(t, sequence, token), owner, place)
    return _attend(case, t.q, t.k, t.v, pattern)


def _numbered(cu_seqlens: Tensor) -> tuple[Tensor, Tensor]:
    sequence = torch.repeat_interleave(cu_seqlens.diff().long())
    return sequence, torch.arange(len(sequence), device=sequence.device) - cu_seqlens[sequence]


def _named(t: Tensors, keys: int, block_size: int) -> Tensor:
    """Index lists as [queries, Hkv, blocks]."""
    ids = t.block_indices
    if t.block_counts is not None:
        counts = torch.as_tensor(t.block_counts, device=ids.device)[..., None]
        ids = ids.where(torch.arange(ids.shape[2], device=ids.device) < counts, -1)
    return (ids[..., None] == torch.arange(-(-keys // block_size), device=ids.device)).any(dim=2)


def _nsa(case: CaseView) -> Any:
    return _packed(case, lambda t, sequence, token: _named(t, case.k_len, case.block_size))


def _masked(case: CaseView, query_block: int) -> Any:
    mask = case.tensors("thd").block_mask
    assert mask is not None
    return _packed(case, lambda t, sequence, token: mask[sequence, :, token // query_block])


def _decode(case: CaseView) -> Any:
    """The keys are the whole cache, as it lies in memory."""
    t = case.tensors("thd")
    assert t.cache_seqlens is not None
    k, v = t.k.flatten(0, 1), t.v.flatten(0, 1)
    sequence, place = _numbered(pad(t.cache_seqlens.cumsum(0), (1, 0)))
    if case.cache == "left":
        place = place + case.capacity - t.cache_seqlens[sequence]
    page_size = t.k.shape[1]
    page = sequence if t.block_table is None else t.block_table[sequence, place // page_size]
    slot = page * page_size + place % page_size
    owner = sequence.new_full((len(k),), -1).index_put((slot,), sequence)
    place = torch.zeros_like(owner).index_put((slot,), place)
    selected = _named(t, case.capacity, case.block_size) if t.block_mask is None else t.block_mask
    queries = torch.arange(len(t.q), device=k.device)
    pattern = Pattern(queries, torch.full_like(queries, case.capacity), selected, owner, place)
    return _attend(case, t.q, k, v, pattern)


def _adapter(op: str, function: Callable[[CaseView], Any], **limits: Any) -> Adapter:
    domain = override(OUR_DOMAINS[op], _LIMITS | limits)
    # PyTorch has no backward for it on the CPU.
    return adapter(domain, backward=_ON_GPU, conventions=OUR_CONVENTIONS)(function)


flex_nsa = _adapter("nsa", _nsa)
flex_mask1d = _adapter("mask1d", lambda case: _masked(case, 1))
flex_mask2d = _adapter("mask2d", lambda case: _masked(case, case.block_size))
flex_decode = _adapter("decode", _decode, splits=1)
