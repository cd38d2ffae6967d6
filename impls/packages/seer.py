"""SeerAttention's `kernels/varlen`: block masks, decoding, and the maps that train its gate."""

import functools
import importlib
import inspect
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from sparsecheck.impls.adapter.view import CaseView
from sparsecheck.impls.packages.preset import Function, Package, bind_by_name, package_preset
from sparsecheck.recipes.domain import Domain, override
from sparsecheck.spec.errors import InputError

SEER = Package("seer_attn", ("aba03e3",))
_VARLEN = "seer_attn.kernels.varlen"
_GROUPS = "1..16,32"  # a tile has 16 heads, or else the group's, which must be a power of two
_SHAPES = "dtype,block_size,head_dim"
_PREFILL: dict[str, Any] = {
    "layout": "packed",
    "head_dim": (64, 128, 256),  # it asserts these
    "value_dim": "same",
    "block_size": (32, 64),  # its models prefill with 64; at D = 256, 128 overfills shared memory
    "static": _SHAPES,
}
_POOLING: dict[str, Any] = _PREFILL | {"dtype": "bfloat16"}  # the maps are allocated in it
_DECODING: dict[str, Any] = {
    "head_dim": (64, 128),  # its models'; a head is one tile, so a power of two
    "value_dim": ("same", 64, 128),  # its tests take a --dim_v
    "block_size": (16, 32, 64, 128),
    "group": _GROUPS,
    "splits": 1,  # it chooses them itself
    "static": f"{_SHAPES},value_dim,group",
}
_BY_INDICES = Domain(op="decode", **_DECODING)
_CACHE = "q k_cache v_cache cache_seqlens block_size sm_scale"
_INDEXED = f"{_CACHE} max_cache_seqlen max_selected_blocks block_indices"
_MASKED = "q k v cu_seqlens_k cu_seqlens_q max_seqlen sm_scale dense_block_mask block_size"
_POOLED = "q k cu_seqlens max_seqlen sm_scale block_size"


def _masked(function: Function, case: CaseView) -> Any:
    """An autograd function's `apply` takes only positions. Its `forward` has their names."""
    t, apply = case.tensors("thd"), inspect.unwrap(function)
    arguments = {
        "q": t.q,
        "k": t.k,
        "v": t.v,
        "cu_seqlens_k": t.cu_seqlens_k,
        "cu_seqlens_q": t.cu_seqlens,
        "max_seqlen": case.k_len,
        "sm_scale": case.scale,
        "dense_block_mask": t.block_mask,
        "block_size": case.block_size,
    }
    owner: Any = getattr(apply, "__self__", None)
    if not hasattr(owner, "forward"):  # a fork's plain function
        return function(**arguments)
    try:
        call = bind_by_name(functools.partial(owner.forward, None), arguments)
    except TypeError as error:
        raise InputError(f"the signature of forward has changed: {error}; {SEER.tried}") from None
    call.apply_defaults()
    return apply(*call.args)


@package_preset(
    SEER,
    f"{_VARLEN}.block_sparse_attn_varlen_gqa:block_1d_gqa_sparse_attn_varlen_func",
    _MASKED,
    override(Domain(op="mask1d", group=_GROUPS, **_PREFILL), {"static": f"{_SHAPES},group"}),
    backward=True,
)
def mask1d(function: Function, case: CaseView) -> Any:
    """Causal attention with a row of key blocks for each token and KV head."""
    return _masked(function, case)


@package_preset(
    SEER,
    f"{_VARLEN}.block_sparse_attn_varlen_gqa_simulate:block_1d_gqa_sparse_attn_varlen_sim_func",
    _MASKED,
    Domain(op="mask1d", group=1, **_PREFILL),  # it simulates a group, from repeated K and V
    backward=True,
)
def mask1d_simulate(function: Function, case: CaseView) -> Any:
    """The same mask for each query head, applied inside dense tiles."""
    return _masked(function, case)


@package_preset(
    SEER,
    f"{_VARLEN}.block_sparse_attn_varlen_2d:block_2d_sparse_attn_varlen_func",
    _MASKED,
    Domain(op="mask2d", **_PREFILL),
    backward=True,
)
def mask2d(function: Function, case: CaseView) -> Any:
    """Causal attention with a mask of tiles for each query head."""
    return _masked(function, case)


def _packed(case: CaseView) -> dict[str, Any]:
    t = case.tensors("thd")
    sizes = {"max_seqlen": case.k_len, "sm_scale": case.scale, "block_size": case.block_size}
    return {"q": t.q, "k": t.k, "cu_seqlens": t.cu_seqlens, **sizes}


def _lengths(case: CaseView) -> list[int]:
    offsets = case.tensors("thd").cu_seqlens
    assert offsets is not None
    return offsets.diff().tolist()


