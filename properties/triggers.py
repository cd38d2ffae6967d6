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
ATTENDING: Triggers = {
    "a true LSE of 0": lambda f: ((f.mask.sum(axis=1) == 1) & (f.logits == 0).any(axis=1)).any(),
    "junk in an unselected block": lambda f: (
        f.dead_keys().size and (abs(f.dead_keys()) == JUNK).all()
    ),
    "NaN in an unselected block": lambda f: np.isnan(f.dead_keys()).any(),
    "Dv differs from D": lambda f: f.case.value_dim != f.case.head_dim,
    "Dv above 128": lambda f: f.case.value_dim > 128,
    "a block that none selects": lambda f: not f.selected.any(axis=0).all(),
}
PACKED: Triggers = {
    "a batch": lambda f: f.case.layout == "batched" and len(f.pairs) > 1,
    "an unaligned start": lambda f: any(span.keys.start % f.size for span in f.case.sequences()),
    "an empty sequence": lambda f: (0, 0) in f.pairs,
}
TRAINING: Triggers = {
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
LISTS: Triggers = {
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
CACHES: Triggers = {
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
PREFILL = COMMON | ATTENDING | PACKED | TRAINING


def some_of(triggers: Triggers, *names: str) -> Triggers:
    return {name: triggers[name] for name in names}


def without(triggers: Triggers, *names: str) -> Triggers:
    return some_of(triggers, *(name for name in triggers if name not in names))


def _cache(facts: Facts) -> Cache:
    assert facts.case.cache is not None
    return facts.case.cache


def _selects_a_lone_key(facts: Facts) -> bool:
    """A block with one key, which under q = 0 has a logit and an LSE of 0."""
    ends = np.array([span.origin + span.k_len for span in facts.case.sequences()])[:, None, None]
    return bool((facts.live & (ends - facts.ids * facts.size == 1)).any())


def _is_in(facts: Facts, kind: str) -> bool:
    return _cache(facts).kind == kind
