"""Flash Sparse Attention's two kernels for NSA's selection. Its module picks by the group."""

from typing import Any

from sparsecheck.impls.adapter.view import CaseView
from sparsecheck.impls.packages.preset import Function, Package, package_preset
from sparsecheck.recipes.domain import Domain

FSA = Package("fsa", ("1da34f3",))
_PARAMETERS = "q k v topk_idx block_size cu_seqlens softmax_scale"
_DOMAIN = Domain(
    layout="packed",
    empty_sequences=False,  # its module gives none
    group="1..16",  # as its README says
    head_dim="16..128:8",  # it allows 256, but then shared memory limits the block
    value_dim="same",
    block_size=(32, 64, 128),
    holes=False,  # its top-k pads at the end, in place of the blocks after the query
    future_blocks=False,
    static="dtype,block_size,head_dim",
)


def _attend(function: Function, case: CaseView) -> Any:
    t = case.tensors("thd")
    return function(
        q=t.q,
        k=t.k,
        v=t.v,
        topk_idx=t.block_indices.transpose(0, 1).contiguous(),
        block_size=case.block_size,
        cu_seqlens=t.cu_seqlens,
        softmax_scale=case.scale,
    )


@package_preset(
    FSA,
    "fsa.ops.FSA_topk_sparse_attention:FSA_topk_sparse_attention",
    _PARAMETERS,
    _DOMAIN,
    backward=True,
)
def topk_sparse_attention(function: Function, case: CaseView) -> Any:
    """FSA's own kernel, which loops over key blocks and gathers their queries."""
    return _attend(function, case)


@package_preset(
    FSA,
    "nsa_ref.ops.topk_sparse_attention:topk_sparse_attention",
    _PARAMETERS,
    _DOMAIN,
    backward=True,
)
def nsa_ref(function: Function, case: CaseView) -> Any:
    """The NSA kernel that it falls back to for a group above 8."""
    return _attend(function, case)
