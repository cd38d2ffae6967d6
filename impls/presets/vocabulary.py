"""What kernels call their parameters, and the value that each has in a case."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sparsecheck.impls.adapter.view import CaseView, Tensors, cu_seqlens_argument
from sparsecheck.impls.presets.table import Preset
from sparsecheck.spec.operators import OPERATORS

_SYNONYMS = {
    "q": ("query",),
    "k": ("key", "k_cache", "kv", "kv_cache"),
    "v": ("value", "v_cache"),
    "block_indices": ("indices",),
    "columns": ("v_idx",),
    "diagonals": ("s_idx",),
    "sinks": ("s_aux", "learnable_sink"),
    "block_table": ("page_table",),
    "chunk": ("attention_chunk",),
    "scale": ("sm_scale", "softmax_scale"),
    "causal": ("is_causal",),
    "block_size": ("block_size_M", "block_size_N"),
    "value_dim": ("d_v",),
    "splits": ("num_splits",),
    "capacity": ("max_cache_seqlen",),
    "width": ("max_selected_blocks",),
    "q_len": ("max_seqlen_q",),
    "k_len": ("max_seqlen_k",),
}
_MEANINGS = {name: meaning for meaning, names in _SYNONYMS.items() for name in names}


def _query_offsets(case: CaseView, t: Tensors) -> Tensor | None:
    """Decoding has none of its own."""
    if not OPERATORS[case.op].is_cached:
        return t.cu_seqlens
    return case.q_len * torch.arange(case.sequences + 1, dtype=torch.int32, device=case.device)


def _attn_mask(case: CaseView, t: Tensors) -> Tensor | None:
    """[B, Hq or 1, Tq or 1, Tk]. It is boolean, unless the case has a bias."""
    shown: list[Tensor] = []
    if t.key_mask is not None:
        by_head = t.key_mask[:, :, None, : case.k_len].repeat_interleave(case.group, dim=1)
        shown.append(by_head[:, :1] if (by_head == by_head[:, :1]).all() else by_head)
    if t.tree_mask is not None:
        own = t.tree_mask[:, None, : case.q_len, : case.q_len]
        shown.append(torch.nn.functional.pad(own, (case.k_len - case.q_len, 0), value=True))
    if not shown:
        bias: Tensor | None = t.bias
        return bias
    mask = functools.reduce(torch.logical_and, shown)
    return mask if t.bias is None else torch.where(mask, t.bias, -math.inf)


# Any other meaning is an attribute of the tensors, or else of the case.
_DERIVED: dict[str, Callable[[CaseView, Any], Any]] = {
    "cu_seqlens": lambda case, t: cu_seqlens_argument(t),
    "cu_seqlens_q": _query_offsets,
    "scale_group": lambda case, t: case.fp8 if isinstance(case.fp8, int) else None,
    "grain": lambda case, t: 1 if OPERATORS[case.op].by_token else case.block_size,
    "is_latent": lambda case, t: OPERATORS[case.op].is_latent,
    "counts_repeats": lambda case, t: OPERATORS[case.op].by_token,
    "max_seqlen": lambda case, t: max(case.q_len, case.k_len),
    "left_padded": lambda case, t: case.cache == "left",
    # In FlashAttention, a left-padded sequence's length counts its padding.
    "cache_leftpad": lambda case, t: (
        case.capacity - t.cache_seqlens if case.cache == "left" else None
    ),
    "cache_ends": lambda case, t: (
        torch.full_like(t.cache_seqlens, case.capacity) if case.cache == "left" else t.cache_seqlens
    ),
    # Under ALiBi, FlashAttention's LSE is shifted on some paths and not on others.
    "return_softmax_lse": lambda case, t: not case.alibi,
    "attn_mask": _attn_mask,
    "enable_gqa": lambda case, t: case.group > 1,
    "lookahead": lambda case, t: None if case.causal else case.lookahead,
    "window_size": lambda case, t: (
        (case.window or 0) - 1,
        0 if case.causal else case.lookahead or -1,
    ),
}
# Any other is needed unless it is None or false.
_IS_NEEDED: dict[str, Callable[[CaseView], Any]] = {
    "causal": lambda case: not case.causal,
    "scale": lambda case: not math.isclose(case.scale, case.head_dim**-0.5),
    "block_size": lambda case: case.block_size != 64,
    "window_size": lambda case: case.window or case.lookahead,
    **dict.fromkeys(("splits", "capacity", "width", "return_softmax_lse"), lambda case: False),
}


def meaning_of(name: str, preset: Preset) -> str:
    return preset.meanings.get(name) or _MEANINGS.get(name, name)


def value_of(name: str, preset: Preset, case: CaseView) -> Any:
    value = _own_value(name, preset, case)
    return preset.when_off.get(name) if value is None else value


def _own_value(name: str, preset: Preset, case: CaseView) -> Any:
    meaning, t = meaning_of(name, preset), case.tensors(preset.layout)
    if meaning in _DERIVED:
        return _DERIVED[meaning](case, t)
    value = getattr(t if hasattr(t, meaning) else case, meaning)
    if preset.repeats_kv and meaning in ("k", "v", "block_mask"):
        return value.repeat_interleave(case.heads // value.shape[1], dim=1)
    return value[:, 0] if (preset.op, meaning) == ("indexer", "k") else value


def is_needed(name: str, preset: Preset, case: CaseView) -> bool:
    """Whether a kernel that is not told this would answer another question."""
    if test := _IS_NEEDED.get(meaning_of(name, preset)):
        return bool(test(case))
    value = _own_value(name, preset, case)
    return value is not None and value is not False
