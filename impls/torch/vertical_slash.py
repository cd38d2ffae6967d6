"""Attention under lists of columns and diagonals."""

import torch
from torch import Tensor

from sparsecheck.impls.presets.signatures import VerticalSlashArguments, takes
from sparsecheck.impls.torch.attention import attend, require_room


@takes(VerticalSlashArguments)
def torch_vertical_slash(x: VerticalSlashArguments) -> tuple[Tensor, Tensor]:
    batch, tokens, heads, _ = x.q.shape
    require_room(x.q, [tokens] * batch, [tokens] * batch)
    k, v = (t.float().repeat_interleave(heads // t.shape[2], dim=2) for t in (x.k, x.v))
    results = []
    for n, (columns, diagonals) in enumerate(
        zip(x.columns.tolist(), x.diagonals.tolist(), strict=True)
    ):
        masks = [
            _mask(*lines, tokens, x.block_size) for lines in zip(columns, diagonals, strict=True)
        ]
        mask = torch.stack(masks, dim=1).to(x.q.device)
        results.append(attend(x.q[n].float(), k[n], v[n], mask, x.scale))
    out, lse = map(torch.stack, zip(*results, strict=True))
    return out.to(x.q.dtype), lse


def _mask(columns: list[int], diagonals: list[int], tokens: int, size: int) -> Tensor:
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
    return mask.tril()