@package_preset(
    SEER,
    f"{_VARLEN}.block_sparse_attn_varlen_2d_leftpad:blocksparse_flash_attn_varlen_leftpad",
    f"{_POOLED} v block_mask",
    Domain(op="mask2d", **_PREFILL),
)
def mask2d_leftpad(function: Function, case: CaseView) -> Any:
    """The mask of tiles, from a gate that saw a left-padded batch."""
    t = case.tensors("thd")
    assert t.block_mask is not None
    shifts = ((case.k_len - length) // case.block_size for length in _lengths(case))
    masks = [mask.roll((n, n), (1, 2)) for mask, n in zip(t.block_mask, shifts, strict=True)]
    return function(**_packed(case), v=t.v, block_mask=torch.stack(masks))


@package_preset(
    SEER,
    f"{_VARLEN}.attn_pooling_kernel_varlen:attn_pooling_qk_varlen",
    _POOLED,
    Domain(op="pooling", **_POOLING),
)
def pooling_qk(function: Function, case: CaseView) -> Any:
    """The attention map, pooled by tiles and by key blocks."""
    return function(**_packed(case))


_POOLING_QKV = f"{_VARLEN}.attn_pooling_qkv_varlen_1d:attn_pooling_qkv_varlen"


@package_preset(SEER, _POOLING_QKV, f"{_POOLED} v", Domain(op="pooling", **_POOLING))
def pooling_qkv_map(function: Function, case: CaseView) -> Any:
    """The map that `attn_pooling_qkv_varlen` pools by key blocks."""
    return {"pool1d": function(**_packed(case), v=case.tensors("thd").k)[1]}


@package_preset(SEER, _POOLING_QKV, f"{_POOLED} v", Domain(op="dense", **_POOLING))
def pooling_qkv_out(function: Function, case: CaseView) -> Any:
    """The causal attention that `attn_pooling_qkv_varlen` returns beside its map."""
    return function(**_packed(case), v=case.tensors("thd").v)[0]


@package_preset(
    SEER,
    f"{_VARLEN}.oracle_sparse:oracle_sparse",
    "q k_cache cache_seqlens block_size sm_scale",
    Domain(
        op="pooling",
        head_dim=_DECODING["head_dim"],
        group=_GROUPS,
        length="1..600",  # each token is a launch
        static=f"{_SHAPES},group",
    ),
)
def oracle_sparse(function: Function, case: CaseView) -> Any:
    """A group's pooled map, decoded token by token. No cache here has left padding."""
    t, lengths = case.tensors("thd"), _lengths(case)
    q, k = (pad_sequence(list(x.split(lengths)), batch_first=True) for x in (t.q, t.k))
    shape = len(lengths), case.kv_heads, case.k_len, -(-case.k_len // case.block_size)
    maxima = torch.zeros(shape, device=case.device)
    for token in range(case.k_len):
        maxima[:, :, token, : token // case.block_size + 1] = function(
            q=q[:, token],
            k_cache=k[:, : token + 1],
            cache_seqlens=torch.full(shape[:1], token + 1, dtype=torch.int32, device=case.device),
            block_size=case.block_size,
            sm_scale=case.scale,
        )
    return {"target": maxima / (maxima.sum(dim=3, keepdim=True) + 1e-6)}  # as `target` is defined


@package_preset(
    SEER,
    f"{_VARLEN}.pooling_varlen:avgpool_varlen",
    "x cu_seqlen max_seqlen block_size",
    Domain(
        op="nsa-full",
        layout="packed",
        head_dim=_PREFILL["head_dim"],
        value_dim="same",
        block_size=_DECODING["block_size"],
        group=1,  # it reads no query
        top_k=1,
        static=_SHAPES,
    ),
)
def avgpool(function: Function, case: CaseView) -> Any:
    """The mean of each block of keys, which is also NSA's first stage."""
    t, size = case.tensors("thd"), case.block_size
    means = function(x=t.k, cu_seqlen=t.cu_seqlens, max_seqlen=case.k_len, block_size=size)
    own = (x[:, : -(-length // size)] for x, length in zip(means, _lengths(case), strict=True))
    return {"k_cmp": torch.cat(list(own), dim=1).transpose(0, 1)}


def _cache(case: CaseView) -> dict[str, Any]:
    t = case.tensors("thd")
    tensors = {"q": t.q, "k_cache": t.k, "v_cache": t.v, "cache_seqlens": t.cache_seqlens}
    return tensors | {"block_size": case.block_size, "sm_scale": case.scale}


def _indexed(function: Function, case: CaseView) -> Any:
    return function(
        **_cache(case),
        max_cache_seqlen=case.capacity,
        max_selected_blocks=case.width,
        block_indices=case.tensors("thd").block_indices,
    )


@package_preset(
    SEER,
    f"{_VARLEN}.block_sparse_flash_decode_varlen_indice:block_sparse_flash_decode_gqa_indice",
    _INDEXED,
    _BY_INDICES,
)
def decode_indices(function: Function, case: CaseView) -> Any:
    """Decoding over a list of blocks for each KV head."""
    return _indexed(function, case)


@package_preset(
    SEER,
    f"{_VARLEN}.triton_sparse_gqa_decode_varlen_indice:block_sparse_flash_decode_gqa_indice_triton",
    _INDEXED,
    _BY_INDICES,
)
def decode_indices_triton(function: Function, case: CaseView) -> Any:
    """The copy of that kernel which its benchmark runs."""
    return _indexed(function, case)


@package_preset(
    SEER,
    f"{_VARLEN}.block_sparse_flash_decode_varlen_mask:block_sparse_flash_decode_gqa_mask",
    f"{_CACHE} max_cache_seqlen block_mask",
    Domain(op="decode", blocks_as="mask", **_DECODING),
)
def decode_mask(function: Function, case: CaseView) -> Any:
    """Decoding under a mask of blocks for each KV head."""
    mask = case.tensors("thd").block_mask
    return function(**_cache(case), max_cache_seqlen=case.capacity, block_mask=mask)


@package_preset(
    SEER,
    f"{_VARLEN}.block_sparse_flash_decode_varlen_mask_leftpad"
    ":block_sparse_flash_decode_leftpad_gqa_mask",
    f"{_CACHE} block_mask first_block_unmasked",
    # Its docstring gives both caches one shape.
    override(_BY_INDICES, {"cache": "left", "blocks_as": "mask", "value_dim": "same"}),
)
def decode_mask_leftpad(function: Function, case: CaseView) -> Any:
    """Masked decoding over a left-padded cache."""
    t = case.tensors("thd")
    assert t.block_mask is not None and t.cache_seqlens is not None  # noqa: PT018 - in decode
    first = (case.capacity - t.cache_seqlens[:, None, None]) // case.block_size
    is_first = torch.arange(t.block_mask.shape[2], device=case.device) == first
    # Where every head has its first block, that is left to the flag, as in the models.
    by_flag = bool((t.block_mask | ~is_first).all())
    mask = t.block_mask & ~is_first if by_flag else t.block_mask
    return function(**_cache(case), block_mask=mask, first_block_unmasked=by_flag)


@package_preset(
    SEER,
    f"{_VARLEN}.flash_decode_varlen_left_pad_max_v2:flash_decode_leftpad",
    _CACHE,
    # The cache already holds the token's own key.
    Domain(op="attention", cache="left", queries="one", empty_sequences=False, **_DECODING),
)
def decode_leftpad(function: Function, case: CaseView) -> Any:
    """Dense decoding over a left-padded cache."""
    return function(**_cache(case))


@functools.cache
def _compiled(factory: Function, splits: int, block_size: int, **shapes: int) -> Function:
    """Its own class tunes 40 configurations for each shape. This is the first, for any length."""
    tilelang = importlib.import_module("tilelang")
    program = factory(batch=tilelang.language.symbolic("batch"), **shapes)(
        block_N=block_size,
        block_H=64,
        num_split=splits,
        num_stages=1,
        threads=128,
        max_cache_seqlen=tilelang.language.symbolic("capacity"),
        max_selected_blocks=tilelang.language.symbolic("slots"),
    )
    kernel: Function = tilelang.compile(program, out_idx=[-1])
    return kernel


@package_preset(
    SEER,
    f"{_VARLEN}.tilelang_sparse_gqa_decode_varlen_indice:flashattn",
    "batch heads heads_kv dim dim_v",
    override(
        _BY_INDICES,
        {
            "dtype": "float16",  # this and the scale are compiled in
            "scale": "default",
            "splits": (1, 2, 4, 8, 16),  # that it tunes over
            "order": "descending",  # it says that only the first slot may hold the ragged block
            "holes": False,
            "strided": False,
            "static": f"{_SHAPES},value_dim,group,kv_heads,splits",
        },
    ),
)
def decode_indices_tilelang(function: Function, case: CaseView) -> Any:
    """The TileLang kernel for decoding over a list of blocks."""
    t, splits = case.tensors("thd"), case.splits
    heads = {"heads": case.heads, "heads_kv": case.kv_heads}
    kernel = _compiled(
        function, splits, case.block_size, **heads, dim=case.head_dim, dim_v=case.value_dim
    )
    lses: Tensor = torch.empty(*t.q.shape[:2], splits, device=case.device)
    parts = torch.empty(*lses.shape, case.value_dim, device=case.device)
    return kernel(t.q, t.k, t.v, t.block_indices, t.cache_seqlens, lses, parts)
