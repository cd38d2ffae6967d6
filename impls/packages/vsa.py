"""The sparse branch of FastVideo's Video Sparse Attention: tiles, of which only a part is real."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from sparsecheck.impls.adapter.view import CaseView
from sparsecheck.impls.packages.preset import Function, Package, package_preset
from sparsecheck.recipes.domain import Domain

VSA = Package("fastvideo-kernel", ("0.3.5",))
# q, k, v, the mask [batch, H, query tiles, key tiles], and the real keys in each tile [key tiles]
Batch = tuple[Tensor, Tensor, Tensor, Tensor, Tensor]


def _tiles_of(size: int) -> Domain:
    return Domain(
        op="mask2d",
        layout="batched",
        dtype="bfloat16",  # P is cast to it
        head_dim=(64, 128),  # its models'
        value_dim="same",
        group=1,
        causal=False,
        scale="default",
        block_size=size,
        ragged=False,  # both lengths are padded to whole tiles
        query_multiple=size,
        queries="same,fewer,more",
        variable_blocks=(False, True),
        static="head_dim",
    )


def _batches(case: CaseView) -> Iterator[Batch]:
    """One list of sizes serves a whole batch, so a sequence with its own is a batch of one."""
    t = case.tensors("bhtd")
    assert t.block_mask is not None
    if t.block_lengths is None:
        whole = torch.full(t.block_mask.shape[3:], case.block_size, device=case.device)
        yield t.q, t.k, t.v, t.block_mask, whole.int()
    else:
        alone = (x.split(1) for x in (t.q, t.k, t.v, t.block_mask))
        yield from zip(*alone, t.block_lengths, strict=True)


def _out(case: CaseView, attend: Callable[..., Any]) -> Tensor:
    """What they return second is laid out as the back end likes."""
    return torch.cat([attend(*batch)[0] for batch in _batches(case)])


def _lists(mask: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's tiles [..., key tiles], padded with -1, and their count [...]."""
    is_live, tiles = mask.int().sort(dim=-1, descending=True, stable=True)
    return tiles.where(is_live == 1, -1).int().contiguous(), mask.sum(dim=-1).int()


def _by_mask(function: Function, case: CaseView, names: str) -> Tensor:
    return _out(case, lambda *batch: function(**dict(zip(names.split(), batch, strict=True))))


_BY_64 = "q k v block_map variable_block_sizes"
_BY_128 = "q k v logical_block_map_128 logical_variable_block_sizes_128"
_BY_256 = "q k v logical_block_map_256 logical_variable_block_sizes_256"
_SMALL, _LARGE = "fastvideo_kernel.block_sparse_attn", "fastvideo_kernel.block_sparse_attn_256"


@package_preset(VSA, f"{_SMALL}:block_sparse_attn", _BY_64, _tiles_of(64), backward=True)
def block_sparse_attn(function: Function, case: CaseView) -> Any:
    """Tiles of 64, from a mask."""
    return _by_mask(function, case, _BY_64)


@package_preset(VSA, f"{_LARGE}:block_sparse_attn_128", _BY_128, _tiles_of(128), backward=True)
def block_sparse_attn_128(function: Function, case: CaseView) -> Any:
    """Tiles of 128, from a mask."""
    return _by_mask(function, case, _BY_128)


@package_preset(VSA, f"{_LARGE}:block_sparse_attn_256", _BY_256, _tiles_of(256), backward=True)
def block_sparse_attn_256(function: Function, case: CaseView) -> Any:
    """Tiles of 256, from a mask."""
    return _by_mask(function, case, _BY_256)


@package_preset(
    VSA,
    f"{_SMALL}:block_sparse_attn_from_indices",
    "q k v q2k_idx q2k_num variable_block_sizes",
    _tiles_of(64),
    backward=True,
)
def block_sparse_attn_from_indices(function: Function, case: CaseView) -> Any:
    """Tiles of 64, from lists."""

    def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, sizes: Tensor) -> Any:
        tiles, counts = _lists(mask)
        return function(q=q, k=k, v=v, q2k_idx=tiles, q2k_num=counts, variable_block_sizes=sizes)

    return _out(case, attend)


@package_preset(
    VSA,
    "fastvideo_kernel.triton_kernels.block_sparse_attn_triton:triton_block_sparse_attn_forward",
    "q k v q2k_index q2k_num variable_block_sizes",
    _tiles_of(64),
    lse_base="2",
)
def triton_forward(function: Function, case: CaseView) -> Any:
    """The Triton forward under them all, with its LSE. It alone runs without a GPU."""
    results = []
    for q, k, v, mask, sizes in _batches(case):
        tiles, counts = _lists(mask)
        lists = {"q2k_index": tiles, "q2k_num": counts, "variable_block_sizes": sizes}
        results.append(function(q=q, k=k, v=v, **lists))
    return tuple(map(torch.cat, zip(*results, strict=True)))
