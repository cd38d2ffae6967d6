"""Flash attention, with a window and sinks."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from sparsecheck.spec.arrays import Flags, Floats
from sparsecheck.spec.key import by_name, sizes, words
from sparsecheck.spec.noise import Noise
from sparsecheck.spec.operators.base import (
    NO_SELECTION,
    TENSORS,
    WINDOWS,
    Extras,
    Input,
    Operator,
    Output,
    key_ranges,
)
from sparsecheck.spec.precision import PRECISIONS
from sparsecheck.spec.values import LOGIT_STEP

if TYPE_CHECKING:
    from sparsecheck.spec.case import Span
    from sparsecheck.spec.recipe import Recipe

LOOKAHEADS = "1,15,16,17,64,100"
# Each reshapes normal values. Case files name them, so a released one never changes.
SINKS: dict[str, Callable[[Floats], Floats]] = {
    "normal": lambda normal: 2.0 + 2.0 * normal,  # about the LSE of a short row
    "zero": np.zeros_like,
    "above": lambda normal: normal + LOGIT_STEP,
    "below": lambda normal: normal - LOGIT_STEP,
}


def _sinks(recipe: "Recipe", spans: Sequence["Span"]) -> Extras:
    if not (family := recipe.option("sinks")):
        return {}
    normal = Noise(recipe.seed, "sinks").normal(recipe.kv_heads * recipe.group)
    return {"sinks": PRECISIONS[recipe.dtype].round(SINKS[family](normal))}


def _before_every_window(recipe: "Recipe", span: "Span") -> Flags:
    return np.arange(span.k_len) < int(key_ranges(recipe, span)[0].min(initial=span.k_len))


OPTIONS = by_name(
    sizes(
        *("lookahead", "keys that a query sees after its own, unless causal", (), "none"),
        usual=15,
        paired=True,
        needs={"causal": False},
    ),
    words(
        *("sinks", "family of the attention sinks", ("none", *SINKS), ("none",)),
        extremes=("above", "below"),
        static=True,
    ),
)
INPUTS = {"sinks": Input()}
OUTPUTS = {"dsinks": Output("one", "heads", gradient_of="sinks", needs="sinks", row_word="")}
OPERATORS = {
    "dense": Operator(
        "flash attention, with a sliding window and sinks",
        (*TENSORS, "dsinks"),
        selects="all",
        presets=("flash_attn_func", "flash_attn_varlen_func", "sdpa"),
        options=("window", "lookahead", "sinks"),
        fixed=NO_SELECTION,
        defaults={"static": "dtype,head_dim,value_dim,group,kv_heads,layout,causal"},
        ours={"window": f"none,{WINDOWS}", "lookahead": f"none,{LOOKAHEADS}"}
        | {"block_size": "16,32,64,128", "static": "dtype,head_dim,value_dim"},
        inputs=("sinks",),
        extras=_sinks,
        unread=_before_every_window,
    )
}
