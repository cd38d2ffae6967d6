"""Public `merge` kernels, at sizes that suit a CPU."""

# mypy: disable-error-code="import-not-found"

import math

import torch
from layouts import listed, power_of_two
from torch import Tensor
from torch.nn.functional import pad

import sparsecheck
from sparsecheck import CaseView, Conventions, Domain

VLLM = Domain(
    op="merge", value_dim=(16, 64), parts="1..9", group="1..3", length="1..20", sequences="1..2"
)


@sparsecheck.adapter(VLLM, backward=False, conventions=Conventions(lse_base="2"))
def vllm(case: CaseView) -> tuple[Tensor, Tensor]:
    """vLLM's merge of MLA's segments. It takes a count of parts, so the empty ones go last."""
    from vllm.v1.attention.ops.rocm_aiter_mla_merge import merge_mla_segments_triton

    t = case.tensors("thd")
    tokens, heads, parts = t.partial_lse.shape
    order, counts = listed(t.partial_lse > -torch.inf)
    spare = power_of_two(parts) - parts
    lses = pad(t.partial_lse.take_along_dim(order, 2), (0, spare))
    outs = pad(t.partial_out.take_along_dim(order[..., None], 2), (0, 0, 0, spare))
    # One count serves all of a token's heads, so they are its heads only where theirs agree.
    rows = (tokens, heads) if bool((counts == counts[:, :1]).all()) else (tokens * heads, 1)
    outs, lses = (x.reshape(*rows, *x.shape[2:]).contiguous() for x in (outs, lses))
    counts = counts.reshape(rows)[:, 0].contiguous()
    out, lse = merge_mla_segments_triton(outs, lses, torch.ones_like(lses), counts, 1, outs.dtype)
    return out.view(tokens, heads, -1), lse.view(tokens, heads) / math.log(2)


SGLANG = Domain(
    op="merge", value_dim=(16, 64), parts="1..9", group="1..3", length="1..12", sequences="1..2"
)


@sparsecheck.adapter(SGLANG, backward=False)
def sglang(case: CaseView) -> tuple[Tensor, Tensor]:
    """SGLang's merge over the ranks that share a context."""
    from sglang.kernels.ops.attention.dcp_kernels import dcp_lse_combine_triton

    t = case.tensors("thd")
    parts = t.partial_out.movedim(2, 0), t.partial_lse.movedim(2, 0)
    out, lse = dcp_lse_combine_triton(*parts, return_lse=True)
    return out, lse
