"""The best columns in each row's range. A case's q, k and v play no part."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from sparsecheck.spec.arrays import Floats
from sparsecheck.spec.key import by_name, words
from sparsecheck.spec.noise import Noise
from sparsecheck.spec.operators.base import (
    NO_SELECTION,
    Extras,
    Input,
    Operator,
    Output,
    packed_ranges,
)
from sparsecheck.spec.operators.indexer import ANY_RANGE, RANGES
from sparsecheck.spec.precision import PRECISIONS

if TYPE_CHECKING:
    from sparsecheck.spec.case import Span
    from sparsecheck.spec.recipe import Recipe

# Each reshapes normal values. Case files name them, so a released one never changes.
_SCORES: dict[str, Callable[[Floats], Floats]] = {
    "normal": lambda x: x,
    "ties": lambda x: np.floor(2 * x),
    "equal": np.ones_like,
    "near-equal": lambda x: 1.5 + x * 2.0**-16,  # one bucket of a radix select holds them all
    "negative": lambda x: x - 5,
    "signed-zeros": lambda x: np.where(abs(x) < 2, 0 * x, x),
    "wide": lambda x: np.ldexp(x, (x * 1000 % 24).astype(int) - 12),
    "infinite": lambda x: np.select([x > 2, x < -0.5], [np.inf, -np.inf], x),
    "ascending": np.sort,
    "descending": lambda x: np.sort(x)[:, ::-1],
}
_OUTSIDE = {"junk": 3e4, "nan": np.nan}


def _scores(recipe: "Recipe", spans: Sequence["Span"]) -> Extras:
    """scores: [query tokens, key tokens]. Those outside a range are dead memory."""
    ranges, columns = packed_ranges(recipe, spans), np.arange(sum(recipe.k_lens))
    normal = Noise(recipe.seed, "scores").normal(sum(recipe.q_lens), len(columns))
    scores = _SCORES[recipe.option("scores")](normal)
    is_inside = (ranges["starts"][:, None] <= columns) & (columns < ranges["ends"][:, None])
    scores = np.where(is_inside, scores, _OUTSIDE.get(recipe.encoding.dead_memory, scores))
    return ranges | {"scores": PRECISIONS[recipe.dtype].round(scores)}


OPTIONS = by_name(
    words(
        *("scores", "family of the scores", _SCORES),
        kind="family",
        extremes=("equal", "signed-zeros", "ascending", "descending"),
        static=True,
    )
)
INPUTS = {"scores": Input()}
OUTPUTS = {"top_scores": Output("queries", "kv_heads", "top_k", column_word="rank")}
OPERATORS = {
    "topk": Operator(
        "the best columns in each row's range",
        ("indices", "top_scores"),
        selects="all",
        is_square=True,
        options=("top_k", "scores", "window"),
        fixed=NO_SELECTION | RANGES | {"head_dim": 1, "group": 1, "values": "normal"},
        defaults=ANY_RANGE
        | {"dtype": "float32", "top_k": "1,2,3,8,16,33,64,100,256,2048", "length": "1..16384"}
        | {"queries": "fewer,one", "static": "dtype,top_k"},
        ours={"dtype": "float16,bfloat16,float32", "queries": "fewer,one"}
        | {"block_size": ANY_RANGE["block_size"], "static": "dtype"},
        inputs=("starts", "ends", *INPUTS),
        extras=_scores,
    )
}
