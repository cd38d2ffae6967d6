"""The adapter for `parallel_nsa` of fla-core."""

from typing import Any

from fla.ops.nsa.parallel import parallel_nsa, parallel_nsa_fwd
from fla.ops.utils import prepare_token_indices
from fla.utils import check_shared_mem

from sparsecheck.impls.adapters import adapter
from sparsecheck.impls.view import CaseView, cu_seqlens_argument
from sparsecheck.spec.conventions import Conventions
from sparsecheck.spec.domain import Domain

_FORWARD = Domain(
    head_dim="16..256:8" if check_shared_mem("hopper") else "16..128:8",
    group=(16, 32),
    layout=("batched", "packed"),
    queries=("same", "fewer", "one"),
    scale=("default", "positive", "negative"),
    counts="tensor",  # 0.6.2 ignores an int count in the forward
    pad=("-1", "length"),
    empty_rows=(False, True),
    strided=(False, True),
    static="dtype,block_size,head_dim,value_dim,group,kv_heads,width,layout,counts,sequences",
)
_BACKWARD = Domain(queries="same", width=(1, 2, 4, 8, 16))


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
