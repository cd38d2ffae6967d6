"""Tables and masks as the flat lists, with offsets, that SGLang and FlashInfer take."""

import torch
from torch import Tensor

from sparsecheck.impls.adapter.view import Tensors


def offsets(lengths: Tensor) -> Tensor:
    """[rows] lengths give int32 [rows + 1]."""
    return torch.nn.functional.pad(lengths.cumsum(0), (1, 0)).int()


def row_slices(table: Tensor, starts: Tensor | int, ends: Tensor) -> Tensor:
    """Each row of [rows, width] from its start to its end, one after another."""
    columns = torch.arange(table.shape[1], device=table.device)[:, None]
    return table[((columns >= starts) & (columns < ends)).T]


def tree_masks(t: Tensors, causal: bool) -> Tensor:
    """Each sequence's [Tq, Tk], one after another. Such a mask replaces causality."""
    assert t.cu_seqlens is not None
    assert t.cache_seqlens is not None
    trees = t.tree_mask.bool().tril() if causal else t.tree_mask.bool()
    sequences = zip(trees, t.cu_seqlens.diff().tolist(), t.cache_seqlens.tolist(), strict=True)
    masks = [
        torch.nn.functional.pad(tree[:q_len, :q_len], (k_len - q_len, 0), value=True).flatten()
        for tree, q_len, k_len in sequences
    ]
    return torch.cat(masks)
