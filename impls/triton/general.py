"""Attention with every feature, in Triton. `presets.general` has the arguments."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from sparsecheck.impls.presets.general import AttentionArguments
from sparsecheck.impls.presets.mod_tables import Queries, fold_mask_mod, fold_score_mod
from sparsecheck.impls.presets.packed import dense, require_tileable
from sparsecheck.impls.presets.signatures import takes
from sparsecheck.impls.triton.operands import runnable
from sparsecheck.impls.triton.plan import make_plan
from sparsecheck.impls.triton.range_attention import Grid, range_attention
from sparsecheck.impls.triton.ranges import Sequences, locate_queries
from sparsecheck.impls.triton.storage import append_to_cache, fp8_as_bytes

_TORCH_ONLY = "columns", "diagonals", "is_latent", "k_rope", "counts_repeats"


@takes(AttentionArguments)
def triton_attention(x: AttentionArguments) -> tuple[Tensor, Tensor]:
    for name in _TORCH_ONLY:
        if getattr(x, name) is not AttentionArguments._field_defaults[name]:
            raise NotImplementedError(f"{name} is given; expected it only with dense torch")
    return attend_from(_locate(x), x)


def attend_from(sequences: Sequences, x: AttentionArguments) -> tuple[Tensor, Tensor]:
    """As `triton_attention`, with the caller's sequences and positions."""
    require_tileable(x.q, x.v)
    (q,) = runnable(x.q)
    if x.k_new is not None:
        append_to_cache(x, sequences)
    k, v = (_readable(stored, q.dtype) for stored in (x.k, x.v))
    sinks = q.new_full(q.shape[1:2], -torch.inf) if x.sinks is None else x.sinks
    lengths = torch.stack([sequences.q_starts, sequences.k_starts]).diff()
    most_queries, most_keys = pad(lengths, (0, 1)).amax(dim=1).tolist()  # 0 for an empty batch
    grid = Grid(most_queries, most_keys, x.num_splits)

    def launch(x: AttentionArguments, **mod_tables: Tensor) -> tuple[Tensor, Tensor]:
        plan = make_plan(x._replace(k=k, v=v), sequences, most_keys, **mod_tables)
        out, lse = range_attention(q, k, v, dense(sinks.float()), plan, grid)
        return out.to(x.q.dtype), lse

    queries = Queries(sequences.of_query, sequences.query_numbers(), lengths[1][sequences.of_query])
    x = fold_mask_mod(x, queries)
    if not (x.score_mod and len(q)):
        return launch(x)
    rescored, derivatives = fold_score_mod(x, queries, lambda table: launch(x, record=table))
    return launch(rescored, derivatives=derivatives)


def _locate(x: AttentionArguments) -> Sequences:
    if x.cache_seqlens is None:
        assert x.cu_seqlens_k is not None
        k_starts = x.cu_seqlens_k
    else:
        k_starts = pad(x.cache_seqlens.cumsum(dim=0), (1, 0))
        if x.k_new is not None:
            k_starts = k_starts + x.cu_seqlens_q
    sequences = locate_queries(x.cu_seqlens_q, k_starts, len(x.q))
    stride, offset = x.key_stride or 1, x.query_offset
    offsets = stride * sequences.k_starts.diff().long() - sequences.q_starts.diff()
    ahead = offsets[sequences.of_query] if offset is None else offset
    return sequences._replace(positions=(ahead + sequences.query_numbers() + 1) // stride - 1)


def _readable(stored: Tensor, dtype: torch.dtype) -> Tensor:
    """K or V where it lies, unless float32 stands in for it or its channels lie apart."""
    stored = fp8_as_bytes(stored) if stored.itemsize == 1 else stored.to(dtype)
    return stored if stored.stride(-1) == 1 else stored.contiguous()
