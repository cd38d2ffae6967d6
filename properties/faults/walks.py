"""The orders in which kernels visit keys, and what an online softmax then holds."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from sparsecheck.properties.faults.mask_model import MaskModel
from sparsecheck.spec.arrays import Floats, Integers
from sparsecheck.spec.masks import Lines


class Walk(NamedTuple):
    """How an online softmax visits the keys, and how splits share them."""

    ascending: bool = False  # by key; otherwise by slot, or diagonals before columns
    tile: int | None = None  # keys at a time, if not a block. Of selected blocks, at most one
    backwards: bool = False
    joined: bool = False  # a tile may hold both the diagonals' last keys and the first columns
    division: str = "even"  # of the slots among splits
    after: Callable[[MaskModel], Any] | None = None  # the keys of an earlier loop, as one step

    def steps(self, at: MaskModel) -> Integers:
        """[Tq or 1, K]: equal for the keys of one tile, and larger for a later one."""
        tile, count = self.tile or at.size, len(at.keys)
        place = (at.origin + at.keys) % at.size if at.case.selection and at.size > 1 else at.keys
        steps = np.cumsum(place % tile == 0)[None]
        if at.problem.mask(Lines) and not self.ascending:
            slash, column = (x.cumsum(axis=1) for x in (at.slashes, at.columns & ~at.slashes))
            first_column = slash[:, -1:] if self.joined else count * tile
            steps = (np.where(at.slashes, slash, first_column + column) - 1) // tile
        elif at.case.has_lists and not self.ascending:  # a mask has no order
            slot = (at.ids[..., None] == (at.origin + at.keys) // at.size).argmax(axis=1)
            steps = slot * count + steps if at.size > 1 else slot // tile
        steps = -steps if self.backwards else steps
        return np.where(self.after(at), steps.min() - 1, steps) if self.after else steps


BY_SLOT = Walk()


class Running(NamedTuple):
    """What an online softmax holds at each key [G, Tq, K]."""

    own: Floats  # the maximum of its tile
    so_far: Floats  # and of all tiles that have been visited
    before: Floats  # the same without its own
    step: Integers


def running(logits: Floats, steps: Integers) -> Running:
    """logits: [G, Tq, K]; steps: [Tq or 1, K]."""
    steps = np.broadcast_to(steps, logits.shape[1:])
    order = steps.argsort(axis=1, kind="stable")
    ordered = np.take_along_axis(steps, order, axis=1)
    is_first = np.diff(ordered, axis=1, prepend=ordered[:, :1] - 1) > 0
    rows = np.take_along_axis(logits, order[None], axis=2).reshape(len(logits), -1)
    tile = is_first.cumsum().reshape(steps.shape) - 1
    own = np.maximum.reduceat(rows, np.flatnonzero(is_first), axis=1)[:, tile]
    so_far = np.maximum.accumulate(own, axis=2)
    earlier = np.insert(so_far[..., :-1], 0, -np.inf, axis=2)
    before = np.maximum.accumulate(np.where(is_first, earlier, -np.inf), axis=2)
    by_key = order.argsort(axis=1)[None]
    held = own, so_far, before, (tile - tile[:, :1])[None]
    return Running._make(np.take_along_axis(each, by_key, axis=2) for each in held)
