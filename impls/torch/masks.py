"""Each way to select keys, as a dense mask."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

# A sequence's number and `distances` [Tq, 1, Tk] give [Tq, heads or 1, Tk]: whether each key is
# seen, or how often it counts.
Mask = Callable[[int, Tensor], Tensor]


def band(causal: bool, window: int | None = None, lookahead: int | None = None) -> Mask:
    ahead = 0 if causal else torch.inf if lookahead is None else lookahead
    return lambda number, behind: (behind < (window or torch.inf)) & (-behind <= ahead)


def listed_blocks(lists: Sequence[Tensor], size: int, origins: Sequence[int] = ()) -> Mask:
    """lists: [Tq, heads, slots] for each sequence."""

    def mask(number: int, behind: Tensor) -> Tensor:
        blocks = _blocks_of_keys(behind, size, origins[number] if origins else 0)
        shown = behind.new_zeros(*lists[number].shape[:2], len(blocks), dtype=torch.bool)
        for ids in lists[number].unbind(2):
            shown |= ids[..., None] == blocks
        return shown

    return mask


def listed_keys(lists: Sequence[Tensor]) -> Mask:
    """lists: [Tq, heads, slots] for each sequence. A key counts as often as it is named."""

    def mask(number: int, behind: Tensor) -> Tensor:
        ids, keys = lists[number].long(), behind.shape[2]
        ids = ids.where((ids >= 0) & (ids < keys), keys)
        times = ids.new_zeros(*ids.shape[:2], keys + 1).scatter_add(2, ids, torch.ones_like(ids))
        return times[..., :-1]

    return mask


def flagged_blocks(flags: Tensor, size: int, step: int, origins: Sequence[int] = ()) -> Mask:
    """flags: [sequences, heads, rows, blocks], with a row for every `step` queries."""

    def mask(number: int, behind: Tensor) -> Tensor:
        blocks = _blocks_of_keys(behind, size, origins[number] if origins else 0)
        rows = torch.arange(len(behind), device=behind.device) // step
        return flags[number].bool().transpose(0, 1)[rows][..., blocks]

    return mask


def lines(columns: Tensor, diagonals: Tensor, size: int) -> Mask:
    """columns, diagonals: [sequences, Hq, count]."""

    def mask(number: int, behind: Tensor) -> Tensor:
        by_head = zip(columns[number].tolist(), diagonals[number].tolist(), strict=True)
        masks = [_lines_of_head(*its_own, len(behind), size) for its_own in by_head]
        return torch.stack(masks, dim=1).to(behind.device)

    return mask


def _blocks_of_keys(behind: Tensor, size: int, origin: int) -> Tensor:
    return (origin + torch.arange(behind.shape[2], device=behind.device)) // size


def _lines_of_head(columns: list[int], diagonals: list[int], tokens: int, size: int) -> Tensor:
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
