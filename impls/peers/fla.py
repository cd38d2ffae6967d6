"""The adapters for `parallel_nsa` of fla-core."""

from typing import Any

from fla.ops.nsa.compression import parallel_nsa_compression
from fla.ops.nsa.parallel import parallel_nsa, parallel_nsa_fwd, parallel_nsa_topk
from fla.ops.utils import mean_pooling, prepare_token_indices
from fla.utils import check_shared_mem

from sparsecheck.impls.adapter.adapters import adapter
from sparsecheck.impls.adapter.view import CaseView, cu_seqlens_argument
from sparsecheck.impls.presets.binding import bound
from sparsecheck.impls.presets.table import PRESETS
from sparsecheck.recipes.domain import Domain
from sparsecheck.spec.conventions import Conventions

_HEAD_DIMS = "16..256:8" if check_shared_mem("hopper") else "16..128:8"
_FORWARD = Domain(
    head_dim=_HEAD_DIMS,
    group=(16, 32),
    layout=("batched", "packed"),
    queries=("same", "fewer", "one"),
    scale=("default", "positive", "negative"),
    counts="tensor",  # 0.6.2 ignores an int count in the forward
    pad=("-1", "length"),
    empty_rows=(False, True),
    static="dtype,block_size,head_dim,value_dim,group,kv_heads,width,layout,counts,sequences",
)
_BACKWARD = Domain(queries="same", width=(1, 2, 4, 8, 16, 32))
# Its window needs flash-attn, and its top-k a power of two of at most half a block.
_FULL = Domain(
    op="nsa-full",
    head_dim=_HEAD_DIMS,
    group=(16, 32),
    block_size=(16, 32, 64),
    top_k=(4, 8),
    layout=("batched", "packed"),
    queries=("same", "fewer", "one"),
    static="dtype,block_size,head_dim,value_dim,group,kv_heads,top_k,layout,sequences",
)


@adapter(_FORWARD, backward=_BACKWARD, conventions=Conventions(empty_lse="0", repeats="budget"))
def fla_nsa(case: CaseView) -> Any:
    t = case.tensors("bthd")
    arguments = {
        "q": t.q,
        "k": t.k,
        "v": t.v,
        "block_indices": t.block_indices,
        "block_counts": case.width if t.block_counts is None else t.block_counts,
        "block_size": case.block_size,
        "scale": case.scale,
    }
    out = parallel_nsa(**arguments, cu_seqlens=cu_seqlens_argument(t))
    # The public function keeps the LSE to itself.
    _, lse = parallel_nsa_fwd(
        **arguments,
        cu_seqlens_q=t.cu_seqlens,
        cu_seqlens_k=t.cu_seqlens_k,
        token_indices_q=None if t.cu_seqlens is None else prepare_token_indices(t.cu_seqlens),
    )
    return out, lse


@adapter(
    _FULL,
    backward=Domain(op="nsa-full", queries="same"),
    conventions=Conventions(repeats="budget"),
)
def fla_nsa_full(case: CaseView) -> Any:
    """The public function keeps its stages to itself, so they are launched once more."""
    t = case.tensors("bthd")
    q, size = t.q.detach(), case.block_size
    k_cmp, v_cmp = (mean_pooling(x.detach(), size, t.cu_seqlens_k) for x in (t.k, t.v))
    sizes: dict[str, Any] = {"TK": t.k.shape[1], "block_size": size, "scale": case.scale}
    sizes["cu_seqlens"] = cu_seqlens_argument(t)
    o_cmp, lse = parallel_nsa_compression(q, k_cmp, v_cmp, **sizes)
    indices = parallel_nsa_topk(q, k_cmp, lse=lse, block_counts=case.top_k, **sizes)
    stages = {"k_cmp": k_cmp, "v_cmp": v_cmp, "o_cmp": o_cmp, "indices": indices}
    return stages | {"out": bound(PRESETS["nsa-full"], parallel_nsa)(case)}
