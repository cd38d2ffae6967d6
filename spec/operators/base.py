"""How an operator is described, and the parts that several descriptions share."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sparsecheck.spec.arrays import Flags, Integers
from sparsecheck.spec.key import by_name, counts, sizes
from sparsecheck.spec.precision import WIDE_TYPES

if TYPE_CHECKING:
    from sparsecheck.spec.case import Span
    from sparsecheck.spec.recipe import Recipe

Extras = dict[str, NDArray[Any]]
TENSORS = ("out", "lse", "dq", "dk", "dv")
CACHE_KEYS = ("cache", "blocks_as", "splits", "page_size", "page_order", "slack")


class Input(NamedTuple):
    """A tensor beside q, k and v."""

    rows: str | None = None  # "queries" follow the layout, and "sequences" are copied with a case
    is_float32: bool = False  # otherwise it has the case's dtype, or int32


class Output(NamedTuple):
    """A result is [rows, heads] or [rows, heads, columns]."""

    rows: str  # "queries", "keys", their "blocks", as many as the longest's "tiles", or "one"
    heads: str  # this and `columns` name sizes of a Case
    columns: str | None = None
    gradient_of: str | None = None
    needs: str | None = None  # an input without which there is no such result
    is_float32: bool = False
    row_word: str = "token"
    column_word: str = "channel"


class Operator(NamedTuple):
    summary: str
    tensors: tuple[str, ...] = TENSORS  # each follows those that it is made from
    selects: str = "lists"  # or "mask", or "all" blocks
    per_query_head: bool = False  # otherwise a GQA group shares its selection
    per_query_block: bool = False  # otherwise each token has its own
    by_token: bool = False  # lists name keys, and the block size only shapes lengths and values
    is_cached: bool = False  # K and V lie in a cache, and the domain has the CACHE_KEYS
    is_latent: bool = False  # V is the first channels of K
    is_square: bool = False  # a tensor has a column for each key of every sequence
    presets: tuple[str, ...] = ()  # by default one, which has its name
    options: tuple[str, ...] = ()  # domain keys that only some operators have
    fixed: Mapping[str, Any] = {}  # domain keys that can have no other value
    limits: Mapping[str, Any] = {"dtype": WIDE_TYPES}  # those that can have only some
    defaults: Mapping[str, Any] = {}  # those whose default is not the usual one
    derived: Mapping[str, Callable[["Recipe"], Any]] = {}  # those that follow from others
    ours: Mapping[str, Any] = {}  # where the built-in kernels claim other values than usual
    our_conventions: Mapping[str, str] = {}
    inputs: tuple[str, ...] = ()  # those of the INPUTS that it may have
    extras: Callable[["Recipe", Sequence["Span"]], Extras] | None = None  # builds them
    unread: Callable[["Recipe", "Span"], Flags] | None = None  # [Tk], without a selection

    @property
    def has_gradients(self) -> bool:
        return "dq" in self.tensors

    @property
    def attends(self) -> bool:
        """It is one softmax over some keys."""
        return "lse" in self.tensors


OUTPUTS = {
    "out": Output("queries", "heads", "value_dim"),
    "lse": Output("queries", "heads", is_float32=True),
    "dq": Output("queries", "heads", "head_dim", gradient_of="q"),
    "dk": Output("keys", "kv_heads", "head_dim", gradient_of="k"),
    "dv": Output("keys", "kv_heads", "value_dim", gradient_of="v"),
    "indices": Output("queries", "kv_heads", "top_k", column_word="slot"),
}
INPUTS = {"starts": Input(), "ends": Input()}
OPTIONS = by_name(
    sizes("window", "keys that a query sees, up to its own", (), "none", usual=17, paired=True),
    counts("top_k", "how many of the best are chosen", (1, 2, 3, 4, 5, 8, 16), usual=4),
)
WINDOWS = "1,2,7,15,16,17,31,32,33,48,63,64,65,100,128,129"

NO_LISTS = {
    "counts": "none",
    "pad": "-1",
    "order": "ascending",
    "holes": False,
    "duplicates": False,
}
NO_CHOICE = {"selection": "sparse", "future_blocks": False, "empty_rows": False}
NO_SELECTION = NO_LISTS | NO_CHOICE | {"width": 1, "pattern": "random"}
SHAPES = "dtype,block_size,head_dim,value_dim,group,kv_heads"
PACKED = {"layout": "packed", "static": SHAPES}


def key_ranges(recipe: "Recipe", span: "Span") -> tuple[Integers, Integers]:
    """[Tq] each: the first key in reach of a query, and the end of those."""
    shift = span.k_len - span.q_len if recipe.conventions.alignment == "bottom-right" else 0
    after = np.arange(span.q_len) + shift + 1
    ends = after.clip(0, span.k_len) if recipe.causal else np.full(span.q_len, span.k_len)
    window = recipe.option("window")
    return (after - window).clip(0, ends) if window else np.zeros_like(ends), ends


def packed_ranges(recipe: "Recipe", spans: Sequence["Span"]) -> Extras:
    """starts, ends: [query tokens], counted from the first key of all."""
    ranges = [np.stack(key_ranges(recipe, span)) + span.keys.start for span in spans]
    return dict(zip(("starts", "ends"), np.concatenate(ranges, axis=1), strict=True))
