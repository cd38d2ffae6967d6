"""DeepSeek V3.2's fp8 scoring of keys. Its heads are the group of one KV head."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from sparsecheck.spec.noise import Noise
from sparsecheck.spec.operators.base import (
    NO_SELECTION,
    WINDOWS,
    Extras,
    Input,
    Operator,
    Output,
    packed_ranges,
)

if TYPE_CHECKING:
    from sparsecheck.spec.case import Span
    from sparsecheck.spec.recipe import Recipe

# A kernel gets only each row's range. Sequences, causality and the window are how those are drawn.
RANGES = {"layout": "packed", "kv_heads": 1, "value_dim": 1, "scale": "default"}
ANY_RANGE = {"causal": "true,false", "window": f"none,{WINDOWS}", "block_size": "16,32,64,128"}


def _inputs(recipe: "Recipe", spans: Sequence["Span"]) -> Extras:
    """weights: [query tokens, heads]; k_scale: [key tokens], from 2⁻⁸ to 2."""
    noise, keys = Noise(recipe.seed, "indexer"), sum(recipe.k_lens)
    weights = noise.normal(sum(recipe.q_lens), recipe.group)
    k_scale = np.ldexp(1 + noise.uniform(keys), -noise.below(9, keys))
    floats = {"weights": weights.astype(np.float32), "k_scale": k_scale.astype(np.float32)}
    return packed_ranges(recipe, spans) | floats


INPUTS = dict.fromkeys(("weights", "k_scale"), Input(is_float32=True))
OUTPUTS = {"logits": Output("queries", "kv_heads", "keys", is_float32=True, column_word="key")}
OPERATORS = {
    "indexer": Operator(
        "fp8 scores of the keys in each row's range",
        ("logits",),
        selects="all",
        is_square=True,
        options=("window",),
        fixed=NO_SELECTION | RANGES | {"dtype": "float8_e4m3fn"},
        limits={},
        defaults=ANY_RANGE
        | {"head_dim": "32,64,128", "group": "1..32,64", "queries": "same,fewer,one"}
        | {"values": "normal,flat,zero-q,peaked,sharp,k-offset,outliers,repeated,rising,negative"}
        | {"static": "head_dim,group"},
        ours={"block_size": ANY_RANGE["block_size"], "static": "head_dim"},
        inputs=("starts", "ends", *INPUTS),
        extras=_inputs,
    )
}
