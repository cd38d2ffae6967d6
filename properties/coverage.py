"""Triggers: inputs that have exposed faults in public kernels, read off a case's own tensors."""

import contextlib
import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from sparsecheck.properties.facts import Facts, NoMaskError
from sparsecheck.spec.cache import Cache
from sparsecheck.spec.case import Case
from sparsecheck.spec.drafting import JUNK

GRID_LIMIT = 65_535  # of a CUDA grid's second and third axes
OFFSET_LIMIT = 2**31
_FULL_GPU = 2048  # (token, KV head) pairs
Triggers = dict[str, Callable[[Facts], Any]]


def not_a_power(n: Any) -> Any:
    return n & (n - 1) != 0


_COMMON: Triggers = {
    "maxima rise by 100": lambda f: (f.steps >= 100).any(),
    "maxima fall by 100": lambda f: (f.steps <= -100).any(),
    "all logits very negative": lambda f: f.mask.any() and (f.logits[f.mask] < -100).all(),
    "length 1": lambda f: 1 in f.case.k_lens,
    "block - 1": lambda f: f.size - 1 in f.case.k_lens,
    "block + 1": lambda f: f.size + 1 in f.case.k_lens,
    "exactly one block": lambda f: f.size in f.case.k_lens,
    "ragged tail": lambda f: f.longest.k_len % f.size > 0,
    "junk past the end": lambda f: f.case.past_end > 10,
    "NaN past the end": lambda f: np.isnan(f.case.past_end),
    "unequal sequences": lambda f: len(set(f.case.k_lens)) > 1,
    "group differs from Hkv, both above 1": lambda f: 1 < f.case.group != f.case.kv_heads > 1,
    "group is no power of two": lambda f: not_a_power(f.case.group),
    "group above 16": lambda f: f.case.group > 16,
    "D is no power of two": lambda f: not_a_power(f.case.head_dim),
    "strided": lambda f: f.case.strided,
    "another scale": lambda f: (
        not math.isclose(f.case.scale**2 * f.case.head_dim, 1, rel_tol=1e-4) or f.case.scale < 0
    ),
    "a negative scale": lambda f: f.case.scale < 0,
}
_ATTENDING: Triggers = {
    "a true LSE of 0": lambda f: ((f.mask.sum(axis=1) == 1) & (f.logits == 0).any(axis=1)).any(),
    "junk in an unselected block": lambda f: (
        f.dead_keys().size and (abs(f.dead_keys()) == JUNK).all()
    ),
    "NaN in an unselected block": lambda f: np.isnan(f.dead_keys()).any(),
    "Dv differs from D": lambda f: f.case.value_dim != f.case.head_dim,
    "Dv above 128": lambda f: f.case.value_dim > 128,
    "a block that none selects": lambda f: not f.selected.any(axis=0).all(),
}
_PACKED: Triggers = {
    "a batch": lambda f: f.case.layout == "batched" and len(f.pairs) > 1,
    "an unaligned start": lambda f: any(span.keys.start % f.size for span in f.case.sequences()),
    "an empty sequence": lambda f: (0, 0) in f.pairs,
}
_TRAINING: Triggers = {
    "a future block": lambda f: (
        f.live[f.longest.queries, 0].sum(axis=1) > f.selected.sum(1)
    ).any(),
    "queries without keys": lambda f: any(q and not k for q, k in f.pairs),
    "keys without queries": lambda f: any(k and not q for q, k in f.pairs),
    "Tq < Tk with differing rows": lambda f: (
        1 < f.longest.q_len < f.longest.k_len and (f.selected != f.selected[0]).any()
    ),
    "Tq > Tk": lambda f: f.longest.q_len > f.longest.k_len,
    "decode": lambda f: f.longest.q_len == 1 < f.longest.k_len,
    "not causal": lambda f: not f.case.causal,
    "an asymmetric mask": lambda f: (
        not f.case.causal and f.longest.q_len == f.longest.k_len and (f.mask != f.mask.T).any()
    ),
    "a block that all select": lambda f: min(f.selected.shape) > 2 and f.selected.all(0).any(),
    "gradients": lambda f: f.case.grad_out is not None,
}
_LISTS: Triggers = {
    "a row of only padding": lambda f: (~f.live.any(axis=2) & (f.counts > 0)).any(),
    "one slot": lambda f: f.case.width == 1,
    "two live slots": lambda f: (f.live.sum(axis=2) >= 2).any(),
    "twelve live slots": lambda f: (f.live.sum(axis=2) >= 12).any(),
    "holes": lambda f: (~f.live[..., :-1] & f.live[..., 1:]).any(),
    "pad -1": lambda f: (f.pads == -1).any(),
    "another negative pad": lambda f: (f.pads < -1).any(),
    "pad is the block count": lambda f: (f.pads == f.case.most_blocks).any(),
    "pad is the length": lambda f: (f.pads == f.capacity).any(),
    "pad overflows when multiplied": lambda f: (f.pads == 2**31 - 1).any(),
    "unsorted": lambda f: f.neighbours(np.greater),
}
_COUNTS_AND_REPEATS: Triggers = {
    "a count of 0": lambda f: (f.counts == 0).any(),
    "a block named twice": lambda f: f.neighbours(np.equal),
    "live ids behind a count": lambda f: (f.in_range & ~f.counted).any(),
    "an int count below the width": lambda f: (
        isinstance(f.case.selection.counts, int) and (f.in_range & ~f.counted).any()
    ),
    "counts that are no power of two": lambda f: (
        not_a_power(f.counts) & (f.counts < f.case.width)
    ).any(),
}
_MASKS: Triggers = {
    "an empty mask row": lambda f: (~f.live.any(axis=2)).any(),
    "a row without its own block": lambda f: f.mask[-1].any() and not f.mask[-1, -1],
    "junk in the mask's padding": lambda f: f.case.past_end and len(set(f.case.k_lens)) > 1,
    "Tk - Tq is no multiple of the block": lambda f: (f.longest.k_len - f.longest.q_len) % f.size,
}
_TILES: Triggers = {
    "heads of a group differ": lambda f: (f.ids[:, : f.case.group] != f.ids[:, :1]).any(),
}
_CACHES: Triggers = {
    "a right-padded cache": lambda f: _is_in(f, "right") and f.capacity > min(f.case.k_lens),
    "left padding that ends inside a block": lambda f: any(
        span.origin % f.size for span in f.case.sequences()
    ),
    "a whole block of left padding": lambda f: any(s.origin >= f.size for s in f.case.sequences()),
    "shuffled pages": lambda f: _is_in(f, "paged") and _cache(f).page_seed is not None,
    "a block that spans pages": lambda f: _is_in(f, "paged") and _cache(f).page_size % f.size,
    "a page of several blocks": lambda f: _is_in(f, "paged") and _cache(f).page_size > f.size,
    "blocks as a mask": lambda f: not f.case.has_lists,
    "slots that splits do not divide": lambda f: f.case.width % _cache(f).splits,
    "more splits than blocks": lambda f: _cache(f).splits > max(1, f.live.sum(axis=2).min()),
    "a true LSE of 0": lambda f: not f.case.q.any() and _selects_a_lone_key(f),
    "an empty cache": lambda f: 0 in f.case.k_lens,
    "junk in the dead cache": lambda f: f.case.past_end > 10 and f.capacity > min(f.case.k_lens),
    "NaN in the dead cache": lambda f: (
        np.isnan(f.case.past_end) and f.capacity > min(f.case.k_lens)
    ),
}
_PREFILL = _COMMON | _ATTENDING | _PACKED | _TRAINING
TRIGGERS_OF = {
    "nsa": _PREFILL | _LISTS | _COUNTS_AND_REPEATS,
    "mask1d": _PREFILL | _MASKS,
    "mask2d": _PREFILL | _MASKS | _TILES,
    "decode": _COMMON | _ATTENDING | _LISTS | _CACHES,
    "pooling": _COMMON | _PACKED,
}
# These need a GPU, and the first two the large tier.
_AT_SCALE: dict[str, Callable[[Case, int], bool]] = {
    "batch × heads above 65,535": lambda c, _: c.copies * len(c.q_lens) * c.heads > GRID_LIMIT,
    "offsets past 2³¹": lambda c, _: c.copies * max(c.q.size, c.k.size) > OFFSET_LIMIT,
    "a full grid, launched repeatedly": lambda c, launches: (
        launches > 1 and len(c.q) * c.kv_heads >= _FULL_GPU
    ),
}


def trigger_names(ops: Iterable[str]) -> list[str]:
    """Those that any of the operators can reach."""
    return [*dict.fromkeys(name for op in ops for name in TRIGGERS_OF.get(op, ())), *_AT_SCALE]


def triggers_of(case: Case, launches: int = 1) -> tuple[str, ...]:
    if not case.q_lens:
        return ()
    facts, reached = Facts(case), []
    for name, holds in TRIGGERS_OF[case.op].items():
        with contextlib.suppress(NoMaskError), np.errstate(all="ignore"):
            if (case.has_lists or name not in _LISTS) and holds(facts):
                reached.append(name)
    return (*reached, *(name for name, holds in _AT_SCALE.items() if holds(case, launches)))


def _cache(facts: Facts) -> Cache:
    assert facts.case.cache is not None
    return facts.case.cache


def _selects_a_lone_key(facts: Facts) -> bool:
    """A block with one key, which under q = 0 has a logit and an LSE of 0."""
    ends = np.array([span.origin + span.k_len for span in facts.case.sequences()])[:, None, None]
    return bool((facts.live & (ends - facts.ids * facts.size == 1)).any())


def _is_in(facts: Facts, kind: str) -> bool:
    return _cache(facts).kind == kind
