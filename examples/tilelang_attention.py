"""Adapters for four of TileLang's examples at a35008a42 (August 2026), loaded unedited.

export SPARSECHECK_UPSTREAM_2026=path/to/tilelang/examples
sparsecheck check examples/tilelang_attention.py:masked_decode

The other adapters have examples from October 2025, in SPARSECHECK_UPSTREAM.
"""

import os
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import mock

import torch

import sparsecheck
from sparsecheck import CaseView, Conventions, Domain

# Three of them compile every size in, and have no mask for a tile that the keys do not fill.
FIXED: dict[str, Any] = {"dtype": "fp16", "scale": "default", "strided": False}

FP8_MLA = Domain(
    op="mla-decode",
    fp8="unscaled",
    value_dim=(256, 512),
    rope_dim=64,
    group=(64, 128),
    length="64..1024:64",
    sequences="1..4",
    equal_lengths=True,
    slack=False,
    splits=1,
    static="value_dim,group,sequences,length",
    **FIXED,
)
# What its assertions allow. It skips an id only if that lies after the query, which a pad of the
# length need not. At an offset of 0, its grid has `key_stride` - 1 fewer rows than q.
STRIDED_MLA = Domain(
    op="sparse-mla",
    dtype="bf16",
    value_dim=512,
    rope_dim=64,
    group=(64, 128),
    width=(128, 256),
    key_stride=(2, 4),
    query_offset=(0, 37),
    queries="same,fewer,more",
    query_multiple=4,
    pad="int-max",
    strided=False,
    static="group,width,key_stride,query_offset,scale",
    knobs={"lse": (1, 0)},  # it never writes its LSE, which would hide any other finding
)
MASKED_DECODE = Domain(
    op="dense",
    queries="one",
    causal=False,
    key_mask=("shared", "heads"),
    head_dim=(64, 128),
    value_dim="same",
    group=(1, 4, 16),
    length="512..2048:512",
    static="head_dim,group,kv_heads,sequences,length",
    knobs={"splits": (1, 4)},
    **FIXED,
)
# It has four splits, and a comment says that they do not handle a causal mask yet.
SPLIT_KV = Domain(
    op="dense",
    queries="same,fewer",
    causal=False,
    head_dim=(64, 128),
    value_dim="same",
    group=1,
    length="256..1024:256",
    static="head_dim,kv_heads,sequences,length",
    **FIXED,
)


def upstream(path: str) -> ModuleType:
    folder = os.environ.get("SPARSECHECK_UPSTREAM_2026")
    if not folder:
        raise sparsecheck.InputError(
            "SPARSECHECK_UPSTREAM_2026 is unset; expected TileLang's examples/ at a35008a42"
        )
    return sparsecheck.import_file(Path(folder, f"{path}.py"))


@sparsecheck.adapter(FP8_MLA)
def fp8_mla(case: CaseView) -> torch.Tensor:
    t, dim = case.tensors("thd"), case.value_dim
    build = upstream("deepseek_mla/experimental/example_mla_decode_kv_fp8").flashattn
    kernel = build(case.sequences, case.heads, 1, case.k_len, dim, case.rope_dim, 64, 64)
    return kernel(t.q[..., :dim].contiguous(), t.q[..., dim:].contiguous(), t.k, t.k_rope)


@sparsecheck.adapter(STRIDED_MLA, backward=False, conventions=Conventions(lse_base="2"))
def strided_mla(case: CaseView) -> tuple[torch.Tensor, torch.Tensor | None]:
    t = case.tensors("bthd")
    attend = upstream("deepseek_v32/sparse_mla_fwd_pipelined").sparse_mla_fwd_interface
    out, lse = attend(t.q, t.k, t.block_indices, case.query_offset, case.key_stride, case.scale)
    return out, lse if case.knobs["lse"] else None


@sparsecheck.adapter(MASKED_DECODE, backward=False, conventions=Conventions(empty_out="nan"))
def masked_decode(case: CaseView) -> torch.Tensor:
    t = case.tensors("bthd")
    # The tiles are given, and its autotuner needs a GPU even then.
    with mock.patch("tilelang.autotuner.autotune", return_value=lambda build: build):
        build = upstream("flash_decoding/example_gqa_decode").flashattn
    sizes = case.sequences, case.heads, case.kv_heads, case.k_len, case.head_dim
    tiles = {"block_N": 128, "block_H": 64, "num_stages": 2, "threads": 128}
    kernel = build(*sizes, num_split=case.knobs["splits"], **tiles)
    mask = t.key_mask.transpose(1, 2).to(torch.uint8).contiguous()
    return kernel(t.q[:, 0], t.k, t.v, mask)[:, None]


@sparsecheck.adapter(SPLIT_KV, backward=False)
def split_kv(case: CaseView) -> torch.Tensor:
    t = case.tensors("bthd")
    build = upstream("flash_decoding/example_mha_inference").flashattn
    sizes = case.sequences, case.heads, case.q_len, case.k_len, case.head_dim
    return build(*sizes, case.causal, 128, 64)(t.q, t.k, t.v)
