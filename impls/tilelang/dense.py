"""Flash attention with a window and sinks: a call of the general TileLang kernel."""

from torch import Tensor

from sparsecheck.impls.presets.general import AttentionArguments
from sparsecheck.impls.presets.signatures import DenseArguments, takes
from sparsecheck.impls.tilelang.attention import attend


@takes(DenseArguments)
def tilelang_dense(x: DenseArguments) -> tuple[Tensor, Tensor]:
    return attend(
        AttentionArguments(
            *(x.q, x.k, x.v, x.cu_seqlens_q, x.scale, x.cu_seqlens_k),
            causal=x.causal,
            window=x.window,
            lookahead=x.lookahead,
            sinks=x.sinks,
        )
    )
