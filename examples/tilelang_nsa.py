"""Adapters for the NSA kernels in TileLang's `examples/deepseek_nsa`, loaded unedited.

export SPARSECHECK_UPSTREAM=path/to/tilelang/examples
sparsecheck check examples/tilelang_nsa.py:decode
"""

import os
from pathlib import Path
from types import ModuleType

import torch

import sparsecheck
from sparsecheck import CaseView, Domain

# What the three kernels have in common. All of them compile their shapes in.
LIMITS = {
    "dtype": "fp16",
    "head_dim": (32, 64, 128),
    "value_dim": "same",
    "group": 16,
    "block_size": (32, 64),
    "scale": "default",
    "strided": False,
    "static": "block_size,head_dim,kv_heads,width,length",
}


def upstream(name: str) -> ModuleType:
    folder = os.environ.get("SPARSECHECK_UPSTREAM")
    if not folder:
        raise sparsecheck.InputError("SPARSECHECK_UPSTREAM is unset; expected TileLang's examples/")
    return sparsecheck.import_file(Path(folder, "deepseek_nsa", f"example_tilelang_nsa_{name}.py"))


def sizes(case: CaseView) -> dict[str, int]:
    return {
        "batch": case.sequences,
        "heads": case.heads,
        "dim": case.head_dim,
        "block_size": case.block_size,
        "groups": case.group,
        "selected_blocks": case.width,
    }


@sparsecheck.adapter(Domain(**LIMITS, queries="one", ragged=False), backward=False)
def decode(case: CaseView) -> torch.Tensor:
    t = case.tensors("bthd")
    kernel = upstream("decode").native_sparse_attention(seq_len=case.k_len, **sizes(case))
    return kernel(t.q, t.k, t.v, t.block_indices)


@sparsecheck.adapter(Domain(**LIMITS), backward=False)
def forward(case: CaseView) -> torch.Tensor:
    t = case.tensors("bthd")
    build = upstream("fwd").native_sparse_attention
    kernel = build(seq_len=case.k_len, is_causal=True, **sizes(case))
    return kernel(t.q, t.k, t.v, t.block_indices)


@sparsecheck.adapter(Domain(**LIMITS, layout="packed", counts="tensor"), backward=False)
def varlen(case: CaseView) -> torch.Tensor:
    t = case.tensors("thd")
    module = upstream("fwd_varlen")
    kernel = module.native_sparse_attention_varlen(
        c_seq_len=len(t.q), is_causal=True, **sizes(case)
    )
    tokens = module.prepare_token_indices(t.cu_seqlens).int()
    out = t.q.new_empty(t.q.shape)
    kernel(t.q, t.k, t.v, out, t.block_indices, t.block_counts, t.cu_seqlens, tokens)
    return out
