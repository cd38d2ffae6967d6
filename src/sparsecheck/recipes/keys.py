"""The keys of a domain. Plans, searches, shrinking and descriptions all loop over these."""

from sparsecheck.recipes.encoding import COUNTS, DEAD_MEMORY, ORDERS, PADS, STRIDES
from sparsecheck.recipes.key import by_name, counts, sizes, words
from sparsecheck.recipes.operator_domains import OPTIONS
from sparsecheck.recipes.selection_patterns import PATTERNS
from sparsecheck.recipes.value_families import (
    EXTREME_FAMILIES,
    GRADIENT_FAMILIES,
    OF_ATTENTION,
    VALUE_FAMILIES,
)
from sparsecheck.spec.cache import BLOCKS_AS, CACHES, PAGE_ORDERS
from sparsecheck.spec.layout import LAYOUTS
from sparsecheck.spec.precision import HALF_TYPES, PRECISIONS

_BOTH, _OFF = (False, True), (False,)
_SELECTING = {"blocks": "tokens"}
_IN_LISTS, _PAGED = {**_SELECTING, "blocks_as": "indices", "width": 4}, {"cache": "paged"}

RELATIONS = "same", "fewer", "one", "more"  # `few` and `mixed` are only parts of these
_SHAPES = by_name(
    words("dtype", "number format", PRECISIONS, HALF_TYPES, static=True),
    sizes("block_size", "keys in a block", (16, 32, 64, 128), usual=16),
    sizes("head_dim", "channels of q and k", range(16, 257, 8), usual=32, paired=True),
    sizes("value_dim", "channels of v", range(16, 257, 8), "same", usual=24, paired=True),
    counts("group", "query heads for each KV head", range(1, 33), usual=2, paired=True),
    counts("kv_heads", "KV heads", range(1, 10), paired=True),
    counts(
        "width",
        "slots in a list, or the most blocks in a mask's row",
        range(1, 34),
        usual=4,
        needs=_SELECTING,
    ),
    words("layout", "equal lengths, or cu_seqlens", LAYOUTS, ("batched",), static=True),
    words(
        *("counts", "how block counts are passed", COUNTS, ("none",)),
        static=True,
        needs=_SELECTING,
        phrase="counts as {}",
    ),
)
_LENGTHS = by_name(
    counts("sequences", "sequences in a case", range(1, 34), paired=True),
    counts("length", "keys in a sequence", range(1, 4225)),
    words("ragged", "lengths that end inside a block", _BOTH, usual=True),
    words(
        *("empty_sequences", "packed sequences without tokens", _BOTH),
        needs={"layout": "packed", "sequences": 3},
    ),
    words("queries", "Tq against Tk", (*RELATIONS, "few", "mixed"), ("same",)),
)
_MEANING = by_name(
    words(
        *("causal", "queries see no later key", (True, False), (True,)),
        static=True,
        phrase="not causal",
    ),
    words(
        *("scale", "softmax scale", ("default", "positive", "negative"), ("default", "positive")),
        is_real=True,
        static=True,
    ),
    words(
        *("values", "family of q, k and v", VALUE_FAMILIES, OF_ATTENTION),
        kind="family",
        extremes=EXTREME_FAMILIES,
        weight=6,
        phrase="{} values",
    ),
    words(
        *("grad_values", "family of dO", GRADIENT_FAMILIES),
        kind="family",
        extremes=("ones", "small"),
        weight=2,
    ),
    words("pattern", "how blocks are chosen", PATTERNS, kind="family", needs=_SELECTING),
    words("selection", "lists hold some or all visible blocks", ("sparse", "full"), ("sparse",)),
    words(
        "future_blocks",
        "lists name blocks after the query",
        _BOTH,
        needs=_SELECTING,
        phrase="future blocks",
    ),
    words(
        *("duplicates", "a list names a block twice", _BOTH, _OFF),
        needs=_IN_LISTS,
        weight=2,
        phrase="duplicates",
    ),
    words(
        "empty_rows",
        "queries that select nothing",
        _BOTH,
        _OFF,
        needs=_SELECTING,
        weight=2,
        phrase="empty rows",
    ),
)
_STORAGE = by_name(
    words("pad", "the id that marks padding", PADS, ("-1",), needs=_IN_LISTS, phrase="pad {}"),
    words("order", "order of ids in a list", ORDERS, needs=_IN_LISTS, phrase="{} order"),
    words("holes", "padding between live slots", _BOTH, needs=_IN_LISTS, phrase="holes"),
    words(
        *("dead_memory", "what unselected blocks hold", DEAD_MEMORY, ("plain", "junk")),
        phrase="{} in dead memory",
    ),
    words(
        *("strided", "views: all with gaps, K and V in one buffer, or only dO", STRIDES),
        weight=4,
        phrase="strided={}",
    ),
    words(
        *("reused", "other calls have the same shapes, and one the same storage", _BOTH),
        weight=8,
        phrase="in reused tensors",
    ),
)
_CACHE = by_name(
    words("cache", "the cache's padded side, or pages", ("none", *CACHES), ("right",), static=True),
    words(
        "blocks_as",
        "how the selection is passed",
        BLOCKS_AS,
        ("indices",),
        needs=_SELECTING,
        static=True,
    ),
    sizes(
        *("splits", "parts that the keys are split into", (1, 2, 3, 4, 7, 20)),
        paired=True,
        phrase="{} splits",
    ),
    sizes("page_size", "keys in a page", (16, 64, 256), usual=16, paired=True, needs=_PAGED),
    words("page_order", "order of the pages in memory", PAGE_ORDERS, needs=_PAGED),
    words("slack", "the cache is longer than any sequence", _BOTH, needs={"cache": "right"}),
)
CASE_KEYS = _SHAPES | _LENGTHS | _MEANING | _STORAGE | _CACHE | OPTIONS  # a case has one of each
_STATIC = [name for name, key in CASE_KEYS.items() if key.static]
MULTIPLES = by_name(
    sizes("query_multiple", "each Tq is a multiple of it", (1,)),
    sizes("offset_multiple", "each Tk - Tq is a multiple of it", (1,)),
)
# They tie a case's lengths together, and so are no values of its own.
TIES = MULTIPLES | by_name(
    words("equal_lengths", "all sequences have one Tq and one Tk", _BOTH, _OFF)
)
KEYS = CASE_KEYS | TIES
KEYS["static"] = words("static", "keys that make the kernel recompile", _STATIC, tuple(_SHAPES))
