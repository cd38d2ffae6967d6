"""A KV cache: where each sequence's keys lie in it. The rest of it is dead memory."""

from dataclasses import dataclass

import numpy as np

from sparsecheck.spec.arrays import Floats, Integers
from sparsecheck.spec.noise import Noise

CACHES = ("right", "left", "paged")  # the side on which it is padded, or pages
BLOCKS_AS = ("indices", "mask")
PAGE_ORDERS = ("ascending", "shuffled")


@dataclass(frozen=True, kw_only=True)
class Cache:
    kind: str
    capacity: int  # keys that each sequence has room for
    blocks_as: str
    splits: int
    page_size: int
    page_seed: int | None  # None leaves the pages in order

    def origin(self, k_len: int) -> int:
        """The place of a sequence's first key. Blocks align to the cache, not to that key."""
        return self.capacity - k_len if self.kind == "left" else 0

    def pages(self, k_lens: tuple[int, ...]) -> int:
        return 1 + sum(-(-length // self.page_size) for length in k_lens)

    def block_table(self, k_lens: tuple[int, ...]) -> Integers:
        """[sequences, pages for each]. Entries past a sequence's end name one dead page."""
        starts = np.arange(0, self.capacity, self.page_size)
        is_used = starts < np.array(k_lens)[:, None]
        pages = np.arange(self.pages(k_lens))
        if self.page_seed is not None:
            pages = Noise(self.page_seed, "pages").uniform(len(pages)).argsort(kind="stable")
        table = np.full(is_used.shape, pages[-1])
        table[is_used] = pages[:-1]
        return table

    def holding(self, packed: Floats, k_lens: tuple[int, ...], dead: float) -> Floats:
        """[key tokens, Hkv, channels] as [sequences, capacity, ...] or [pages, page size, ...]."""
        row = np.repeat(np.arange(len(k_lens)), k_lens)
        place = np.concatenate([self.origin(length) + np.arange(length) for length in k_lens])
        shape = len(k_lens), self.capacity
        if self.kind == "paged":
            table = self.block_table(k_lens)
            row, place = table[row, place // self.page_size], place % self.page_size
            shape = self.pages(k_lens), self.page_size
        cache = np.full((*shape, *packed.shape[1:]), dead, dtype=packed.dtype)
        cache[row, place] = packed
        return cache
