"""The operators: each is a type of problem, with the features and results that it has."""

from typing import Any, NamedTuple

from sparsecheck.spec.attention import Attention, GatedNsa, IndexedMla, Pooling
from sparsecheck.spec.errors import require_choice
from sparsecheck.spec.features import FEATURES, MASKS, SCORES
from sparsecheck.spec.problem import Indexer, Merge, Problem, Ranged, TopK
from sparsecheck.spec.tensors import GATES, GRADIENTS, MAPS, OUTPUTS, TENSORS


class Operator(NamedTuple):
    summary: str
    tensors: tuple[str, ...] = TENSORS  # each follows those that it is made from
    problem: type[Problem] = Attention
    selects: str = "lists"  # or "mask", or "all" blocks
    per_query_head: bool = False  # otherwise a GQA group shares its selection
    per_query_block: bool = False  # otherwise each token has its own
    by_token: bool = False  # lists name keys, and the block size only shapes lengths and values
    is_cached: bool = False  # K and V lie in a cache
    is_latent: bool = False  # V is the first channels of K
    options: tuple[str, ...] = ()  # settings that only some operators have
    inputs: tuple[str, ...] = ()  # those of the INPUTS that it may have, beside its features'
    features: tuple[str, ...] = ()  # more settings, which are off unless a domain asks for them

    @property
    def keys(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys((*self.options, *self.features)))

    @property
    def results(self) -> tuple[str, ...]:
        """Its tensors, and those that its features add."""
        inputs = {name for key in self.features for name in FEATURES[key].tensors}
        added = (name for name, output in OUTPUTS.items() if output.needs in inputs)
        kept = (name for name in added if self.has_gradients or name not in GRADIENTS)
        return tuple(dict.fromkeys((*self.tensors, *kept)))

    @property
    def is_general(self) -> bool:
        """Each case chooses its own kind of selection, and whether it has a cache."""
        return "blocks" in self.features

    @property
    def has_logits(self) -> bool:
        return issubclass(self.problem, Attention)

    @property
    def has_gradients(self) -> bool:
        return "dq" in self.tensors

    @property
    def attends(self) -> bool:
        """It is one softmax over some keys."""
        return self.problem is Attention

    @property
    def has_ranges(self) -> bool:
        """A tensor then has a column for each key of every sequence."""
        return issubclass(self.problem, Ranged)


_ANY = (*MASKS, *SCORES, "fp8")
_OF_BLOCKS = (*_ANY, "variable_blocks", "grad_lse")
_ONE_TOKEN = tuple(key for key in _ANY if key not in ("lookahead", "key_stride", "query_offset"))
# Each table is in the order of every list that shows it.
OPERATORS = {
    "nsa": Operator(
        "NSA's selected attention: a list of key blocks for each token",
        features=(*_OF_BLOCKS, "filled"),
    ),
    "mask1d": Operator(
        "a mask of key blocks for each token and KV head", selects="mask", features=_OF_BLOCKS
    ),
    "mask2d": Operator(
        "a mask of tiles for each query head",
        selects="mask",
        per_query_head=True,
        per_query_block=True,
        features=_OF_BLOCKS,
    ),
    "decode": Operator(
        "one token for each sequence, over some blocks of a cache",
        ("out", "lse"),
        is_cached=True,
        features=(*_ONE_TOKEN, "variable_blocks", "filled", "append", "page_layout"),
    ),
    "pooling": Operator(
        "the causal attention map, max-pooled by blocks",
        MAPS,
        Pooling,
        selects="all",
    ),
    "nsa-full": Operator(
        "all of NSA: compression, top-k blocks, their attention, a window and gates",
        (
            *("k_cmp", "v_cmp", "o_cmp", "indices", "o_slc", "o_swa", "out"),
            *("dq", "dk", "dv", "dg_cmp", "dg_slc", "dg_swa"),
        ),
        GatedNsa,
        selects="all",
        options=("top_k", "window", "gates"),
        inputs=GATES,
    ),
    "dense": Operator(
        "flash attention, with a sliding window and sinks",
        (*TENSORS, "dsinks"),
        selects="all",
        options=("window", "lookahead", "sinks"),
        inputs=("sinks",),
        features=(*_ANY, "grad_lse"),
    ),
    "sparse-mla": Operator(
        "a list of keys for each token, over one latent KV",
        ("out", "lse", "dq", "dkv"),
        by_token=True,
        is_latent=True,
        options=("rope_dim",),
        features=(*_ANY, "filled", "grad_lse"),
    ),
    "mla-decode": Operator(
        "one or a few tokens for each sequence, over all of a latent cache",
        ("out", "lse"),
        selects="all",
        is_cached=True,
        is_latent=True,
        options=("rope_dim",),
        features=(*_ONE_TOKEN, "page_layout"),
    ),
    "vertical-slash": Operator(
        "lists of columns and diagonals for each query head",
        ("out", "lse"),
        selects="all",
        per_query_head=True,
        options=("columns", "diagonals"),
        inputs=("columns", "diagonals"),
    ),
    "indexer": Operator(
        "fp8 scores of the keys in each row's range",
        ("logits",),
        Indexer,
        selects="all",
        options=("window",),
        inputs=("starts", "ends", "weights", "k_scale"),
    ),
    "topk": Operator(
        "the best columns in each row's range",
        ("indices", "top_scores"),
        TopK,
        selects="all",
        options=("top_k", "scores", "window"),
        inputs=("starts", "ends", "scores"),
    ),
    "attention": Operator(
        "every mask, score, cache and format, in any combination",
        features=tuple(FEATURES),
    ),
    "merge": Operator(
        "attention's results over parts of the keys, merged by their LSEs",
        ("out", "lse"),
        Merge,
        selects="all",
        options=("parts", "lses", "empty_parts"),
        inputs=("partial_out", "partial_lse"),
    ),
    "dsa": Operator(
        "all of DeepSeek V3.2's attention: quantising, the indexer, top-k and sparse MLA",
        ("q_scales", "q_fp8", "k_scales", "k_fp8", "logits", "indices", "out", "lse"),
        IndexedMla,
        selects="all",
        is_latent=True,
        options=("rope_dim", "top_k", "index_heads", "index_dim"),
        inputs=("index_q", "index_k", "index_weights"),
    ),
}


def read_op(field: str, name: Any) -> str:
    word = str(name).strip().lower()
    require_choice(field, word, OPERATORS)
    return word
