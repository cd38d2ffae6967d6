"""Triggers that several operators share: inputs that have exposed faults in public kernels."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from sparsecheck.properties.facts import Facts
from sparsecheck.spec.cache import JUNK, Cache

Triggers = dict[str, Callable[[Facts], Any]]


def not_a_power(n: Any) -> Any:
    return n & (n - 1) != 0


COMMON: Triggers = {
    "maxima rise by 100": lambda f: (f.steps >= 100).any(),
    "maxima fall by 100": lambda f: (f.steps <= -100).any(),
    "all logits very negative": lambda f: f.mask.any() and (f.logits[f.mask] < -100).all(),
    "length 1": lambda f: 1 in f.problem.k_lens,
    "block - 1": lambda f: f.size - 1 in f.problem.k_lens,
    "block + 1": lambda f: f.size + 1 in f.problem.k_lens,
    "exactly one block": lambda f: f.size in f.problem.k_lens,
    "ragged tail": lambda f: f.longest.k_len % f.size > 0,
    "junk past the end": lambda f: f.layout.fill > 10,
    "NaN past the end": lambda f: np.isnan(f.layout.fill),
    "unequal sequences": lambda f: len(set(f.problem.k_lens)) > 1,
    "group differs from Hkv, both above 1": lambda f: 1 < f.problem.group != f.problem.kv_heads > 1,
    "group is no power of two": lambda f: not_a_power(f.problem.group),
    "group above 16": lambda f: f.problem.group > 16,
    "D is no power of two": lambda f: not_a_power(f.problem.head_dim),
    "strided": lambda f: f.layout.strided,
    "another scale": lambda f: (
        not math.isclose(f.attention.scale**2 * f.problem.head_dim, 1, rel_tol=1e-4)
        or f.attention.scale < 0
    ),
    "a negative scale": lambda f: f.attention.scale < 0,
}
ATTENDING: Triggers = {
    "a true LSE of 0": lambda f: ((f.mask.sum(axis=1) == 1) & (f.logits == 0).any(axis=1)).any(),
    "junk in an unselected block": lambda f: (
        f.dead_keys().size and (abs(f.dead_keys()) == JUNK).all()
    ),
    "NaN in an unselected block": lambda f: np.isnan(f.dead_keys()).any(),
    "Dv differs from D": lambda f: f.problem.value_dim != f.problem.head_dim,
    "Dv above 128": lambda f: f.problem.value_dim > 128,
    "a block that none selects": lambda f: not f.selected.any(axis=0).all(),
}
PACKED: Triggers = {
    "a batch": lambda f: f.layout.tokens == "batched" and len(f.pairs) > 1,
    "an unaligned start": lambda f: any(span.keys.start % f.size for span in f.spans),
    "an empty sequence": lambda f: (0, 0) in f.pairs,
}
TRAINING: Triggers = {
    "a future block": lambda f: (
        f.lists.live[f.longest.queries, 0].sum(axis=1) > f.selected.sum(1)
    ).any(),
    "queries without keys": lambda f: any(q and not k for q, k in f.pairs),
    "keys without queries": lambda f: any(k and not q for q, k in f.pairs),
    "Tq < Tk with differing rows": lambda f: (
        1 < f.longest.q_len < f.longest.k_len and (f.selected != f.selected[0]).any()
    ),
    "Tq > Tk": lambda f: f.longest.q_len > f.longest.k_len,
    "decode": lambda f: f.longest.q_len == 1 < f.longest.k_len,
    "not causal": lambda f: not f.attention.causal,
    "an asymmetric mask": lambda f: (
        not f.attention.causal and f.longest.q_len == f.longest.k_len and (f.mask != f.mask.T).any()
    ),
    "a block that all select": lambda f: min(f.selected.shape) > 2 and f.selected.all(0).any(),
    "gradients": lambda f: f.case.has_gradients,
}
LISTS: Triggers = {
    "a row of only padding": lambda f: (~f.lists.live.any(axis=2) & (f.lists.counts > 0)).any(),
    "one slot": lambda f: f.lists.width == 1,
    "two live slots": lambda f: (f.lists.live.sum(axis=2) >= 2).any(),
    "twelve live slots": lambda f: (f.lists.live.sum(axis=2) >= 12).any(),
    "holes": lambda f: (~f.lists.live[..., :-1] & f.lists.live[..., 1:]).any(),
    "pad -1": lambda f: (f.lists.pads == -1).any(),
    "another negative pad": lambda f: (f.lists.pads < -1).any(),
    "pad is the block count": lambda f: (f.lists.pads == f.case.most_blocks).any(),
    "pad is the length": lambda f: (f.lists.pads == f.case.capacity).any(),
    "pad overflows when multiplied": lambda f: (f.lists.pads == 2**31 - 1).any(),
    "unsorted": lambda f: f.lists.neighbours(np.greater),
}
CACHES: Triggers = {
    "a right-padded cache": lambda f: (
        _is_in(f, "right") and f.case.capacity > min(f.problem.k_lens)
    ),
    "left padding that ends inside a block": lambda f: any(
        span.origin % f.size for span in f.spans
    ),
    "a whole block of left padding": lambda f: any(s.origin >= f.size for s in f.spans),
    "shuffled pages": lambda f: _is_in(f, "paged") and _cache(f).page_seed is not None,
    "a block that spans pages": lambda f: _is_in(f, "paged") and _cache(f).page_size % f.size,
    "a page of several blocks": lambda f: _is_in(f, "paged") and _cache(f).page_size > f.size,
    "blocks as a mask": lambda f: not f.case.has_lists,
    "slots that splits do not divide": lambda f: f.lists.width % f.layout.splits,
    "more splits than blocks": lambda f: f.layout.splits > max(1, f.lists.live.sum(axis=2).min()),
    "a true LSE of 0": lambda f: not f.attention.q.any() and _selects_a_lone_key(f),
    "an empty cache": lambda f: 0 in f.problem.k_lens,
    "junk in the dead cache": lambda f: (
        f.layout.fill > 10 and f.case.capacity > min(f.problem.k_lens)
    ),
    "NaN in the dead cache": lambda f: (
        np.isnan(f.layout.fill) and f.case.capacity > min(f.problem.k_lens)
    ),
}
PREFILL = COMMON | ATTENDING | PACKED | TRAINING


def some_of(triggers: Triggers, *names: str) -> Triggers:
    return {name: triggers[name] for name in names}


def without(triggers: Triggers, *names: str) -> Triggers:
    return some_of(triggers, *(name for name in triggers if name not in names))


def _cache(facts: Facts) -> Cache:
    assert facts.layout.cache is not None
    return facts.layout.cache


def _selects_a_lone_key(facts: Facts) -> bool:
    """A block with one key, which under q = 0 has a logit and an LSE of 0."""
    ends = np.array([span.origin + span.k_len for span in facts.spans])[:, None, None]
    return bool((facts.lists.live & (ends - facts.lists.ids * facts.size == 1)).any())


def _is_in(facts: Facts, kind: str) -> bool:
    return facts.layout.cache is not None and facts.layout.cache.kind == kind
