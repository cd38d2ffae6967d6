"""Which keys each query sees, as a dense mask."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from sparsecheck.impls.presets.general import AttentionArguments
from sparsecheck.impls.torch.keys import Sequence


def times_seen(x: AttentionArguments, s: Sequence) -> Tensor:
    """[Tq, 1, Hkv or Hq, Tk]: whether each key is seen, or how often it counts."""
    seen = s.q.new_ones(len(s.q), 1, len(s.k), dtype=torch.bool)
    for mask in _masks(x, s):
        heads = max(seen.shape[1], mask.shape[1])
        seen, mask = (m.repeat_interleave(heads // m.shape[1], dim=1) for m in (seen, mask))
        seen = seen * mask
    return seen


def over_pairs(mod: Callable[..., Tensor], s: Sequence, *scores: Tensor) -> Tensor:
    """A function of FlexAttention's, at every [Tq, Hq, Tk] of a sequence."""
    shape = len(s.q), s.q.shape[1], len(s.k)
    queries, heads, keys = torch.meshgrid(
        *(torch.arange(size, device=s.q.device) for size in shape), indexing="ij"
    )
    if not keys.numel():
        return scores[0] if scores else keys.bool()
    arguments = *scores, torch.full_like(keys, s.number), heads, queries, keys
    results: Tensor = torch.vmap(mod)(*(each.flatten() for each in arguments))
    return results.view(shape)


def _masks(x: AttentionArguments, s: Sequence) -> Iterator[Tensor]:
    """Each is [Tq or 1, heads or 1, Tk]."""
    (q_len, k_len), behind = (len(s.q), len(s.k)), s.positions - s.keys
    ahead = 0 if x.causal else torch.inf if x.lookahead is None else x.lookahead
    yield (behind < (x.window or torch.inf)) & (-behind <= ahead)
    if x.chunk:
        yield s.keys // x.chunk == s.positions // x.chunk
    if x.tree_mask is not None and q_len:
        among_new = s.keys - (k_len - q_len)
        yield (x.tree_mask[s.number, :q_len, among_new.clamp(min=0)].bool() | (among_new < 0))[
            :, None
        ]
    if x.key_mask is not None:
        yield x.key_mask[None, s.number, :, :k_len].bool()
    blocks = s.places // x.block_size
    if x.block_lengths is not None:
        yield (s.places % x.block_size < x.block_lengths[s.number, blocks])[None, None]
    if x.block_mask is not None:
        rows = torch.arange(q_len, device=s.q.device) // x.query_block
        own = x.block_mask[s.number].bool()
        yield (own if own.ndim == 3 else own[:, None]).transpose(0, 1)[rows][..., blocks]
    if x.block_indices is not None:
        yield _listed(x, x.block_indices[s.rows].long(), s.rows, blocks)
    if x.columns is not None and x.diagonals is not None:
        by_head = zip(x.columns[s.number].tolist(), x.diagonals[s.number].tolist(), strict=True)
        yield torch.stack([_lines(*own, q_len, x.block_size) for own in by_head], 1).to(s.q.device)
    if x.bias is not None:
        yield x.bias[s.rows, :, :k_len] > -torch.inf
    if x.mask_mod:
        yield over_pairs(x.mask_mod, s).bool()


def _listed(x: AttentionArguments, ids: Tensor, rows: slice, blocks: Tensor) -> Tensor:
    """ids: [Tq, heads, slots]; blocks: [Tk], ascending."""
    spare = int(blocks[-1]) + 1 if len(blocks) else 0
    is_live = (ids >= 0) & (ids < spare)
    if x.block_counts is not None:
        counts = (
            x.block_counts if isinstance(x.block_counts, int) else x.block_counts[rows, :, None]
        )
        is_live &= torch.arange(ids.shape[2], device=ids.device) < counts
    times = ids.new_zeros(*ids.shape[:2], spare + 1)
    times.scatter_add_(2, ids.where(is_live, spare), torch.ones_like(ids))
    return (times if x.counts_repeats else times > 0)[..., blocks]


def _lines(columns: list[int], diagonals: list[int], tokens: int, size: int) -> Tensor:
    """[T, T]. Each diagonal must have the last key that it reaches in a tile of queries covered."""
    mask = torch.zeros(tokens, tokens, dtype=torch.bool)
    mask[:, columns] = True
    for top in range(0, tokens, size):
        covered = 0
        for last in sorted(top + size - 1 - d for d in diagonals):
            if last >= covered:
                first = max(covered, last + 1 - size)
                covered = first + size
                mask[top : top + size, first:covered] = True
    return mask
