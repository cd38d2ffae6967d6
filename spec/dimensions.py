"""The keys of a domain: what each means, which values it takes and its default."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from sparsecheck.spec.cache import BLOCKS_AS, CACHES, PAGE_ORDERS
from sparsecheck.spec.case import LAYOUTS
from sparsecheck.spec.encoding import COUNTS, DEAD_MEMORY, ORDERS, PADS
from sparsecheck.spec.errors import invalid, one_of
from sparsecheck.spec.patterns import PATTERNS
from sparsecheck.spec.precision import HALF_TYPES, PRECISIONS, canonical_dtype
from sparsecheck.spec.values import GRADIENT_FAMILIES, VALUE_FAMILIES

Options = tuple[Any, ...]
LARGEST = 2**17
_BOTH = (False, True)
_FLAG_WORDS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_RANGE = re.compile(r"(\d+)\.\.(\d+)(?::([1-9]\d*))?")


@dataclass(frozen=True)
class Dimension:
    meaning: str
    default: Options
    words: Options = ()  # the legal values that are not sizes, simplest first
    sizes: bool = False

    def read(self, key: str, given: Any) -> Options:
        """Accept one value, a collection, or text such as "16,32" and "16..128:16"."""
        if isinstance(given, str):
            given = [part for part in given.split(",") if part.strip()]
        items = list(given) if isinstance(given, Iterable) else [given]
        values = {value for item in items for value in self._read_one(key, item)}
        if not values and key != "static":
            raise invalid(key, given, "at least one value")
        words = [word for word in self.words if word in values]
        return (*words, *sorted(values.difference(words)))

    def _read_one(self, key: str, item: Any) -> Iterable[Any]:
        text = str(item).strip().lower()
        if key == "dtype":
            return [canonical_dtype(item)]
        if set(self.words) == set(_BOTH):
            if text not in _FLAG_WORDS:
                raise invalid(key, item, "true or false")
            return [_FLAG_WORDS[text]]
        if text in self.words:
            return [text]
        if not self.sizes:
            raise invalid(key, item, one_of(self.words, text))
        bounds = _RANGE.fullmatch(f"{text}..{text}" if text.isdecimal() else text)
        if not bounds or not 1 <= int(bounds[1]) <= int(bounds[2]) <= LARGEST:
            words = "".join(f"{word}, " for word in self.words)
            raise invalid(key, item, f"{words}a size from 1 to {LARGEST} or a range like 16..128")
        return range(int(bounds[1]), int(bounds[2]) + 1, int(bounds[3] or 1))


def _sizes(meaning: str, default: Iterable[Any], *words: str) -> Dimension:
    return Dimension(meaning, (*words, *default), words, sizes=True)


def _words(meaning: str, words: Iterable[Any], default: Options | None = None) -> Dimension:
    words = tuple(words)
    return Dimension(meaning, default or words, words)


STATIC_KEYS = (
    *("dtype", "block_size", "head_dim", "value_dim", "group", "kv_heads", "width"),
    *("layout", "counts", "causal", "scale", "sequences", "length"),
    *("cache", "blocks_as", "splits", "page_size"),
)

DIMENSIONS = {
    "dtype": _words("number format", PRECISIONS, HALF_TYPES),
    "head_dim": _sizes("channels of q and k", range(16, 257, 8)),
    "value_dim": _sizes("channels of v", range(16, 257, 8), "same"),
    "group": _sizes("query heads for each KV head", range(1, 33)),
    "kv_heads": _sizes("KV heads", range(1, 5)),
    "block_size": _sizes("keys in a block", (16, 32, 64, 128)),
    "layout": _words("equal lengths, or cu_seqlens", LAYOUTS, ("batched",)),
    "sequences": _sizes("sequences in a case", range(1, 6)),
    "length": _sizes("keys in a sequence", range(1, 2049)),
    "ragged": _words("lengths that end inside a block", _BOTH),
    "empty_sequences": _words("packed sequences without tokens", _BOTH),
    "queries": _words("Tq against Tk", ("same", "fewer", "one", "more"), ("same",)),
    "causal": _words("queries see no later key", (True, False), (True,)),
    "scale": _words("softmax scale", ("default", "positive", "negative"), ("default", "positive")),
    "width": _sizes("slots in an index list, or the most blocks in a mask's row", range(1, 17)),
    "counts": _words("how block counts are passed", COUNTS, ("none",)),
    "pad": _words("the id that marks padding", PADS, ("-1",)),
    "order": _words("order of ids in a list", ORDERS),
    "holes": _words("padding between live slots", _BOTH),
    "duplicates": _words("a list names a block twice", _BOTH, (False,)),
    "future_blocks": _words("lists name blocks after the query", _BOTH),
    "empty_rows": _words("queries that select nothing", _BOTH, (False,)),
    "selection": _words("lists hold some or all visible blocks", ("sparse", "full"), ("sparse",)),
    "pattern": _words("how blocks are chosen", PATTERNS),
    "values": _words("family of q, k and v", VALUE_FAMILIES),
    "grad_values": _words("family of dO", GRADIENT_FAMILIES),
    "dead_memory": _words("what unselected blocks hold", DEAD_MEMORY, ("plain", "junk")),
    "strided": _words("tensors are views with gaps", _BOTH, (False,)),
    "cache": _words("decode: the padded side of the cache, or pages", CACHES, ("right",)),
    "blocks_as": _words("decode: how the selection is passed", BLOCKS_AS, ("indices",)),
    "splits": _sizes("decode: parts that the blocks are split into", (1, 2, 3, 4, 7, 20)),
    "page_size": _sizes("decode: keys in a page", (16, 64, 256)),
    "page_order": _words("decode: order of the pages in memory", PAGE_ORDERS),
    "slack": _words("decode: the cache is longer than any sequence", _BOTH),
    "static": _words("keys that make the kernel recompile", STATIC_KEYS, STATIC_KEYS[:9]),
}


def read_knob(key: str, given: Any) -> Options:
    """Numbers, flags or words, in the order given. The first is the plainest."""
    if isinstance(given, str):
        given = [_literal(part.strip()) for part in given.split(",") if part.strip()]
    options = tuple(given) if isinstance(given, Iterable) else (given,)
    if not options or not all(isinstance(option, int | float | str) for option in options):
        raise invalid(key, given, "numbers, true or false, or words")
    return options


def _literal(text: str) -> Any:
    try:
        return json.loads(text.lower())
    except ValueError:
        return text


def format_options(options: Options) -> str:
    """The text that `Dimension.read` would read back."""
    sizes = [option for option in options if type(option) is int]
    parts = [str(option).lower() for option in options if type(option) is not int]
    step = sizes[1] - sizes[0] if len(sizes) > 3 else 0
    if step and sizes == list(range(sizes[0], sizes[-1] + 1, step)):
        return ",".join([*parts, f"{sizes[0]}..{sizes[-1]}" + (f":{step}" if step > 1 else "")])
    return ",".join([*parts, *map(str, sizes)])
