"""Flash attention with a window and sinks, in Triton. `presets.signatures` has the arguments."""

from torch import Tensor

from sparsecheck.impls.presets.signatures import DenseArguments, takes
from sparsecheck.impls.triton.general import triton_attention


@takes(DenseArguments)
def triton_dense(x: DenseArguments) -> tuple[Tensor, Tensor]:
    out, lse = triton_attention(
        *(x.q, x.k, x.v, x.cu_seqlens_q, x.scale, x.cu_seqlens_k),
        causal=x.causal,
        window=x.window,
        lookahead=x.lookahead,
        sinks=x.sinks,
    )
    return out, lse
