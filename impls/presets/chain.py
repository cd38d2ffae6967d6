"""Join one implementation's four stages into DeepSeek V3.2's attention. It is bookkeeping only."""

from collections.abc import Callable

import torch
from torch import Tensor

from sparsecheck.impls.presets.signatures import DsaArguments, Function, takes

# [rows, channels] give their fp8 values, and float32 scales [rows].
Quantizer = Callable[[Tensor], tuple[Tensor, Tensor]]


def chained(quantize: Quantizer, indexer: Function, topk: Function, mla: Function) -> Function:
    def dsa(x: DsaArguments) -> dict[str, Tensor]:
        stages = {}
        for name, vectors in (("q", x.index_q), ("k", x.index_k)):
            stored, scales = quantize(vectors.flatten(0, 1))
            stages[f"{name}_scales"] = scales.view(vectors.shape[:2])
            stages[f"{name}_fp8"] = stored.view(vectors.shape)

        sequence = torch.repeat_interleave(x.cu_seqlens_q.diff().long(), output_size=len(x.q))
        from_the_end = x.cu_seqlens_q[sequence + 1] - 1 - torch.arange(len(x.q), device=x.q.device)
        starts, ends = x.cu_seqlens_k[sequence], (x.cu_seqlens_k[sequence + 1] - from_the_end).int()
        keys, weights = (stages["k_fp8"][:, 0], stages["k_scales"][:, 0]), x.index_weights
        logits = indexer(stages["q_fp8"], *keys, weights * stages["q_scales"], starts, ends)
        columns = topk(logits, starts, ends, x.top_k)
        indices = torch.where(columns < 0, -1, columns - starts[:, None])[:, None]
        out, lse = mla(x.q, x.kv, indices, x.cu_seqlens_q, x.cu_seqlens_k, x.value_dim, x.scale)
        return stages | {"logits": logits[:, None], "indices": indices, "out": out, "lse": lse}

    return takes(DsaArguments)(dsa)
