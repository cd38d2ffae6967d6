"""The signatures of our general functions: attention with every feature, and merging."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor


class AttentionArguments(NamedTuple):
    """Our functions return out [query tokens, Hq, Dv] and float32 LSE [query tokens, Hq].

    Query i of a sequence sits at p = (query_offset + i + 1) // key_stride - 1, rounded down, and
    sees key j if every mask shows it. Its logit is scale × q · k, capped, then through `score_mod`,
    then with ALiBi and the bias. Tensors may have any strides. Tq and Tk are at least
    the longest sequence's lengths. There are no gradients with a cache or with fp8.
    """

    q: Tensor  # [query tokens, Hq, D]
    k: Tensor  # [key tokens, Hkv, D], [sequences, capacity, Hkv, D] or [pages, page size, Hkv, D]
    v: Tensor  # likewise, with Dv
    cu_seqlens_q: Tensor  # [sequences + 1]
    scale: float
    cu_seqlens_k: Tensor | None = None  # or else K and V lie in a cache
    num_splits: int = 1  # parts into which each query's keys are divided, and which are merged

    cache_seqlens: Tensor | None = None  # [sequences], without the new keys
    block_table: Tensor | None = None  # [sequences, pages for each]
    left_padded: bool = False  # key j lies at place capacity - length + j, and otherwise at j
    k_new: Tensor | None = None  # [query tokens, Hkv, D] in k's dtype, first written to the cache
    v_new: Tensor | None = None

    # k and v may be float8_e4m3fn, and then stand for their products with these float32 scales:
    # [1], [Hkv], or shaped as k is, with a last axis of 1 or of one for each `scale_group`.
    k_scale: Tensor | None = None
    v_scale: Tensor | None = None
    scale_group: int | None = None  # channels

    causal: bool = True  # j <= p
    window: int | None = None  # j > p - window
    lookahead: int | None = None  # without `causal`: j <= p + lookahead
    chunk: int | None = None  # j // chunk == p // chunk
    key_stride: int | None = None  # None is 1
    query_offset: int | None = None  # None is key_stride × keys - queries, of each sequence
    # [sequences, Tq, Tq]. Entry [i, n] is for key keys - queries + n. All earlier keys are shown.
    tree_mask: Tensor | None = None
    key_mask: Tensor | None = None  # [sequences, Hkv, Tk]

    block_size: int = 64  # blocks count places, so left padding can end inside one
    block_indices: Tensor | None = None  # [query tokens, Hkv or Hq, slots]; any other id is padding
    block_counts: Tensor | int | None = None  # [query tokens, those heads]
    block_mask: Tensor | None = None  # [sequences, Hkv or Hq, rows, blocks], in place of indices
    query_block: int = 1  # queries that share a row of `block_mask`
    block_lengths: Tensor | None = None  # [sequences, blocks]: only so many places of each count

    softcap: float | None = None  # c × tanh(logit / c)
    alibi_slopes: Tensor | None = None  # [Hq] or [sequences, Hq], float32: -slope × |p - j|
    bias: Tensor | None = None  # [query tokens, Hq, Tk]; -inf hides a key
    sinks: Tensor | None = None  # [Hq]: logits without a value, unscaled

    mask_mod: Callable[..., Tensor] | None = None  # FlexAttention's, with b as the sequence
    score_mod: Callable[..., Tensor] | None = None

    # Only dense torch takes the rest.
    columns: Tensor | None = None  # [sequences, Hq, count], as in vertical-slash
    diagonals: Tensor | None = None
    is_latent: bool = False  # v is the first channels of k
    k_rope: Tensor | None = None  # a latent's later channels, where the first are in fp8
    counts_repeats: bool = False  # a block that a list names twice counts twice, and otherwise once


class MergeArguments(NamedTuple):
    """Our functions return out [tokens, Hq, Dv] and float32 LSE [tokens, Hq].

    A part whose LSE is -inf is empty, and its out is dead memory. Any strides will do.
    """

    partial_out: Tensor  # [tokens, Hq, parts, Dv]
    partial_lse: Tensor  # [tokens, Hq, parts], float32
