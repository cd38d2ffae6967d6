"""Each operator as a domain: the keys that it has, fixes or limits, and its own defaults."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from sparsecheck.recipes.extra_families import GATES, LSES, SCORES, SINKS
from sparsecheck.recipes.features import FEATURE_KEYS
from sparsecheck.recipes.key import by_name, counts, sizes, words
from sparsecheck.spec.features import FEATURES
from sparsecheck.spec.operators import OPERATORS
from sparsecheck.spec.precision import WIDE_TYPES

if TYPE_CHECKING:
    from sparsecheck.recipes.recipe import Recipe

CACHE_KEYS = ("cache", "blocks_as", "splits", "page_size", "page_order", "slack")
LIST_KEYS = ("counts", "pad", "holes", "order", "duplicates", "filled")
SELECTION_KEYS = (*LIST_KEYS, "blocks_as", "width", "pattern", "future_blocks", "empty_rows")
WINDOWS = "1,2,7,15,16,17,31,32,33,48,63,64,65,100,128,129"
LOOKAHEADS = "1,15,16,17,64,100"
# The keys that only some operators have.
OPTIONS = FEATURE_KEYS | by_name(
    sizes(
        "window",
        "keys that a query sees, up to its own",
        (),
        "none",
        usual=17,
        paired=True,
        extremes=(1, 2),
    ),
    counts("top_k", "how many of the best are chosen", (1, 2, 3, 4, 5, 8, 16), usual=4),
    words("gates", "family of the gates", GATES, kind="family", static=True),
    sizes(
        "lookahead",
        "keys that a query sees after its own, unless causal",
        (),
        *("none", "window"),  # the latter is as many as before its own
        usual=15,
        paired=True,
        needs={"causal": False},
    ),
    words(
        "sinks",
        "family of the attention sinks",
        ("none", *SINKS),
        ("none",),
        extremes=("above", "below"),
        static=True,
    ),
    sizes(
        "rope_dim", "the latent's channels that are no values", (16, 32, 64), "none", paired=True
    ),
    counts("columns", "keys that every query sees", (1, 2, 3, 5, 8, 16, 17, 33, 64), usual=5),
    counts(
        "diagonals",
        "distances at which every query sees a key",
        (1, 2, 3, 4, 5, 8, 16, 64),
        usual=2,
    ),
    words(
        "scores",
        "family of the scores",
        SCORES,
        kind="family",
        extremes=("equal", "signed-zeros", "ascending", "descending"),
        static=True,
    ),
    counts("index_heads", "heads of the indexer", (1, 2, 3, 4, 8, 16, 32, 64), usual=3),
    sizes("index_dim", "channels of the indexer", (32, 64, 128)),
    counts("parts", "partial results that are merged", (*range(1, 9), 20), usual=2, paired=True),
    words("lses", "family of their LSEs", LSES, kind="family", extremes=("zero", "very-negative")),
    words("empty_parts", "parts that have seen no key", (False, True)),
)


class OperatorDomain(NamedTuple):
    fixed: Mapping[str, Any] = {}  # keys that can have no other value
    limits: Mapping[str, Any] = {"dtype": WIDE_TYPES}  # those that can have only some
    defaults: Mapping[str, Any] = {}  # those whose default is not the usual one
    derived: Mapping[str, Callable[["Recipe"], Any]] = {}  # those that follow from others
    ours: Mapping[str, Any] = {}  # where the built-in kernels claim other values than usual
    our_conventions: Mapping[str, str] = {}


_UNLISTED = {"counts": "none", "pad": "-1", "holes": False, "duplicates": False}
_NO_LISTS = _UNLISTED | {"order": "ascending"}
_NO_CHOICE = {"selection": "sparse", "future_blocks": False, "empty_rows": False, "width": 1}
_NO_SELECTION = _NO_LISTS | _NO_CHOICE | {"pattern": "random"}
_DECODING = {"causal": True, "layout": "packed"}
_CACHED = {"cache": "right,left,paged"}
_SHAPES = "dtype,block_size,head_dim,value_dim,group,kv_heads"
_PACKED = {"layout": "packed", "static": _SHAPES}
_ANY_WINDOW = {"window": f"none,{WINDOWS}"}
_BLOCK_SIZES = {"block_size": "16,32,64,128"}

_LATENT_SHAPES = "dtype,value_dim,rope_dim,group,kv_heads"
_LATENT = OperatorDomain(
    limits={"dtype": WIDE_TYPES, "value_dim": "1..4096"},
    defaults={
        "value_dim": "32,64,128,256,512",
        "group": "1..32,64,128",
        "kv_heads": 1,
        "rope_dim": "16,32,64",
    },
    derived={"head_dim": lambda recipe: recipe.value_dim + (recipe.option("rope_dim") or 0)},
    ours={
        "value_dim": "16..512",
        "rope_dim": "none,1..64",
        "kv_heads": "1..3",
        "block_size": "16,32,64",
        "static": "dtype,value_dim,rope_dim",
    },
)
# A kernel gets only each row's range. Sequences, causality and the window are how those are drawn.
_RANGES = _NO_SELECTION | {"layout": "packed", "kv_heads": 1, "value_dim": 1, "scale": "default"}
_ANY_RANGE = {"causal": "true,false"} | _ANY_WINDOW | _BLOCK_SIZES

DOMAINS = {
    "nsa": OperatorDomain(),
    "mask1d": OperatorDomain(fixed=_NO_LISTS, defaults=_PACKED),
    "mask2d": OperatorDomain(fixed=_NO_LISTS, defaults=_PACKED),
    "decode": OperatorDomain(
        fixed=_DECODING
        | {"queries": "one", "counts": "none", "duplicates": False, "future_blocks": False},
        limits={"dtype": WIDE_TYPES, **_CACHED},
        defaults={"empty_sequences": False, "static": f"{_SHAPES},width,cache,blocks_as,page_size"},
    ),
    "pooling": OperatorDomain(
        fixed=_NO_SELECTION | {"queries": "same", "causal": True, "value_dim": "same"},
        defaults=_PACKED,
    ),
    "nsa-full": OperatorDomain(
        fixed=_NO_SELECTION | {"causal": True},
        limits={"dtype": WIDE_TYPES, "queries": "same,fewer,one"},
        defaults={"block_size": "16,32,64", "static": f"{_SHAPES},top_k,layout"},
        ours=_ANY_WINDOW | {"top_k": "1..16"},
    ),
    "dense": OperatorDomain(
        fixed=_NO_SELECTION,
        defaults={"static": "dtype,head_dim,value_dim,group,kv_heads,layout,causal"},
        ours=_ANY_WINDOW
        | _BLOCK_SIZES
        | {"lookahead": f"none,{LOOKAHEADS}", "sinks": "all", "static": "dtype,head_dim,value_dim"},
    ),
    "sparse-mla": _LATENT._replace(
        fixed={"selection": "sparse"},
        defaults={
            **_LATENT.defaults,
            "width": "1..8,16,31,32,33,64,65,100,128,192",
            "block_size": "16,32,64",
            "static": f"{_LATENT_SHAPES},width,layout",
        },
        ours={**_LATENT.ours, "counts": "none"},
        our_conventions={"duplicates": "twice", "repeats": "budget"},
    ),
    "mla-decode": _LATENT._replace(
        fixed=_NO_SELECTION | _DECODING | {"blocks_as": "indices"},
        limits={**_LATENT.limits, **_CACHED, "queries": "one,few"},
        ours={**_LATENT.ours, "queries": "one"},
        defaults={
            **_LATENT.defaults,
            "queries": "one",
            "empty_sequences": False,
            "static": f"{_LATENT_SHAPES},cache,page_size",
        },
    ),
    "vertical-slash": OperatorDomain(
        fixed=_UNLISTED | _NO_CHOICE | {"queries": "same", "causal": True, "layout": "batched"},
        defaults={"block_size": 64, "static": _SHAPES},
    ),
    "indexer": OperatorDomain(
        fixed=_RANGES | {"dtype": "float8_e4m3fn"},
        limits={},
        defaults={
            **_ANY_RANGE,
            "head_dim": "32,64,128",
            "group": "1..32,64",
            "queries": "same,fewer,one",
            "values": "normal,flat,zero-q,peaked,sharp,k-offset,outliers,repeated,rising,negative,"
            "full-scale",
            "static": "head_dim,group",
        },
        ours=_BLOCK_SIZES | {"static": "head_dim"},
    ),
    "topk": OperatorDomain(
        fixed=_RANGES | {"head_dim": 1, "group": 1, "values": "normal"},
        defaults={
            **_ANY_RANGE,
            "dtype": "float32",
            "top_k": "1,2,3,8,16,33,64,100,256,2048",
            "length": "1..32768",
            "queries": "fewer,one",
            "static": "dtype,top_k",
        },
        ours=_BLOCK_SIZES
        | {"dtype": "float16,bfloat16,float32", "queries": "fewer,one", "static": "dtype"}
        | {"length": "1..16384"},  # an interpreter is slow
    ),
    "attention": OperatorDomain(
        fixed={"selection": "sparse"},
        defaults={
            "cache": "none",
            "splits": 1,
            "static": "dtype,head_dim,value_dim,group,kv_heads,layout,causal,cache,page_size",
        },
        ours=_BLOCK_SIZES
        | {
            **{name: key.words for name, key in OPTIONS.items() if name in FEATURES},
            **_ANY_WINDOW,
            "lookahead": f"none,{LOOKAHEADS}",
            "softcap": "none,2,30",
            "chunk": "none,1,16,40,64,100",
            "key_stride": "none,2,4,16",
            "query_offset": "none,0,37,64",
            "fp8": "none,unscaled,tensor,head,token,16,128",
            "queries": "all",
            "splits": "1,2,3,4,7,20",
            "static": "dtype,head_dim,value_dim",
        },
    ),
    "dsa": _LATENT._replace(
        fixed=_NO_SELECTION | {"causal": True, "kv_heads": 1, "layout": "packed"},
        limits={**_LATENT.limits, "queries": "same,fewer,one"},
        defaults={
            **_LATENT.defaults,
            "top_k": "1,2,3,8,16,33,64,100,256",
            "block_size": "16,32,64",
            "length": "1..1100",
            "static": f"{_LATENT_SHAPES},top_k,index_heads,index_dim",
        },
        ours={**_LATENT.ours, "static": "dtype,value_dim,rope_dim,index_dim"},
    ),
    "merge": OperatorDomain(
        fixed=_NO_SELECTION
        | {"queries": "same", "causal": False, "scale": "default", "values": "normal"}
        | {"head_dim": 1, "kv_heads": 1, "block_size": 16},
        defaults={
            "value_dim": "16..256:8,512",
            "length": "1..600",
            "layout": "packed",
            "static": "dtype,value_dim",
        },
        ours={"value_dim": "16..512", "static": "dtype,value_dim"},
    ),
}


def varies(op: str, key: str) -> bool:
    """Whether a domain of the operator may choose the key's values."""
    return has_key(op, key) and key not in DOMAINS[op].fixed


def has_key(op: str, key: str) -> bool:
    if key in CACHE_KEYS:
        return OPERATORS[op].is_cached or OPERATORS[op].is_general
    return key in OPERATORS[op].keys if key in OPTIONS else key not in DOMAINS[op].derived
