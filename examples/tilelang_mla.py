"""An adapter for TileLang's `examples/deepseek_v32/sparse_mla_fwd.py`, loaded unedited.

export SPARSECHECK_UPSTREAM=path/to/tilelang/examples
sparsecheck check examples/tilelang_mla.py:sparse
"""

import os
from pathlib import Path

import torch

import sparsecheck
from sparsecheck import CaseView, Conventions, Domain

# What its assertions allow. Its own test pads with the length, and its LSE is in base 2.
DOMAIN = Domain(
    op="sparse-mla",
    dtype="bf16",
    value_dim=(128, 512),
    rope_dim=64,
    group=(8, 16, 24, 64),
    width=(64, 128),
    pad="length",
    strided=False,
    static="value_dim,group,kv_heads,width,scale",
)


@sparsecheck.adapter(DOMAIN, backward=False, conventions=Conventions(lse_base="2"))
def sparse(case: CaseView) -> tuple[torch.Tensor, torch.Tensor]:
    folder = os.environ.get("SPARSECHECK_UPSTREAM")
    if not folder:
        raise sparsecheck.InputError("SPARSECHECK_UPSTREAM is unset; expected TileLang's examples/")
    example = sparsecheck.import_file(Path(folder, "deepseek_v32", "sparse_mla_fwd.py"))
    t = case.tensors("bthd")
    sizes = case.heads, case.value_dim, case.rope_dim, case.width, case.kv_heads
    out, lse = example.sparse_mla_fwd(*sizes, case.scale)(t.q, t.k, t.block_indices)
    return out, lse
