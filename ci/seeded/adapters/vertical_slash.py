"""Public `vertical-slash` kernels, at sizes that suit a CPU."""

# mypy: disable-error-code="import-not-found"

from itertools import product

import torch
from layouts import listed
from minference_inputs import MINFERENCE_SIZES, with_a_spare_tile
from torch import Tensor
from torch.nn.functional import pad

import sparsecheck
from sparsecheck import CaseView, Domain


def _tiles(diagonals: list[int], end: int, size: int) -> list[int]:
    """The first keys of the tiles for the `size` queries before `end`."""
    firsts, reached = [], 0
    for diagonal in sorted(diagonals, reverse=True):
        if diagonal < end and (needed := max(end - diagonal, size)) > reached:
            firsts.append(max(reached, needed - size))
            reached = firsts[-1] + size
    return firsts


def _seen_keys(columns: Tensor, diagonals: Tensor, case: CaseView) -> Tensor:
    """[sequences, heads, query tiles, keys], with the keys padded to whole tiles."""
    size = case.block_size
    shape = case.sequences, case.heads, -(-case.q_len // size)
    mask = columns.new_zeros(*shape, shape[2] * size, dtype=torch.bool)
    for at in product(*map(range, shape)):
        end = (at[2] + 1) * size
        mask[at][columns[at[:2]].long()] = True
        for first in _tiles(diagonals[at[:2]].tolist(), end, size):
            mask[at][first : first + size] = True
        mask[at][end:] = False
    return mask


def _lists(columns: Tensor, diagonals: Tensor, rows: int, size: int) -> list[Tensor]:
    """What MInference's CUDA extension gives: counts and lists of tiles, then of other columns."""
    shape = (*columns.shape[:2], rows)
    widths = (), diagonals.shape[2:], (), columns.shape[2:]
    lists = [columns.new_zeros((*shape, *width), dtype=torch.int32) for width in widths]
    for at in product(*map(range, shape)):
        tiles = _tiles(diagonals[at[:2]].tolist(), (at[2] + 1) * size, size)
        covered = {key for first in tiles for key in range(first, first + size)}
        others = sorted({key for key in columns[at[:2]].tolist() if key < tiles[-1]} - covered)
        for (counts, slots), keys in (lists[:2], tiles), (lists[2:], others):
            counts[at] = len(keys)
            slots[at][: len(keys)] = torch.tensor(keys)
    return lists


# The kernel has one KV head for each query head, and takes any type but bf16 for fp16.
MINFERENCE_MIXED = Domain(
    op="vertical-slash",
    dtype="fp16",
    head_dim=(32, 64),
    value_dim="same",
    group=1,
    kv_heads="1..3",
    length="1..600",
    sequences="1..3",
    strided=False,
)


@sparsecheck.adapter(MINFERENCE_MIXED, backward=False)
def minference_mixed(case: CaseView) -> Tensor:
    """MInference's Triton kernel, on tensors padded to whole tiles as its own caller pads them."""
    from minference.ops.pit_sparse_flash_attention_v2 import _triton_mixed_sparse_attention

    t, size = case.tensors("bhtd"), case.block_size
    q, k, v = (pad(x, (0, 0, 0, -case.q_len % size)) for x in (t.q, t.k, t.v))
    lengths = q.new_full((case.sequences,), case.q_len, dtype=torch.int32)
    lists = _lists(t.columns, t.diagonals, q.shape[2] // size, size)
    out: Tensor = _triton_mixed_sparse_attention(q, k, v, lengths, *lists, case.scale, size, size)
    return out[:, :, : case.q_len]


@sparsecheck.adapter(Domain(op="vertical-slash", **MINFERENCE_SIZES), backward=False)
def minference_columns(case: CaseView) -> Tensor:
    """MInference's first kernel, which takes every key as a column."""
    from minference.ops.pit_sparse_flash_attention import triton_sparse_forward

    t, size, inputs = case.tensors("bhtd"), case.block_size, with_a_spare_tile(case)
    keys, counts = listed(pad(_seen_keys(t.columns, t.diagonals, case), (0, size, 0, 1)))
    out: Tensor = triton_sparse_forward(*inputs, counts, keys.int(), case.scale, size, size)
    return out[:, :, : case.q_len]


MTRAINING = Domain(
    op="vertical-slash",
    head_dim=(32, 64),
    value_dim="same",
    group="1..2",
    kv_heads="1..2",
    length="1..400",
    sequences="1..2",
    strided=False,
)


@sparsecheck.adapter(MTRAINING, backward=False)
def mtraining(case: CaseView) -> tuple[Tensor, Tensor]:
    """MTraining's kernel. Its tiles are aligned, so the keys of a partial one go as columns."""
    from minference.ops import pit_sparse_flash_attention_v3 as module

    t, size = case.tensors("bthd"), case.block_size
    assert t.columns is not None
    assert t.diagonals is not None
    q, k, v = (pad(x, (0, 0, 0, 0, 0, -case.q_len % size)) for x in (t.q, t.k, t.v))
    mask = _seen_keys(t.columns, t.diagonals, case)
    whole = mask.unflatten(3, (-1, size)).all(dim=4)
    keys, counts = listed(mask & ~whole.repeat_interleave(size, dim=3))
    lists = keys.int(), pad(counts[..., None], (1, 0)), *module.convert_blockmask(whole, size, size)
    out, lse = module.block_bar_attn_fwd(q, k, v, None, None, case.scale, *lists, size)
    return out[:, : case.q_len], lse.mT[:, : case.q_len]
