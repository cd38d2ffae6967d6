"""How large a generated case may be, and which lengths a domain allows."""

import bisect
import functools
from collections.abc import Sequence
from typing import NamedTuple

from sparsecheck.properties.operators import HINTS
from sparsecheck.recipes.domain import Domain
from sparsecheck.spec.errors import invalid

MIN_BLOCKS = 3  # most faults need a running softmax over several blocks


class Effort(NamedTuple):
    """Soft limits that keep a case quick. A domain that allows nothing smaller overrides them."""

    rows: int  # query tokens × query heads, which the oracle's time follows
    lists: int  # query tokens × KV heads, which an interpreter's time follows
    keys_each: float = 1  # keys that cost as much as one token with its query

    def room(self, block_size: int, kv_heads: int, group: int) -> int:
        """How many blocks of tokens fit."""
        return int(self.keys_each * min(self.rows // group, self.lists)) // (block_size * kv_heads)

    def within(self, domain: Domain) -> "Effort":
        return self._replace(keys_each=HINTS[domain.op].keys_each)


EFFORT = {"cpu": Effort(rows=6144, lists=600), "cuda": Effort(rows=16384, lists=4096)}
INTERPRETED_EFFORT = Effort(rows=1536, lists=400)


@functools.lru_cache(maxsize=512)
def allowed_lengths(domain: Domain, block_size: int) -> tuple[int, ...]:
    if True in domain["ragged"]:
        return domain["length"]
    return tuple(length for length in domain["length"] if length % block_size == 0)


@functools.lru_cache(maxsize=64)
def allowed_block_sizes(domain: Domain) -> tuple[int, ...]:
    sizes = tuple(size for size in domain["block_size"] if allowed_lengths(domain, size))
    if not sizes:
        expected = "a multiple of a block size, since ragged is false"
        raise invalid("length", domain["length"], expected)
    return sizes


def at_most(options: Sequence[int], limit: int) -> Sequence[int]:
    """The sorted options up to the limit, or else the smallest."""
    return options[: max(1, bisect.bisect_right(options, limit))]
