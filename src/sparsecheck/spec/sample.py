"""The part of a case that is judged, where the whole would take too long."""

from dataclasses import dataclass

import numpy as np

from sparsecheck.spec.arrays import Flags, Integers
from sparsecheck.spec.tensors import OUTPUTS

MAX_PAIRS = 2**27  # visible query-key pairs, over all heads, that are judged whole
MAX_PAIRS_ON_A_GPU = 2**36
PAIRS_PER_CHANNEL = 2  # a row of few keys still costs this many for each channel of q and v


@dataclass(frozen=True, eq=False)
class Sample:
    """A *unit* is one token in one KV head, or in the query heads of its group.

    A sampled tensor is [units, those heads, ...], in the order that `units` gives.
    """

    queries: Flags  # [query tokens, Hkv], the units of out, lse and dq
    keys: Flags  # [key tokens, Hkv], those of dk and dv
    # Outside the sample, these rows [query tokens, Hq] still have a known answer.
    empty: Flags  # they see no key
    idle: Flags  # their dO is 0, or they are empty

    def flags(self, tensor: str) -> Flags:
        return self.keys if OUTPUTS[tensor].rows == "keys" else self.queries

    def units(self, tensor: str) -> tuple[Integers, Integers]:
        """Their tokens and KV heads, one head after another."""
        kv_heads, tokens = np.nonzero(self.flags(tensor).T)
        return tokens, kv_heads

    def shape_of(self, tensor: str, whole: tuple[int, ...]) -> tuple[int, ...]:
        flags = self.flags(tensor)
        return int(flags.sum()), whole[1] // flags.shape[1], *whole[2:]
