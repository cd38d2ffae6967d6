"""Properties that need no true answer: two ways to pose one problem must agree.

Each returns the other way to pose it, or None where it has none.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from sparsecheck.recipes.build import build_case
from sparsecheck.recipes.recipe import Recipe
from sparsecheck.spec.arrays import Flags, Floats
from sparsecheck.spec.case import Case
from sparsecheck.spec.operators import INPUTS, OUTPUTS
from sparsecheck.spec.selection import Selection

Tensors = dict[str, Floats]


class Variation(NamedTuple):
    """`combine` turns the original's result and the variants' into what the first should equal."""

    variants: list[tuple[Recipe, Case]]  # each recipe has its case's sizes, for the domain check
    combine: Callable[[Tensors, list[Tensors]], Tensors] = lambda original, results: results[0]


def stored_otherwise(recipe: Recipe, **changes: object) -> Variation:
    other = recipe.stored(**changes)
    return Variation([(other, build_case(other))])


def slot_order(recipe: Recipe, case: Case) -> Variation | None:
    if not recipe.has_lists:
        return None
    is_ascending = recipe.encoding.order == "ascending"
    return stored_otherwise(recipe, order="descending" if is_ascending else "ascending")


def padding(recipe: Recipe, case: Case) -> Variation | None:
    return stored_otherwise(recipe, holes=not recipe.encoding.holes) if recipe.has_lists else None


def strides(recipe: Recipe, case: Case) -> Variation | None:
    return stored_otherwise(recipe, strided=not recipe.encoding.strided)


def unselected_keys(recipe: Recipe, case: Case) -> Variation | None:
    is_plain = recipe.encoding.dead_memory == "plain"
    return stored_otherwise(recipe, dead_memory="junk" if is_plain else "plain")


def future_keys(recipe: Recipe, case: Case) -> Variation | None:
    if not case.causal or case.q_lens != case.k_lens:
        return None
    late = np.concatenate([np.arange(length) > length // 2 for length in case.k_lens])
    k, v = (np.where(late[:, None, None], -x, x) for x in (case.k, case.v))

    def early_rows(original: Tensors, results: list[Tensors]) -> Tensors:
        names = original.keys() & {"out", "lse", "dq", "pool1d", "target"}
        return {n: np.where(late, original[n].T, results[0][n].T).T for n in names}

    return Variation([(recipe, replace(case, k=k, v=v))], early_rows)


def separate_sequences(recipe: Recipe, case: Case) -> Variation | None:
    spans = [span for span in case.sequences() if span.q_len or span.k_len]
    if len(case.q_lens) == 1 or not all(span.q_len and span.k_len for span in spans):
        return None
    numbers = [n for n, span in enumerate(case.sequences()) if span.q_len]
    variants = []
    for number, span in zip(numbers, spans, strict=True):
        lengths: dict[str, Any] = {"q_lens": (span.q_len,), "k_lens": (span.k_len,)}
        its_queries = _of_queries(case, span.queries, slice(number, number + 1))
        alone = replace(case, k=case.k[span.keys], v=case.v[span.keys], **its_queries, **lengths)
        variants.append((replace(recipe, **lengths), alone))

    def joined(original: Tensors, parts: list[Tensors]) -> Tensors:
        whole = {name: np.zeros_like(tensor) for name, tensor in original.items()}
        for name, tensor in whole.items():
            starts = np.cumsum([0, *case.rows_of(name)])
            for number, part in zip(numbers, parts, strict=True):
                own = tensor if OUTPUTS[name].rows == "one" else tensor[starts[number] :]
                # Alone, a sequence's maps have only its own blocks.
                own[tuple(map(slice, part[name].shape))] += part[name]
        return whole

    return Variation(variants, joined)


def repeated_kv(recipe: Recipe, case: Case) -> Variation | None:
    if case.group == 1:
        return None
    counts = case.selection.counts
    sharing = case.heads // case.list_heads
    counts = counts.repeat(sharing, axis=1) if isinstance(counts, np.ndarray) else counts
    selection = Selection(case.selection.indices.repeat(sharing, 1), recipe.grain, counts)
    k, v = case.k.repeat(case.group, axis=1), case.v.repeat(case.group, axis=1)

    def sum_groups(original: Tensors, results: list[Tensors]) -> Tensors:
        starts = np.arange(0, case.heads, case.group)
        return {
            name: np.add.reduceat(tensor, starts, axis=1)
            if OUTPUTS[name].rows == "keys"
            else tensor
            for name, tensor in results[0].items()
            if name != "target"
        }

    sizes = replace(recipe, group=1, kv_heads=case.heads)
    return Variation([(sizes, replace(case, k=k, v=v, selection=selection))], sum_groups)


def merged_halves(recipe: Recipe, case: Case) -> Variation | None:
    """Even and odd blocks apart, then merged by their LSEs."""
    if not case.conventions.has_plain_lse:
        return None
    ids = case.selection.indices
    encoding = replace(recipe.encoding, holes=recipe.has_lists, pad="-1")
    sizes = replace(recipe, empty_rows=True, grad_values=None, encoding=encoding)
    halves = [replace(case.selection, indices=np.where(ids % 2 == i, ids, -1)) for i in (0, 1)]

    def merge(original: Tensors, results: list[Tensors]) -> Tensors:
        if "lse" not in original:
            return {}
        lse = np.logaddexp(*(result["lse"].astype(np.float64) for result in results))
        shift = np.where(np.isinf(lse), 0.0, lse)
        even, odd = (np.exp(r["lse"] - shift)[..., None] * r["out"] for r in results)
        return {"out": even + odd, "lse": lse}

    return Variation([(sizes, replace(case, selection=h, grad_out=None)) for h in halves], merge)


def dense_attention(recipe: Recipe, case: Case) -> Variation | None:
    """A selection of every block is ordinary attention."""
    is_partial = recipe.picks < recipe.blocks_spanned or recipe.varied_picks or recipe.empty_rows
    has_repeats = recipe.duplicates and case.conventions.duplicates == "twice"
    is_ordinary = case.q_lens == case.k_lens and case.conventions.non_causal == "sees-all"
    if is_partial or has_repeats or not is_ordinary:
        return None
    out = np.zeros(case.shape_of("out"))
    for span in case.sequences():
        for head in range(case.heads if span.q_len else 0):
            k, v = (x[span.keys, head // case.group] for x in (case.k, case.v))
            visible = np.tri(span.q_len, dtype=bool) | (not case.causal)
            out[span.queries, head] = plain_attention(
                case.q[span.queries, head], k, v, visible, case.scale
            )
    return Variation([], lambda original, results: {"out": out})


def split_count(recipe: Recipe, case: Case) -> Variation | None:
    return stored_otherwise(recipe, splits=1 if recipe.encoding.splits > 1 else 3)


def page_order(recipe: Recipe, case: Case) -> Variation | None:
    if recipe.encoding.cache != "paged":
        return None
    is_shuffled = recipe.encoding.page_order == "shuffled"
    return stored_otherwise(recipe, page_order="ascending" if is_shuffled else "shuffled")


def paging(recipe: Recipe, case: Case) -> Variation | None:
    """Left padding moves the blocks, and so poses another problem."""
    other = {"paged": "right", "right": "paged"}.get(recipe.encoding.cache)
    return stored_otherwise(recipe, cache=other) if other else None


def last_queries(recipe: Recipe, case: Case) -> Variation | None:
    """The later half of the queries alone, as when the earlier ones have been prefilled."""
    if case.conventions.alignment != "bottom-right" or max(case.q_lens) < 2:
        return None
    is_late = np.concatenate([np.arange(length) >= length // 2 for length in case.q_lens])
    q_lens = tuple(length - length // 2 for length in case.q_lens)
    late = replace(case, **_of_queries(replace(case, grad_out=None), is_late), q_lens=q_lens)

    def late_rows(original: Tensors, results: list[Tensors]) -> Tensors:
        rows = {name: original[name].copy() for name in original.keys() & {"out", "lse"}}
        for name, tensor in rows.items():
            tensor[is_late] = results[0][name]
        return rows

    return Variation([(replace(recipe, q_lens=q_lens, grad_values=None), late)], late_rows)


def _of_queries(
    case: Case, tokens: Flags | slice, sequences: slice = slice(None)
) -> dict[str, Any]:
    """The fields of a case that has only those."""
    counts, rows = case.selection.counts, {"queries": tokens, "sequences": sequences, None: ...}
    counts = counts[tokens] if isinstance(counts, np.ndarray) else counts
    return {
        "q": case.q[tokens],
        "grad_out": None if case.grad_out is None else case.grad_out[tokens],
        "selection": replace(case.selection, indices=case.selection.indices[tokens], counts=counts),
        "extras": {name: extra[rows[INPUTS[name].rows]] for name, extra in case.extras.items()},
    }


def plain_attention(q: Floats, k: Floats, v: Floats, visible: Flags, scale: float) -> Floats:
    """q: [Tq, D]; k: [Tk, D]; v: [Tk, Dv]; visible: [Tq, Tk]. Empty rows hold no meaning."""
    logits = np.where(visible, scale * (q.astype(np.float64) @ k.T), -1e300)
    weights = np.exp(logits - logits.max(axis=1, keepdims=True))
    out: Floats = weights @ v / weights.sum(axis=1, keepdims=True)
    return out


Relation = Callable[[Recipe, Case], Variation | None]
OF_SELECTIONS: tuple[Relation, ...] = (
    *(future_keys, repeated_kv, unselected_keys, merged_halves, strides, dense_attention),
)
