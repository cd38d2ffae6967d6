"""All of NSA: compression, selection, the window and the gates."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from sparsecheck.spec.arrays import Floats
from sparsecheck.spec.key import by_name, words
from sparsecheck.spec.noise import Noise
from sparsecheck.spec.operators.base import (
    NO_SELECTION,
    SHAPES,
    WINDOWS,
    Extras,
    Input,
    Operator,
    Output,
)
from sparsecheck.spec.precision import PRECISIONS, WIDE_TYPES

if TYPE_CHECKING:
    from sparsecheck.spec.case import Span
    from sparsecheck.spec.recipe import Recipe

BRANCHES = ("cmp", "slc", "swa")
# Each gives [branches, query tokens, Hq]. Case files name them, so a released one never changes.
_GATES: dict[str, Callable[[Noise, tuple[int, int]], Floats]] = {
    "sigmoid": lambda noise, shape: noise.uniform(3, *shape),
    "ones": lambda noise, shape: np.ones((3, *shape)),
    "raw": lambda noise, shape: noise.normal(3, *shape),
    "one-branch": lambda noise, shape: np.eye(3)[:, noise.below(3, *shape)],
}


def _gates(recipe: "Recipe", spans: Sequence["Span"]) -> Extras:
    shape = sum(recipe.q_lens), recipe.kv_heads * recipe.group
    gates = _GATES[recipe.option("gates")](Noise(recipe.seed, "gates"), shape)
    rounded = PRECISIONS[recipe.dtype].round(gates)
    present = BRANCHES if recipe.option("window") else BRANCHES[:2]
    return {f"g_{branch}": gate for branch, gate in zip(present, rounded, strict=False)}


OPTIONS = by_name(words("gates", "family of the gates", _GATES, kind="family", static=True))
INPUTS = {f"g_{branch}": Input("queries") for branch in BRANCHES}
OUTPUTS = {
    "k_cmp": Output("blocks", "kv_heads", "head_dim", row_word="block"),
    "v_cmp": Output("blocks", "kv_heads", "value_dim", row_word="block"),
    **{f"o_{b}": Output("queries", "heads", "value_dim", needs=f"g_{b}") for b in BRANCHES},
    **{f"d{gate}": Output("queries", "heads", gradient_of=gate, needs=gate) for gate in INPUTS},
}
OPERATORS = {
    "nsa-full": Operator(
        "all of NSA: compression, top-k blocks, their attention, a window and gates",
        (
            *("k_cmp", "v_cmp", "o_cmp", "indices", "o_slc", "o_swa", "out"),
            *("dq", "dk", "dv", "dg_cmp", "dg_slc", "dg_swa"),
        ),
        selects="all",
        options=("top_k", "window", "gates"),
        fixed=NO_SELECTION | {"causal": True},
        limits={"dtype": WIDE_TYPES, "queries": "same,fewer,one"},
        defaults={"block_size": "16,32,64", "static": f"{SHAPES},top_k,layout"},
        ours={"window": f"none,{WINDOWS}", "top_k": "1..16"},
        inputs=tuple(INPUTS),
        extras=_gates,
    )
}
