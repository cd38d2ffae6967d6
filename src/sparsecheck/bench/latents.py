"""The contests of MLA."""

from typing import Any

import torch
from torch import Tensor

from sparsecheck.bench.contest import (
    Attend,
    Contest,
    bounds_of,
    imported,
    in_both_languages,
    normal,
)
from sparsecheck.bench.shapes import (
    DECODE_BATCH,
    LATENT,
    MLA_HEADS,
    MLA_KEYS,
    MLA_QUERIES,
    PAGE,
    ROPE,
    TOP_K,
)
from sparsecheck.bench.surroundings import in_upstream
from sparsecheck.spec.case import Case
from sparsecheck.spec.importing import import_file

_FLASH_MLA = "vllm.third_party.flashmla.flash_mla_interface"


def prefill(device: str) -> Contest:
    q, kv = _latents((MLA_QUERIES, MLA_HEADS), (MLA_KEYS, 1), device=device)
    indices = torch.rand(MLA_QUERIES, 1, MLA_KEYS, device=device).topk(TOP_K).indices.int()
    scale = q.shape[-1] ** -0.5

    def ours(function: Any) -> Attend:
        arguments = q, kv, indices, bounds_of(q), bounds_of(kv), LATENT, scale
        return lambda: {"out": function(*arguments, causal=False)[0]}

    def flash_mla() -> Attend:
        function = imported(_FLASH_MLA, "flash_mla_sparse_fwd")
        return lambda: {"out": function(q, kv, indices, scale, LATENT)[0]}

    def example() -> Attend:
        """Its queries start after the last key, so that causality hides none."""
        module = import_file(
            in_upstream("deepseek_v32/sparse_mla_fwd_pipelined.py", "SPARSECHECK_UPSTREAM_2026")
        )
        arguments = q[None], kv[None], indices[None], MLA_KEYS, 1, scale
        return lambda: {"out": module.sparse_mla_fwd_interface(*arguments)[0][0]}

    tensors: dict[str, Any] = {"q": q[None], "k": kv[None], "block_indices": indices[None]}
    return Contest(
        lambda: Case.of("sparse-mla", **tensors, value_dim=LATENT, causal=False),
        in_both_languages("sparse_mla", ours)
        | {"FlashMLA": flash_mla, "TileLang's example": example},
        _operations(indices.numel()),
    )


def decoding(device: str) -> Contest:
    pages = DECODE_BATCH * MLA_KEYS // PAGE
    q, kv = _latents((DECODE_BATCH, MLA_HEADS), (pages, PAGE, 1), device=device)
    table = torch.randperm(pages, device=device).int().view(DECODE_BATCH, -1)
    lengths, scale = table.new_full((DECODE_BATCH,), MLA_KEYS), q.shape[-1] ** -0.5

    def ours(function: Any) -> Attend:
        return lambda: {"out": function(q, kv, lengths, LATENT, scale, table)[0]}

    def flash_mla() -> Attend:
        """It keeps its schedule from call to call, as it would from layer to layer."""
        function, schedule = (
            imported(_FLASH_MLA, n) for n in ("flash_mla_with_kvcache", "get_mla_metadata")
        )
        arguments = q[:, None], kv, table, lengths, LATENT, schedule()[0]
        return lambda: {"out": function(*arguments, softmax_scale=scale)[0][:, 0]}

    cache: dict[str, Any] = {"k": kv, "cache_seqlens": lengths, "block_table": table}
    return Contest(
        lambda: Case.of("mla-decode", q=q, **cache, value_dim=LATENT),
        in_both_languages("mla_decode", ours) | {"FlashMLA": flash_mla},
        _operations(DECODE_BATCH * MLA_KEYS),
        is_replayed=True,
    )


def _latents(*shapes: tuple[int, ...], device: str) -> list[Tensor]:
    return normal(*((*s, LATENT + ROPE) for s in shapes), device=device, dtype=torch.bfloat16)


def _operations(keys: int) -> int:
    """Summed over the tokens."""
    return keys * 2 * MLA_HEADS * (2 * LATENT + ROPE)
