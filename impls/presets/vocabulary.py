"""What kernels call their parameters, and the value that each has in a case."""

import math
from collections.abc import Callable
from typing import Any

from sparsecheck.impls.adapter.view import CaseView, Tensors, cu_seqlens_argument
from sparsecheck.impls.presets.table import Preset

_SYNONYMS = {
    "q": ("query",),
    "k": ("key", "k_cache", "kv", "kv_cache"),
    "v": ("value", "v_cache"),
    "block_indices": ("indices",),
    "columns": ("v_idx",),
    "diagonals": ("s_idx",),
    "sinks": ("s_aux", "learnable_sink"),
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
# Any other meaning is an attribute of the tensors, or else of the case.
_DERIVED: dict[str, Callable[[CaseView, Tensors], Any]] = {
    "cu_seqlens": lambda case, t: cu_seqlens_argument(t),
    "cu_seqlens_q": lambda case, t: t.cu_seqlens,
    "max_seqlen": lambda case, t: max(case.q_len, case.k_len),
    "left_padded": lambda case, t: case.cache == "left",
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
    **dict.fromkeys(("splits", "capacity", "width"), lambda case: False),
}


def meaning_of(name: str, preset: Preset) -> str:
    return preset.meanings.get(name) or _MEANINGS.get(name, name)


def value_of(name: str, preset: Preset, case: CaseView) -> Any:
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
    value = value_of(name, preset, case)
    return value is not None and value is not False
