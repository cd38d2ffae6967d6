"""Attention with every feature."""

from sparsecheck.properties import relations
from sparsecheck.properties.facts import Facts
from sparsecheck.properties.operators.hints import SearchHints
from sparsecheck.properties.triggers import (
    CACHES,
    COMMON,
    LISTS,
    PACKED,
    TRAINING,
    Triggers,
    some_of,
    without,
)
from sparsecheck.recipes.features import FEATURE_KEYS
from sparsecheck.spec.lay_out import keys_of


def _is_speculative(facts: Facts) -> bool:
    return facts.layout.cache is not None and any(1 < q <= min(8, k) for q, k in facts.pairs)


_TRIGGERS: Triggers = {
    "a few queries over a cache": _is_speculative,
    "prefill beside decoding": lambda f: 1 in f.problem.q_lens and max(f.problem.q_lens) > 8,
    "splits with many queries": lambda f: f.layout.splits > 1 and max(f.problem.q_lens) > 1,
    "a row that the masks leave empty": lambda f: not f.mask.any(axis=1).all(),
    "logits far past the cap": lambda f: (
        abs(f.logits) > 5 * (keys_of(f.case)["softcap"] or 1e9)
    ).any(),
}
HINTS = {
    "attention": SearchHints(
        (
            *(relations.split_count, relations.page_order, relations.separate_sequences),
            *(relations.paging, relations.slot_order, relations.page_layout, relations.future_keys),
            *(relations.unselected_keys, relations.last_queries, relations.strides),
        ),
        COMMON
        | PACKED
        | without(TRAINING, "a future block", "a block that all select")
        | some_of(LISTS, "two live slots", "holes", "unsorted")
        | some_of(
            CACHES,
            "a right-padded cache",
            "left padding that ends inside a block",
            "shuffled pages",
        )
        | _TRIGGERS,
        # Each feature is off in most cases. Were all on, few keys would be left to see.
        favourites={name: key.default * 3 for name, key in FEATURE_KEYS.items()}
        | {
            "window": ("none",) * 32,
            "lookahead": ("none",) * 4,
            "sinks": ("none",) * 6 + ("normal",) * 2,
            "chunk": ("none",) * 14,
            "key_stride": ("none",) * 14,
            "query_offset": ("none",) * 14,
            "fp8": ("none",) * 8,
            "splits": (1,) * 4,
            "blocks": ("none",),
            "append": (True,),
            "grad_lse": (),
            "page_layout": (),
        },
    )
}
