"""How a problem is stored. Every encoding of one problem has one answer."""

from dataclasses import dataclass

import numpy as np

from sparsecheck.spec.arrays import Integers
from sparsecheck.spec.cache import BLOCKS_AS, CACHES, PAGE_ORDERS
from sparsecheck.spec.errors import require_choice, require_flag, require_integer
from sparsecheck.spec.layout import LAYOUTS
from sparsecheck.spec.noise import Noise

COUNTS = ("none", "tensor", "int")
PADS = ("-1", "negative", "block-count", "length", "int-max")
ORDERS = ("ascending", "descending", "shuffled")
DEAD_MEMORY = ("plain", "junk", "nan")
STRIDES = (False, True, "interleaved", "grad")


@dataclass(frozen=True, kw_only=True)
class Encoding:
    layout: str = "batched"
    width: int = 1  # slots in an index list
    counts: str = "none"
    pad: str = "-1"
    order: str = "ascending"
    holes: bool = False  # padding between live slots
    dead_memory: str = "plain"  # what unselected blocks and the memory past the end hold
    strided: bool | str = False
    reused: bool = False  # a call with other values comes before it, and before its backward
    # The rest matters only to an operator with a cache.
    cache: str = "right"
    blocks_as: str = "indices"
    splits: int = 1
    page_size: int = 64
    page_order: str = "ascending"
    slack: bool = False  # the cache has whole blocks, and one more than any sequence needs

    def __post_init__(self) -> None:
        require_integer("width", self.width, 1)
        require_choice("layout", self.layout, LAYOUTS)
        require_choice("counts", self.counts, COUNTS)
        require_choice("pad", self.pad, PADS)
        require_choice("order", self.order, ORDERS)
        require_choice("dead_memory", self.dead_memory, DEAD_MEMORY)
        require_choice("cache", self.cache, ("none", *CACHES))
        require_choice("blocks_as", self.blocks_as, BLOCKS_AS)
        require_choice("page_order", self.page_order, PAGE_ORDERS)
        require_integer("splits", self.splits, 1)
        require_integer("page_size", self.page_size, 1)
        require_flag("slack", self.slack)
        require_flag("holes", self.holes)
        require_choice("strided", self.strided, STRIDES)
        require_flag("reused", self.reused)

    def pad_value(self, longest: int, block_size: int) -> int:
        """The id that stands for padding, given the longest key length."""
        values = -1, -7, -(-longest // block_size), longest, 2**31 - 1
        return values[PADS.index(self.pad)]

    def write_lists(
        self, chosen: Integers, spare: Integers, noise: Noise
    ) -> tuple[Integers, Integers]:
        """Lay each row's blocks out in slots.

        chosen: [rows, picks], and spare: [rows, width], the blocks left over; -1 for none.
        Returns indices [rows, width] with -1 as padding, and counts [rows]. The slots behind a
        count hold spare blocks, which a kernel that ignores the count would attend.
        """
        rows, picks = chosen.shape
        live = (chosen >= 0).sum(axis=1)
        sort_keys = {
            "ascending": chosen,
            "descending": -chosen,
            "shuffled": noise.uniform(rows, picks),
        }[self.order]
        order = np.where(chosen >= 0, sort_keys, np.inf).argsort(axis=1, kind="stable")
        ordered = np.take_along_axis(chosen, order, axis=1)

        counts = np.full(rows, picks if self.counts == "int" else self.width)
        if self.counts == "tensor":
            counts = live + noise.below(self.width - live + 1, rows) * self.holes
        slots = np.arange(self.width)
        counted = slots < counts[:, None]
        preference = noise.uniform(rows, self.width) if self.holes else slots
        ranks = np.where(counted, preference, np.inf).argsort(axis=1, kind="stable").argsort(axis=1)

        indices = np.full((rows, self.width), -1)
        indices[ranks < live[:, None]] = ordered[ordered >= 0]
        behind = np.take_along_axis(spare, np.maximum(slots - counts[:, None], 0), axis=1)
        return np.where(counted, indices, behind), counts
