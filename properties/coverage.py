"""Triggers: inputs that have exposed faults in public kernels, read off a case's own tensors."""

import contextlib
import math
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from sparsecheck.oracle.visibility import tiles
from sparsecheck.spec.arrays import Flags, Floats
from sparsecheck.spec.build import JUNK
from sparsecheck.spec.case import Case

GRID_LIMIT = 65_535  # of a CUDA grid's second and third axes
OFFSET_LIMIT = 2**31
_MOST_PAIRS = 2**22  # past that, the triggers that need a mask are not looked for
_FULL_GPU = 2048  # (token, KV head) pairs


class Facts:
    def __init__(self, case: Case) -> None:
        self.case, self.size, self.ids = case, case.selection.block_size, case.selection.indices
        counts = case.width if case.selection.counts is None else case.selection.counts
        self.counts = np.broadcast_to(counts, self.ids.shape[:2])
        self.counted = np.arange(case.width) < self.counts[..., None]
        self.blocks = np.repeat(-(-np.array(case.k_lens) // self.size), case.q_lens)[:, None, None]
        self.in_range = (self.ids >= 0) & (self.ids < self.blocks)
        self.live, self.pads = self.in_range & self.counted, self.ids[~self.in_range & self.counted]
        self.longest = max(case.sequences(), key=lambda span: span.q_len * span.k_len)
        self.pairs = list(zip(case.q_lens, case.k_lens, strict=True))

    @cached_property
    def mask(self) -> Flags:
        """[Tq, Tk] of the longest sequence's first KV head."""
        if not 0 < self.longest.q_len * self.longest.k_len <= _MOST_PAIRS:
            raise _NoMaskError
        mask = np.zeros((self.longest.q_len, self.longest.k_len), dtype=bool)
        for tile in tiles(self.case, self.longest, 0):
            mask[np.ix_(tile.tokens, tile.keys)] = tile.copies > 0
        return mask

    @cached_property
    def logits(self) -> Floats:
        """Of the longest sequence's first head, NaN where not visible."""
        q, k = self.case.q[self.longest.queries, 0], self.case.k[self.longest.keys, 0]
        return np.where(self.mask, self.case.scale * np.einsum("id,jd->ij", q, k), np.nan)

    @cached_property
    def steps(self) -> Floats:
        """How the block maximum moves from one key block to the next."""
        starts = np.arange(0, self.longest.k_len, self.size)
        return np.diff(np.fmax.reduceat(self.logits, starts, axis=1), axis=1)

    @cached_property
    def selected(self) -> Flags:
        """[Tq, blocks] of the longest sequence's first KV head."""
        return self.mask[:, :: self.size]

    def dead_keys(self) -> Floats:
        dead = np.repeat(~self.selected.any(axis=0), self.size)[: self.longest.k_len]
        return self.case.k[self.longest.keys, 0][dead]

    def neighbours(self, compare: np.ufunc) -> bool:
        both = self.live[..., :-1] & self.live[..., 1:]
        return bool((both & compare(self.ids[..., :-1], self.ids[..., 1:])).any())


class _NoMaskError(Exception):
    pass


def not_a_power(n: Any) -> Any:
    return n & (n - 1) != 0


TRIGGERS: dict[str, Callable[[Facts], Any]] = {
    # Softmax range
    "maxima rise by 100": lambda f: (f.steps >= 100).any(),
    "maxima fall by 100": lambda f: (f.steps <= -100).any(),
    "all logits very negative": lambda f: f.mask.any() and (f.logits[f.mask] < -100).all(),
    # Empty rows
    "a row of only padding": lambda f: (~f.live.any(axis=2) & (f.counts > 0)).any(),
    "a count of 0": lambda f: (f.counts == 0).any(),
    "a true LSE of 0": lambda f: ((f.mask.sum(axis=1) == 1) & (f.logits == 0).any(axis=1)).any(),
    # Index lists
    "one slot": lambda f: f.case.width == 1,
    "two live slots": lambda f: (f.live.sum(axis=2) >= 2).any(),
    "twelve live slots": lambda f: (f.live.sum(axis=2) >= 12).any(),
    "holes": lambda f: (~f.live[..., :-1] & f.live[..., 1:]).any(),
    "pad -1": lambda f: (f.pads == -1).any(),
    "another negative pad": lambda f: (f.pads < -1).any(),
    "pad is the block count": lambda f: (f.pads == f.blocks.max(initial=0)).any(),
    "pad is the length": lambda f: (f.pads == max(f.case.k_lens)).any(),
    "pad overflows when multiplied": lambda f: (f.pads == 2**31 - 1).any(),
    "unsorted": lambda f: f.neighbours(np.greater),
    "a block named twice": lambda f: f.neighbours(np.equal),
    "a future block": lambda f: (
        f.live[f.longest.queries, 0].sum(axis=1) > f.selected.sum(1)
    ).any(),
    "live ids behind a count": lambda f: (f.in_range & ~f.counted).any(),
    "an int count below the width": lambda f: (
        isinstance(f.case.selection.counts, int) and (f.in_range & ~f.counted).any()
    ),
    "counts that are no power of two": lambda f: (
        not_a_power(f.counts) & (f.counts < f.case.width)
    ).any(),
    # Ragged tails and dead memory
    "length 1": lambda f: 1 in f.case.k_lens,
    "block - 1": lambda f: f.size - 1 in f.case.k_lens,
    "block + 1": lambda f: f.size + 1 in f.case.k_lens,
    "exactly one block": lambda f: f.size in f.case.k_lens,
    "ragged tail": lambda f: f.longest.k_len % f.size > 0,
    "junk in an unselected block": lambda f: (
        f.dead_keys().size and (abs(f.dead_keys()) == JUNK).all()
    ),
    "NaN in an unselected block": lambda f: np.isnan(f.dead_keys()).any(),
    "junk past the end": lambda f: f.case.past_end > 10,
    "NaN past the end": lambda f: np.isnan(f.case.past_end),
    # Varlen and causal offsets
    "a batch": lambda f: f.case.layout == "batched" and len(f.pairs) > 1,
    "unequal sequences": lambda f: len(set(f.case.k_lens)) > 1,
    "an unaligned start": lambda f: any(span.keys.start % f.size for span in f.case.sequences()),
    "an empty sequence": lambda f: (0, 0) in f.pairs,
    "queries without keys": lambda f: any(q and not k for q, k in f.pairs),
    "keys without queries": lambda f: any(k and not q for q, k in f.pairs),
    "Tq < Tk with differing rows": lambda f: (
        1 < f.longest.q_len < f.longest.k_len and (f.selected != f.selected[0]).any()
    ),
    "Tq > Tk": lambda f: f.longest.q_len > f.longest.k_len,
    "decode": lambda f: f.longest.q_len == 1 < f.longest.k_len,
    "not causal": lambda f: not f.case.causal,
    # Heads, dims and strides
    "group differs from Hkv, both above 1": lambda f: 1 < f.case.group != f.case.kv_heads > 1,
    "group is no power of two": lambda f: not_a_power(f.case.group),
    "group above 16": lambda f: f.case.group > 16,
    "D is no power of two": lambda f: not_a_power(f.case.head_dim),
    "Dv differs from D": lambda f: f.case.value_dim != f.case.head_dim,
    "Dv above 128": lambda f: f.case.value_dim > 128,
    "strided": lambda f: f.case.strided,
    "another scale": lambda f: (
        not math.isclose(f.case.scale**2 * f.case.head_dim, 1, rel_tol=1e-4) or f.case.scale < 0
    ),
    "a negative scale": lambda f: f.case.scale < 0,
    # Backward only
    "an asymmetric mask": lambda f: (
        not f.case.causal and f.longest.q_len == f.longest.k_len and (f.mask != f.mask.T).any()
    ),
    "a block that all select": lambda f: min(f.selected.shape) > 2 and f.selected.all(0).any(),
    "a block that none selects": lambda f: not f.selected.any(axis=0).all(),
    "gradients": lambda f: f.case.grad_out is not None,
}
# These need a GPU, and the first two the large tier.
_AT_SCALE: dict[str, Callable[[Case, int], bool]] = {
    "batch × heads above 65,535": lambda c, _: c.copies * len(c.q_lens) * c.heads > GRID_LIMIT,
    "offsets past 2³¹": lambda c, _: c.copies * max(c.q.size, c.k.size) > OFFSET_LIMIT,
    "a full grid, launched repeatedly": lambda c, launches: (
        launches > 1 and len(c.q) * c.kv_heads >= _FULL_GPU
    ),
}
TRIGGER_NAMES = (*TRIGGERS, *_AT_SCALE)


def triggers_of(case: Case, launches: int = 1) -> tuple[str, ...]:
    if not case.q_lens:
        return ()
    facts, reached = Facts(case), []
    for name, holds in TRIGGERS.items():
        with contextlib.suppress(_NoMaskError), np.errstate(all="ignore"):
            if holds(facts):
                reached.append(name)
    return (*reached, *(name for name, holds in _AT_SCALE.items() if holds(case, launches)))
