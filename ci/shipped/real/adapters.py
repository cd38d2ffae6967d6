"""How to call each real kernel, and what it takes. Both sides of a fix have one adapter.

`compare.py` puts one release's files on PYTHONPATH. Lengths, heads, values and storage keep
sparsecheck's defaults wherever the kernel allows.
"""

import contextlib
import functools
import importlib
import inspect
import os
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

import sparsecheck
from sparsecheck import CaseView, Conventions, Domain

# Old releases of fla select a device by this, which torch has only for GPUs.
vars(torch.cpu).setdefault("device", contextlib.nullcontext)
os.environ["FLA_TILELANG"] = "0"  # the fixes are in its Triton kernels

_PAGED: dict[str, Any] = {
    "op": "attention",
    "layout": "packed",
    "cache": "paged",
    "value_dim": "same",
    "empty_sequences": False,  # each request has a token
}
# TileLang's examples compile every size in.
_EXAMPLE: dict[str, Any] = {
    "op": "dense",
    "dtype": "fp16",
    "head_dim": "64,128",
    "value_dim": "same",
    "scale": "default",
    "strided": False,
    "static": "head_dim,group,kv_heads,sequences,length,causal",
}
_SIDE = 64  # of Segment Anything's square of tokens


@functools.cache
def _module(name: str) -> ModuleType:
    """The release's module of this name, in whichever package it lies."""
    release = Path(os.environ["PYTHONPATH"].split(os.pathsep)[0])
    (file,) = release.rglob(f"{name}.py")
    module = importlib.import_module(".".join(file.relative_to(release).with_suffix("").parts))
    if module.__file__ != str(file):
        raise sparsecheck.InputError(f"{module.__file__} hides {file}; uninstall that package")
    return module


def __getattr__(name: str) -> Any:
    """The functions that a preset calls."""
    if name == "vllm_unified":
        return _module("triton_unified_attention").unified_attention
    if name == "fla_attention":
        return _module("attn/parallel").parallel_attn
    raise AttributeError(name)


