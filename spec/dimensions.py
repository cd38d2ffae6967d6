"""The keys of a domain: what each means, which values it takes and its default."""

from sparsecheck.spec.cache import BLOCKS_AS, CACHES, PAGE_ORDERS
from sparsecheck.spec.case import LAYOUTS
from sparsecheck.spec.dimension import sizes, words
from sparsecheck.spec.encoding import COUNTS, DEAD_MEMORY, ORDERS, PADS
from sparsecheck.spec.operators import OPTIONS
from sparsecheck.spec.patterns import PATTERNS
from sparsecheck.spec.precision import HALF_TYPES, PRECISIONS
from sparsecheck.spec.values import GRADIENT_FAMILIES, VALUE_FAMILIES

STATIC_KEYS = (
    *("dtype", "block_size", "head_dim", "value_dim", "group", "kv_heads", "width"),
    *("layout", "counts", "causal", "scale", "sequences", "length"),
    *("cache", "blocks_as", "splits", "page_size", *OPTIONS),
)
_BOTH = (False, True)

DIMENSIONS = {
    "dtype": words("number format", PRECISIONS, HALF_TYPES),
    "head_dim": sizes("channels of q and k", range(16, 257, 8)),
    "value_dim": sizes("channels of v", range(16, 257, 8), "same"),
    "group": sizes("query heads for each KV head", range(1, 33)),
    "kv_heads": sizes("KV heads", range(1, 5)),
    "block_size": sizes("keys in a block", (16, 32, 64, 128)),
    "layout": words("equal lengths, or cu_seqlens", LAYOUTS, ("batched",)),
    "sequences": sizes("sequences in a case", range(1, 6)),
    "length": sizes("keys in a sequence", range(1, 2049)),
    "ragged": words("lengths that end inside a block", _BOTH),
    "empty_sequences": words("packed sequences without tokens", _BOTH),
    "queries": words("Tq against Tk", ("same", "fewer", "one", "more"), ("same",)),
    "causal": words("queries see no later key", (True, False), (True,)),
    "scale": words("softmax scale", ("default", "positive", "negative"), ("default", "positive")),
    "width": sizes("slots in an index list, or the most blocks in a mask's row", range(1, 17)),
    "counts": words("how block counts are passed", COUNTS, ("none",)),
    "pad": words("the id that marks padding", PADS, ("-1",)),
    "order": words("order of ids in a list", ORDERS),
    "holes": words("padding between live slots", _BOTH),
    "duplicates": words("a list names a block twice", _BOTH, (False,)),
    "future_blocks": words("lists name blocks after the query", _BOTH),
    "empty_rows": words("queries that select nothing", _BOTH, (False,)),
    "selection": words("lists hold some or all visible blocks", ("sparse", "full"), ("sparse",)),
    "pattern": words("how blocks are chosen", PATTERNS),
    "values": words("family of q, k and v", VALUE_FAMILIES),
    "grad_values": words("family of dO", GRADIENT_FAMILIES),
    "dead_memory": words("what unselected blocks hold", DEAD_MEMORY, ("plain", "junk")),
    "strided": words("tensors are views with gaps", _BOTH, (False,)),
    "cache": words("decode: the padded side of the cache, or pages", CACHES, ("right",)),
    "blocks_as": words("decode: how the selection is passed", BLOCKS_AS, ("indices",)),
    "splits": sizes("decode: parts that the blocks are split into", (1, 2, 3, 4, 7, 20)),
    "page_size": sizes("decode: keys in a page", (16, 64, 256)),
    "page_order": words("decode: order of the pages in memory", PAGE_ORDERS),
    "slack": words("decode: the cache is longer than any sequence", _BOTH),
    **OPTIONS,
    "static": words("keys that make the kernel recompile", STATIC_KEYS, STATIC_KEYS[:9]),
}
