"""Attention over one latent tensor."""

from typing import Any

import numpy as np

from sparsecheck.properties import relations
from sparsecheck.properties.faults.model import HeadModel
from sparsecheck.properties.faults.registry import fault
from sparsecheck.properties.operators.hints import SearchHints
from sparsecheck.properties.triggers import CACHES, COMMON, LISTS, PREFILL, Triggers, without
from sparsecheck.spec.attention import Attention

LATENT = "latent"
_BOTH, _SPARSE, _DECODE = ("latent",), ("latent", "blocks"), ("latent", "cache")


@fault(LATENT, "q", "the rope channels are left out of the logits", needs=_BOTH)
def drops_rope(q: Any, at: HeadModel) -> Any:
    return q * (np.arange(at.problem.head_dim) < at.problem.value_dim)


@fault(LATENT, "latent_values", "V is the latent's last channels, not its first", needs=_BOTH)
def values_from_the_end(v: Any, problem: Attention) -> Any:
    return problem.k[..., -problem.value_dim :]


@fault(LATENT, "scale", "the scale is that of Dv, without the rope channels", needs=_BOTH)
def scale_of_value_dim(scale: Any, at: HeadModel) -> Any:
    return scale * (at.problem.head_dim / at.problem.value_dim) ** 0.5


@fault(LATENT, "of_values", "dkv lacks the gradient of the values", needs=_SPARSE)
def dkv_without_values(dv: Any, problem: Attention) -> Any:
    return 0 * dv


@fault(LATENT, "of_keys", "dkv lacks its rope channels", needs=_SPARSE)
def dkv_without_rope(dk: Any, problem: Attention) -> Any:
    return dk * (np.arange(problem.head_dim) < problem.value_dim)


@fault(LATENT, "counts", "the slots past the last whole tile of 32 are skipped", needs=_SPARSE)
def drops_ragged_slots(counts: Any, at: HeadModel) -> Any:
    return np.where(counts > 32, counts // 32 * 32, counts)


@fault(LATENT, "blocks", "a repeated key counts once", needs=_SPARSE)
def repeats_count_once(blocks: Any, at: HeadModel) -> Any:
    return blocks > 0


@fault(LATENT, "out", "only the first 16 heads of a group are computed", needs=_DECODE)
def one_tile_of_heads(out: Any, at: HeadModel) -> Any:
    return out * (np.arange(len(out)) < 16)[:, None, None]


@fault(LATENT, "exists", "the cache's last, partly filled page is dropped", needs=_DECODE)
def drops_last_page(exists: Any, at: HeadModel) -> Any:
    cache = at.case.layout.cache
    size = cache.page_size if cache and cache.kind == "paged" else 1
    return at.keys < at.span.k_len // size * size


_LATENT: Triggers = {
    "no rope channels": lambda f: f.problem.head_dim == f.problem.value_dim,
    "D=576 and Dv=512": lambda f: (f.problem.head_dim, f.problem.value_dim) == (576, 512),
}
_SLOTS: Triggers = {
    "more than 64 live slots": lambda f: (f.lists.live.sum(axis=2) > 64).any(),
    "a first tile of only padding": lambda f: (
        ~f.lists.live[..., :32].any(2) & f.lists.live.any(2)
    ).any(),
    "a key named twice": lambda f: f.lists.neighbours(np.equal),
}
_BY_BLOCK = "block - 1", "block + 1", "exactly one block", "ragged tail", "an unaligned start"
_HINTS = SearchHints(
    (),
    {},
    openers=(
        {"value_dim": 64, "rope_dim": 32, "width": 64},
        {"value_dim": 512, "rope_dim": 64, "width": 128},
    ),
    mutant_sizes={"value_dim": "24,512", "rope_dim": "none,8"},
)
HINTS = {
    "sparse-mla": _HINTS._replace(
        relations=(
            *(relations.slot_order, relations.separate_sequences, relations.padding),
            *(relations.last_queries, relations.future_keys, relations.repeated_kv),
            *(relations.unselected_keys, relations.merged_halves, relations.strides),
        ),
        triggers=without(PREFILL | LISTS, *_BY_BLOCK, "a block that all select") | _LATENT | _SLOTS,
        keys_each=0.5,
    ),
    "mla-decode": _HINTS._replace(
        relations=(
            *(relations.split_count, relations.page_order, relations.unselected_keys),
            *(relations.paging, relations.separate_sequences, relations.strides),
        ),
        triggers=COMMON
        | without(CACHES, "blocks as a mask", "slots that splits do not divide", "a true LSE of 0")
        | _LATENT,
        keys_each=12,
    ),
}