@sparsecheck.adapter(
    Domain(
        **_PAGED,
        head_dim="64,80,96,112,128,256",  # its back end's
        page_size="8,16,32",
        queries="same,fewer,one,few,mixed",
        window="none,16..4096",
        dead_memory="plain,junk",  # these releases keep the keys behind a window
        scale="default",
        static="dtype,head_dim,window",
    ),
    backward=False,
)
def vllm_prefix_prefill(case: CaseView) -> Tensor:
    t, attend = case.tensors("thd"), _module("prefix_prefill").context_attention_fwd
    counts = t.cu_seqlens.diff()
    cached = t.cache_seqlens - counts
    # The queries' own keys are passed beside the cache.
    sequence = torch.repeat_interleave(counts.long())
    place = torch.arange(len(t.q), device=case.device) + (cached - t.cu_seqlens[:-1])[sequence]
    own = t.block_table[sequence, place // t.k.shape[1]].long(), place % t.k.shape[1]
    k_cache = t.k.unflatten(-1, (-1, 8)).permute(0, 2, 3, 1, 4)  # [pages, Hkv, D / 8, page, 8]
    v_cache = t.v.permute(0, 2, 3, 1)  # [pages, Hkv, D, page]
    out = t.q.new_empty(t.q.shape)
    # As in vLLM's back end, which has a window in both releases, and passes it on if it can.
    takes_window = "sliding_window" in inspect.signature(attend).parameters
    attend(
        *(t.q, t.k[own], t.v[own], out, k_cache, v_cache, t.block_table),
        *(t.cu_seqlens[:-1], t.cache_seqlens, cached, case.q_len),
        **{"sliding_window": case.window} if takes_window else {},
    )
    return out


@sparsecheck.adapter(
    Domain(
        **_PAGED,
        head_dim="64,128,256",
        page_size="1,16,64",
        dead_memory="all",  # a server never clears its pages
        queries="one",
        softcap="none,30,50",
        splits="1..32",
        static="dtype,head_dim,group,kv_heads,page_size,softcap,splits",
    ),
    backward=False,
)
def vllm_decode(case: CaseView) -> tuple[Tensor, Tensor]:
    t = case.tensors("thd")
    out, lse = t.q.new_empty(t.q.shape), t.q.new_empty(t.q.shape[:2], dtype=torch.float32)
    parts = lse.new_empty((*lse.shape, case.splits, case.head_dim + 1))
    _module("triton_decode_attention").decode_attention_fwd(
        *(t.q, t.k, t.v, out, lse, t.block_table, t.cache_seqlens),
        *(parts, case.splits, case.scale, t.k.shape[1], float(case.softcap or 0)),
    )
    return out, lse


@sparsecheck.adapter(
    Domain(
        op="sparse-mla",
        dtype="bf16",
        value_dim=512,
        rope_dim=64,
        kv_heads=1,
        width="16..2048:16",
        pad="all",
        causal=False,  # it knows only ids, and no positions
        sequences=1,  # nor any sequences
        queries="same,fewer,one",
        dead_memory="all",
        static="group,width",
    ),
    backward=False,
)
def vllm_sparse_mla(case: CaseView) -> tuple[Tensor, Tensor]:
    t, attend = case.tensors("thd"), _module("xpu_mla_sparse").triton_bf16_mla_sparse_interface
    out, _, lse = attend(t.q, t.k, t.block_indices, case.scale)
    return out, lse


@sparsecheck.adapter(
    Domain(
        op="dense",
        dtype="bf16",
        head_dim="16,32,64,128,256",
        value_dim="same",
        queries="one",
        static="head_dim,group",
    ),
    backward=False,
)
def executorch_decode(case: CaseView) -> Tensor:
    t, attend = case.tensors("bhtd"), _module("sdpa").sdpa_decode_splitk
    return attend(t.q, t.k, t.v, scale=case.scale, enable_gqa=True)


@sparsecheck.adapter(
    Domain(
        op="dense",
        head_dim="16..128:8",
        value_dim="16..256:8",
        group="16,32",
        queries="same,fewer,one,more",
        key_stride="16,32,64",
        length="1..66",  # compressed keys, so up to 4,224 tokens
        static="dtype,head_dim,value_dim,group,kv_heads,key_stride",
    ),
    conventions=Conventions(repeats="budget"),
)
def fla_compression(case: CaseView) -> Tensor:
    t, attend = case.tensors("bthd"), _module("nsa/compression").parallel_nsa_compression
    earlier = case.key_stride * case.k_len - case.q_len  # it wants a query for every token
    out, _ = attend(pad(t.q, (0, 0, 0, 0, earlier, 0)), t.k, t.v, case.key_stride, case.scale)
    return pad(out, (0, 0, 0, 0, -earlier, 0))


@sparsecheck.adapter(
    Domain(
        **_EXAMPLE,
        queries="one",
        causal=False,
        length="128,256,512,1024,2048,4096",
        knobs={"splits": (2, 4, 8)},  # those that it tunes
    ),
    backward=False,
)
def tilelang_decode(case: CaseView) -> Tensor:
    t, splits = case.tensors("bthd"), case.knobs["splits"]
    kernel = _decoder(case.sequences, case.heads, case.kv_heads, case.k_len, case.head_dim, splits)
    shown = t.k.new_ones(t.k.shape[:-1], dtype=torch.uint8)
    parts = t.q.new_empty((case.sequences, case.heads, splits, case.head_dim))
    return kernel(t.q[:, 0], t.k, t.v, shown, parts.new_empty(parts.shape[:-1]), parts)[:, None]


@functools.cache
def _decoder(*sizes: int) -> Any:
    example, (*shape, splits) = _module("example_gqa_decode"), sizes
    tiles = {"block_N": 128, "block_H": 64, "num_stages": 2, "threads": 128}  # its `main`'s
    program = example.flashattn(*shape)(num_split=splits, **tiles)
    return example.tilelang.compile(program, out_idx=[6])


@sparsecheck.adapter(
    Domain(**_EXAMPLE, group=1, queries="same,fewer", causal="true,false"), backward=False
)
def tilelang_forward(case: CaseView) -> Tensor:
    t, build = case.tensors("bhtd"), _module("example_mha_fwd_bhsd").flashattn
    sizes = case.sequences, case.heads, case.q_len, case.k_len, case.head_dim
    tiles = {"block_M": 64, "block_N": 64, "num_stages": 1, "threads": 128}  # its `main`'s
    return build(*sizes, case.causal, **tiles)(t.q, t.k, t.v)


def _line_bias(i: Tensor, line: Tensor) -> Tensor:
    """Query i's term for a row of the square, or from `_SIDE` on a column. Exact in bf16."""
    return ((7 * i + 13 * line) % 17 - 8) / 8


def square_bias(score: Tensor, _b: Tensor, _h: Tensor, i: Tensor, j: Tensor) -> Tensor:
    return score + _line_bias(i, j // _SIDE) + _line_bias(i, _SIDE + j % _SIDE)


@sparsecheck.adapter(
    Domain(
        op="dense",
        head_dim="64,128",
        value_dim="same",
        group=1,
        length=_SIDE**2,  # it takes no other
        causal=False,
        score_mod=square_bias,
        strided=False,  # its operator copies views
        static="dtype,head_dim",
    ),
    backward=False,
)
def segment_anything(case: CaseView) -> Tensor:
    t = case.tensors("bhtd")
    tokens, lines = (torch.arange(n, device=case.device) for n in (case.q_len, 2 * _SIDE))
    terms = _line_bias(tokens[:, None], lines).to(case.dtype).repeat(*t.q.shape[:2], 1, 1)
    out = t.q.new_empty(t.q.shape)
    # The operator round this launch would time 60 configurations for each shape.
    launch = _module("flash_4")._attention_rel_h_rel_w_kernel_aligned_device
    launch(t.q, t.k, t.v, terms, case.scale, out, 128, _SIDE, num_warps=4, num_stages=2)
    return out
