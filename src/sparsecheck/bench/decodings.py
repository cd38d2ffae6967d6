"""The contests of decoding from a cache: sparse, and dense for comparison."""

from typing import Any

import torch
from torch import Tensor

from sparsecheck.bench.contest import Attend, Contest, imported, in_both_languages, normal
from sparsecheck.bench.shapes import (
    BLOCK,
    CACHE,
    DECODE_BATCH,
    DECODE_SPLITS,
    DENSITY,
    DIM,
    GROUP,
    KV_HEADS,
)
from sparsecheck.spec.case import Case

_JUDGED = slice(None, None, 21)  # with the first and the last: the host would need 17 GB for all


def _inputs(device: str) -> list[Tensor]:
    cache = DECODE_BATCH, CACHE, KV_HEADS, DIM
    q, k, v = normal((DECODE_BATCH, KV_HEADS * GROUP, DIM), cache, cache, device=device)
    return [q, k, v, torch.full((DECODE_BATCH,), CACHE, dtype=torch.int32, device=device)]


def sparse(device: str) -> Contest:
    q, k, v, lengths = _inputs(device)
    ranks = torch.rand(DECODE_BATCH, KV_HEADS, CACHE // BLOCK, device=device)
    indices = ranks.topk(round(DENSITY * CACHE / BLOCK)).indices.sort().values.int()

    def ours(function: Any) -> Attend:
        arguments = q, k, v, lengths, BLOCK, DIM**-0.5, indices
        return lambda: {"out": function(*arguments, num_splits=DECODE_SPLITS)[0]}

    tensors = {"q": q, "k": k, "v": v, "cache_seqlens": lengths, "block_indices": indices}
    judged: dict[str, Any] = {name: x[_JUDGED] for name, x in tensors.items()}
    return Contest(
        lambda: Case.of("decode", **judged, block_size=BLOCK),
        in_both_languages("decode", ours),
        2 * indices.numel() * BLOCK * DIM * k.element_size(),
        _JUDGED,
        is_replayed=True,
    )


def dense(device: str) -> Contest:
    q, k, v, lengths = _inputs(device)
    starts = torch.arange(DECODE_BATCH + 1, dtype=torch.int32, device=device)
    q_rows = {"cu_seqlens_q": starts, "max_seqlen_q": 1}
    k_rows = {"cu_seqlens_k": starts * CACHE, "max_seqlen_k": CACHE}

    def fa3() -> Attend:
        function = imported("vllm.vllm_flash_attn.flash_attn_interface", "flash_attn_varlen_func")
        packed = q, k.flatten(0, 1), v.flatten(0, 1)
        return lambda: {"out": function(*packed, **q_rows, **k_rows, fa_version=3)}

    tensors = {"q": q[:, None], "k": k, "v": v, "cache_seqlens": lengths}
    judged: dict[str, Any] = {name: x[_JUDGED] for name, x in tensors.items()}
    return Contest(
        lambda: Case.of("attention", **judged),
        {"FA3": fa3},
        2 * k.nbytes,
        _JUDGED,
        is_replayed=True,
    )
