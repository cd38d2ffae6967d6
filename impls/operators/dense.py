"""Flash attention, with a window and sinks."""

from typing import NamedTuple

from torch import Tensor


class DenseArguments(NamedTuple):
    """Our functions return out [query tokens, Hq, Dv] and LSE [query tokens, Hq].

    The last query sits at the last key. A sink enters the denominator and the LSE, unscaled.
    """

    q: Tensor  # [query tokens, Hq, D]
    k: Tensor  # [key tokens, Hkv, D]
    v: Tensor  # [key tokens, Hkv, Dv]
    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor
    max_seqlen_q: int
    max_seqlen_k: int
    scale: float
    causal: bool = True
    window: int | None = None  # a query at p sees key j only if j > p - window
    lookahead: int | None = None  # without `causal`, only if j <= p + lookahead
    sinks: Tensor | None = None  # [Hq]
