"""Index lists, stored exactly as a kernel receives them. Masks are made from them.

Each implementation decodes them for itself, so that no masking code is shared.
"""

from dataclasses import dataclass

import numpy as np

from sparsecheck.spec.arrays import Integers, first_index
from sparsecheck.spec.errors import invalid, require_integer


@dataclass(frozen=True, eq=False)
class Selection:
    """The key blocks that each query token selects, for each KV head or query head.

    indices: [tokens, heads, width]. Ids count from the start of the sequence, or of its cache.
        An id whose block holds none of its keys is padding.
    counts: [tokens, heads], one int or None. Slots from the count on are ignored.
    """

    indices: Integers
    block_size: int
    counts: Integers | int | None = None

    def __post_init__(self) -> None:
        require_integer("block_size", self.block_size, 1)
        if self.indices.ndim != 3:
            raise invalid("block_indices.shape", self.indices.shape, "(tokens, Hkv, width)")
        if isinstance(self.counts, np.ndarray):
            if self.counts.shape != self.indices.shape[:2]:
                raise invalid("block_counts.shape", self.counts.shape, str(self.indices.shape[:2]))
            if (self.counts < 0).any():
                token, head = first_index(self.counts < 0)
                field = f"block_counts at token {token}, KV head {head}"
                raise invalid(field, int(self.counts[token, head]), "a count of at least 0")
        elif self.counts is not None:
            require_integer("block_counts", self.counts, 0)

    @property
    def width(self) -> int:
        return int(self.indices.shape[2])
