"""All of NSA: compression, selection, the window and the gates."""

from typing import NamedTuple

from torch import Tensor


class FullNsaArguments(NamedTuple):
    """Our functions return a dict of out and the stages that lead to it.

    k_cmp, v_cmp: [blocks of all sequences, Hkv, channels]; indices: [query tokens, Hkv, top_k];
    out, o_cmp, o_slc and, with a window, o_swa: [query tokens, Hq, Dv].
    """

    q: Tensor  # [query tokens, Hq, D]
    k: Tensor  # [key tokens, Hkv, D]
    v: Tensor  # [key tokens, Hkv, Dv]
    g_cmp: Tensor  # [query tokens, Hq]
    g_slc: Tensor  # likewise
    g_swa: Tensor | None  # likewise; None without a window
    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor
    block_size: int
    top_k: int
    window: int | None
    scale: float
