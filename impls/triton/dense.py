"""Flash attention with a window and sinks, in Triton. `presets.signatures` has the arguments."""

from torch import Tensor

from sparsecheck.impls.presets.signatures import DenseArguments, takes
from sparsecheck.impls.triton.range_attention import RangePlan, range_attention
from sparsecheck.impls.triton.ranges import key_ranges, locate_queries


@takes(DenseArguments)
def triton_dense(x: DenseArguments) -> tuple[Tensor, Tensor]:
    sequences = locate_queries(x.cu_seqlens_q, x.cu_seqlens_k, len(x.q))
    plan = RangePlan(
        ranges=key_ranges(sequences, x.window, lookahead=0 if x.causal else x.lookahead),
        q_starts=sequences.q_starts,
        k_starts=sequences.k_starts,
        most_queries=x.max_seqlen_q,
        most_keys=x.max_seqlen_k,
        scale=float(x.scale),
    )
    return range_attention(x.q, x.k, x.v, plan, x.sinks)
