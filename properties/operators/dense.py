"""Flash attention, with a window and sinks."""

from dataclasses import replace
from typing import Any

import numpy as np

from sparsecheck.properties import relations
from sparsecheck.properties.facts import Facts
from sparsecheck.properties.faults.heads import beside_sinks
from sparsecheck.properties.faults.model import HeadModel
from sparsecheck.properties.faults.registry import fault
from sparsecheck.properties.operators.hints import SearchHints
from sparsecheck.properties.relations import Tensors, Variation
from sparsecheck.properties.triggers import (
    ATTENDING,
    COMMON,
    PACKED,
    TRAINING,
    Triggers,
    some_of,
    without,
)
from sparsecheck.recipes.build import build_case
from sparsecheck.recipes.recipe import Recipe
from sparsecheck.spec.arrays import Floats
from sparsecheck.spec.attention import Attention
from sparsecheck.spec.case import Case

WINDOWS, SINKS = "windows", "sinks"


@fault(WINDOWS, "window", "the window is one key too wide", needs=("window",))
def window_too_wide(window: Any, at: HeadModel) -> Any:
    return window + 1


@fault(WINDOWS, "window", "the window is one key too narrow", needs=("window",))
def window_too_narrow(window: Any, at: HeadModel) -> Any:
    return window - 1


@fault(WINDOWS, "window", "the window is ignored unless attention is causal", needs=("window",))
def window_only_if_causal(window: Any, at: HeadModel) -> Any:
    return window if at.problem.causal else np.inf


@fault(WINDOWS, "first_key", "the window is not masked inside its first tile", needs=("window",))
def window_by_tiles(first: Any, at: HeadModel) -> Any:
    return np.floor(first / at.size) * at.size


@fault(WINDOWS, "first_key", "the window's start ignores Tk - Tq", needs=("window",))
def window_top_left(first: Any, at: HeadModel) -> Any:
    return first - at.position + np.arange(at.span.q_len)


@fault(WINDOWS, "lookahead", "the window ends one key too early", needs=("window",))
def lookahead_too_short(ahead: Any, at: HeadModel) -> Any:
    return ahead - 1


@fault(SINKS, "sinks", "the sinks are ignored", needs=("sinks",))
def ignores_sinks(sinks: Any, problem: Attention) -> Any:
    return np.full_like(sinks, -1e30)


@fault(SINKS, "sinks", "a sink is multiplied by the scale", needs=("sinks",))
def scales_sinks(sinks: Any, problem: Attention) -> Any:
    return sinks * problem.scale


@fault(SINKS, "sinks", "a sink enters exp2 without the factor log2(e)", needs=("sinks",))
def sink_in_base_two(sinks: Any, problem: Attention) -> Any:
    return sinks * np.log(2)


@fault(SINKS, "sinks", "a sink is counted twice", needs=("sinks",))
def sink_counts_twice(sinks: Any, problem: Attention) -> Any:
    return sinks + np.log(2)


@fault(SINKS, "sinks", "the sinks are indexed by the KV head", needs=("sinks",))
def sink_of_kv_head(sinks: Any, problem: Attention) -> Any:
    return sinks[np.arange(problem.heads) // problem.group]


@fault(SINKS, "sunk_lse", "the LSE leaves out the sink", needs=("sinks",))
def lse_without_sink(lse: Any, at: tuple[Floats, Floats]) -> Any:
    return at[0]


@fault(
    SINKS,
    "sunk_lse",
    "a sink far above the keys overflows: it is not in the maximum",
    needs=("sinks",),
)
def sink_overflows(lse: Any, at: tuple[Floats, Floats]) -> Any:
    of_keys, sinks = at
    return np.where(np.isinf(np.exp(sinks - of_keys)), np.inf, lse)


@fault(SINKS, "lse_with_sink", "p is recomputed from an LSE that lacks the sink", needs=("sinks",))
def backward_without_sink(lse: Any, at: HeadModel) -> Any:
    return np.logaddexp.reduce(at.logits, axis=2, keepdims=True)


@fault(SINKS, "sink_terms", "the sinks' gradient has the wrong sign", needs=("sinks",))
def sink_gradient_negated(terms: Any, problem: Attention) -> Any:
    return -terms


@fault(SINKS, "sink_terms", "the sinks' gradient holds only the last sequence", needs=("sinks",))
def sink_gradient_overwritten(terms: Any, problem: Attention) -> Any:
    return terms[len(terms) - problem.q_lens[-1] :]


def wide_window(recipe: Recipe, case: Case) -> Variation | None:
    """A window that holds every key is none."""
    if recipe.option("window"):
        return None
    window = next((n for n in (64, 128) if n >= max(recipe.k_lens)), 2**17)
    wide = case.attention.masked_by(replace(case.attention.band, behind=window))
    return Variation([(recipe.opting(window=window), replace(case, problem=wide))])


def sinks_afterwards(recipe: Recipe, case: Case) -> Variation | None:
    """A sink only rescales the result that the keys alone give."""
    sinks = case.attention.sinks
    if sinks is None or not case.conventions.has_plain_lse:
        return None

    def rescaled(original: Tensors, results: list[Tensors]) -> Tensors:
        if "lse" not in original:
            return {}
        of_keys = results[0]["lse"].astype(np.float64)[..., None]
        out, lse = beside_sinks(results[0]["out"], of_keys, sinks[:, None])
        return {"out": out, "lse": lse[..., 0]}

    without_sinks = replace(recipe.opting(sinks="none"), grad_values=None)
    return Variation([(without_sinks, build_case(without_sinks))], rescaled)


def _window(facts: Facts) -> int:
    return facts.attention.band.behind or 0


def _sinks(facts: Facts) -> Floats:
    return np.zeros(0) if facts.attention.sinks is None else facts.attention.sinks


_TRIGGERS: Triggers = {
    "a window of one key": lambda f: _window(f) == 1,
    "a window that ends inside a tile": lambda f: _window(f) % 16 and _window(f) < f.longest.k_len,
    "a tile before every window": lambda f: _window(f) and not f.mask[:, :16].any(),
    "a window on both sides": lambda f: _window(f) and f.attention.band.ahead,
    "a sink far above": lambda f: (_sinks(f) > 100).any(),
    "a sink far below": lambda f: (_sinks(f) < -100).any(),
    "a sink and no key": lambda f: _sinks(f).size and not f.mask.any(axis=1).all(),
}
HINTS = {
    "dense": SearchHints(
        (
            *(relations.separate_sequences, sinks_afterwards, relations.last_queries, wide_window),
            *(relations.future_keys, relations.repeated_kv, relations.strides),
        ),
        COMMON
        | PACKED
        | some_of(ATTENDING, "Dv differs from D", "Dv above 128")
        | without(TRAINING, "a future block", "a block that all select")
        | _TRIGGERS,
        favourites={
            "window": ("none",) * 9,
            "lookahead": ("none",) * 4,
            "sinks": ("none", "normal") * 2,
        },
    )
}
