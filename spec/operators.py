"""The operators: what each computes, how it is given its selection, and which inputs it has."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from sparsecheck.spec.errors import require_choice

TENSORS = ("out", "lse", "dq", "dk", "dv")
GRADIENTS = ("dq", "dk", "dv")
MAPS = ("pool1d", "pool2d", "target")
EVERY_TENSOR = (*TENSORS, *MAPS)
CACHE_KEYS = ("cache", "blocks_as", "splits", "page_size", "page_order", "slack")


class Operator(NamedTuple):
    summary: str
    tensors: tuple[str, ...] = TENSORS
    selects: str = "lists"  # or "mask", or "all" blocks
    per_query_head: bool = False  # otherwise a GQA group shares its selection
    per_query_block: bool = False  # otherwise each token has its own
    is_cached: bool = False  # K and V lie in a cache, and the domain has the CACHE_KEYS
    fixed: Mapping[str, Any] = {}  # domain keys that can have no other value
    defaults: Mapping[str, Any] = {}  # those whose default is not the usual one

    @property
    def has_gradients(self) -> bool:
        return "dq" in self.tensors

    @property
    def attends(self) -> bool:
        return "out" in self.tensors

    def varies(self, key: str) -> bool:
        return key not in self.fixed and (self.is_cached or key not in CACHE_KEYS)


_NO_LISTS = {
    "counts": "none",
    "pad": "-1",
    "order": "ascending",
    "holes": False,
    "duplicates": False,
}
_SHAPES = "dtype,block_size,head_dim,value_dim,group,kv_heads"
_PACKED = {"layout": "packed", "static": _SHAPES}

OPERATORS = {
    "nsa": Operator("NSA's selected attention: a list of key blocks for each token"),
    "mask1d": Operator(
        "a mask of key blocks for each token and KV head",
        selects="mask",
        fixed=_NO_LISTS,
        defaults=_PACKED,
    ),
    "mask2d": Operator(
        "a mask of tiles for each query head",
        selects="mask",
        per_query_head=True,
        per_query_block=True,
        fixed=_NO_LISTS,
        defaults=_PACKED,
    ),
    "decode": Operator(
        "one token for each sequence, over some blocks of a cache",
        TENSORS[:2],
        is_cached=True,
        fixed={"queries": "one", "causal": True, "layout": "packed", "counts": "none"}
        | {"duplicates": False, "future_blocks": False},
        defaults={"sequences": "1..8", "empty_sequences": False}
        | {"static": f"{_SHAPES},width,cache,blocks_as,page_size"},
    ),
    "pooling": Operator(
        "the causal attention map, max-pooled by blocks",
        MAPS,
        selects="all",
        fixed=_NO_LISTS
        | {"queries": "same", "causal": True, "value_dim": "same", "width": 1, "pattern": "random"}
        | {"selection": "sparse", "future_blocks": False, "empty_rows": False},
        defaults=_PACKED,
    ),
}


def read_op(field: str, name: Any) -> str:
    word = str(name).strip().lower()
    require_choice(field, word, OPERATORS)
    return word


def tensors_of(ops: Iterable[str]) -> tuple[str, ...]:
    """The results that any of the operators has. A name from a newer release has all."""
    had = [OPERATORS[op].tensors if op in OPERATORS else EVERY_TENSOR for op in ops]
    return tuple(name for name in EVERY_TENSOR if any(name in tensors for tensors in had))
