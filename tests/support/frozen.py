"""One recipe for each name that a case file can hold. tests/samples/digests.json pins them."""

from dataclasses import replace

from sparsecheck.recipes.encoding import COUNTS, DEAD_MEMORY, ORDERS, PADS, Encoding
from sparsecheck.recipes.operator_domains import OPTIONS
from sparsecheck.recipes.recipe import Recipe
from sparsecheck.recipes.selection_patterns import PATTERNS
from sparsecheck.recipes.value_families import GRADIENT_FAMILIES, VALUE_FAMILIES
from sparsecheck.spec.cache import CACHES
from sparsecheck.spec.conventions import Conventions
from sparsecheck.spec.precision import WIDE_TYPES

BASE = Recipe(
    group=2,
    kv_heads=2,
    value_dim=24,
    q_lens=(40, 0, 5),
    k_lens=(90, 0, 3),
    picks=3,
    varied_picks=True,
    grad_values="normal",
    seed=7,
    encoding=Encoding(layout="packed", width=4),
)
DECODE = replace(BASE, op="decode", q_lens=(1, 1, 1), grad_values=None).stored(
    slack=True, page_size=48, page_order="shuffled", splits=3
)
_FIELDS = {
    "dtype": WIDE_TYPES,
    "values": VALUE_FAMILIES,
    "grad_values": GRADIENT_FAMILIES,
    "pattern": PATTERNS,
    "scale": [-1.0, 0.001],
    "grad_tokens": [0, 8],
    "causal": [False],
    "varied_picks": [False],
    **{flag: [True] for flag in ("future_blocks", "duplicates", "empty_rows")},
}
_ENCODINGS = {
    "counts": COUNTS,
    "pad": PADS,
    "order": ORDERS,
    "holes": [True],
    "dead_memory": DEAD_MEMORY,
}
_PLAIN = replace(BASE, picks=1, varied_picks=False).stored(width=1)
_RANGES = replace(_PLAIN, kv_heads=1, value_dim=1, grad_values=None)
FAMILY = {
    "nsa-full": replace(_PLAIN, op="nsa-full", q_lens=(40, 0, 3)).opting(top_k=4, window=17),
    "dense": replace(_PLAIN, op="dense").opting(window=33, sinks="normal"),
    "sparse-mla": replace(BASE, op="sparse-mla").opting(rope_dim=8),
    "mla-decode": replace(DECODE, op="mla-decode", picks=1).stored(width=1).opting(rope_dim=8),
    "vertical-slash": replace(
        _PLAIN, op="vertical-slash", q_lens=(90,) * 2, k_lens=(90,) * 2, grad_values=None
    )
    .stored(layout="batched")
    .opting(columns=5, diagonals=3),
    "indexer": replace(_RANGES, op="indexer", dtype="float8_e4m3fn").opting(window=33),
    "topk": replace(_RANGES, op="topk", dtype="float32", group=1, head_dim=1).opting(top_k=8),
}
ATTENTION = (
    replace(BASE, op="attention")
    .stored(cache="none", splits=2)
    .opting(blocks="tokens", softcap=2, alibi="heads", bias="masking", grad_lse=True)
)
_FAMILIES = {"gates": "nsa-full", "sinks": "dense", "scores": "topk"}
VARIANTS = {
    **{f"op={op}": recipe for op, recipe in FAMILY.items()},
    **{
        f"{key}={name}": FAMILY[op].opting(**{key: name})
        for key, op in _FAMILIES.items()
        for name in OPTIONS[key].words
    },
    **{f"lines={name}": replace(FAMILY["vertical-slash"], pattern=name) for name in PATTERNS},
    **{f"{key}={v}": replace(BASE, **{key: v}) for key, values in _FIELDS.items() for v in values},
    **{
        f"{key}={v}": replace(BASE, pattern="shared", encoding=replace(BASE.encoding, **{key: v}))
        for key, values in _ENCODINGS.items()
        for v in values
    },
    "top-left": replace(BASE, conventions=Conventions(alignment="top-left")),
    **{f"op={op}": replace(BASE, op=op) for op in ("mask1d", "mask2d")},
    "op=pooling": replace(BASE, op="pooling", q_lens=BASE.k_lens, grad_values=None),
    **{f"cache={cache}": DECODE.stored(cache=cache) for cache in CACHES},
}
