"""A KV cache: where each sequence's keys lie in it. The rest of it is dead memory."""

from dataclasses import dataclass, replace

import numpy as np

from sparsecheck.spec.arrays import Flags, Floats, Integers
from sparsecheck.spec.errors import invalid
from sparsecheck.spec.noise import Noise

CACHES = ("right", "left", "paged")  # the side on which it is padded, or pages
BLOCKS_AS = ("indices", "mask")
PAGE_LAYOUTS = ("nhd", "hnd", "fused")  # tokens first; heads first; that, with V beside each key
PAGE_ORDERS = ("ascending", "shuffled")
JUNK = 40.0  # for dead memory: far above live values, yet its products stay finite in float16


@dataclass(frozen=True, kw_only=True)
class Cache:
    kind: str
    capacity: int  # keys that each sequence has room for
    page_size: int
    page_seed: int | None  # None leaves the pages in order
    page_layout: str = "nhd"
    table: tuple[tuple[int, ...], ...] = ()  # a user's own, in place of a drawn one

    def origins(self, k_lens: tuple[int, ...]) -> tuple[int, ...]:
        """The place of each sequence's first key. Blocks align to the cache, not to that key."""
        return tuple(self.capacity - k_len if self.kind == "left" else 0 for k_len in k_lens)

    def paged_by(self, table: Integers, pages: int, k_lens: tuple[int, ...]) -> "Cache":
        """table: [sequences, pages for each]. The pages that it does not name are left out."""
        is_named = (table >= 0) & (table < pages)
        if (is_stray := self._is_used(k_lens) & ~is_named).any():
            expected = f"one of the cache's {pages} pages"
            raise invalid("a live entry of block_table", int(table[is_stray][0]), expected)
        renumbered = np.where(is_named, np.searchsorted(np.unique(table[is_named]), table), -1)
        return replace(self, kind="paged", table=tuple(map(tuple, renumbered.tolist())))

    def pages(self, k_lens: tuple[int, ...]) -> int:
        if self.table:
            return 1 + int(np.max(self.table, initial=0))
        return 1 + sum(-(-length // self.page_size) for length in k_lens)

    def block_table(self, k_lens: tuple[int, ...]) -> Integers:
        """[sequences, pages for each]. Entries past a sequence's end name one dead page."""
        if self.table:
            return np.array(self.table, dtype=np.int64)
        is_used, pages = self._is_used(k_lens), np.arange(self.pages(k_lens))
        if self.page_seed is not None:
            pages = Noise(self.page_seed, "pages").uniform(len(pages)).argsort(kind="stable")
        table = np.full(is_used.shape, pages[-1])
        table[is_used] = pages[:-1]
        return table

    def places(self, k_lens: tuple[int, ...], table: Integers | None) -> tuple[Integers, Integers]:
        """Each key's [key tokens] index on the cache's first two axes."""
        row = np.repeat(np.arange(len(k_lens)), k_lens)
        place = np.concatenate([*map(np.arange, k_lens)]) + np.repeat(self.origins(k_lens), k_lens)
        if table is None:
            return row, place
        return table[row, place // self.page_size], place % self.page_size

    def holding(self, packed: Floats, k_lens: tuple[int, ...], dead: float) -> Floats:
        """[key tokens, Hkv, channels] as [sequences, capacity, ...] or [pages, page size, ...]."""
        shape, table = (len(k_lens), self.capacity), None
        if self.kind == "paged":
            shape, table = (self.pages(k_lens), self.page_size), self.block_table(k_lens)
        cache = np.full((*shape, *packed.shape[1:]), dead, dtype=packed.dtype)
        cache[self.places(k_lens, table)] = packed
        return cache

    def _is_used(self, k_lens: tuple[int, ...]) -> Flags:
        return np.arange(0, self.capacity, self.page_size) < np.array(k_lens)[:, None]
