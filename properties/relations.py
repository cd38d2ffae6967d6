"""Properties that need no true answer: two ways to pose one problem must agree.

Each returns the other way to pose it, or None where it has none.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from sparsecheck.recipes.build import build_case
from sparsecheck.recipes.recipe import Recipe
from sparsecheck.spec.arrays import Flags, Floats, Integers
from sparsecheck.spec.attention import Attention, GatedNsa
from sparsecheck.spec.case import Case
from sparsecheck.spec.features import FEATURES
from sparsecheck.spec.masks import Blocks, Lines, Mask
from sparsecheck.spec.tensors import OUTPUTS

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
    if recipe.option("fp8"):  # its scales follow the largest key, dead or not
        return None
    is_plain = recipe.encoding.dead_memory == "plain"
    return stored_otherwise(recipe, dead_memory="junk" if is_plain else "plain")


def future_keys(recipe: Recipe, case: Case) -> Variation | None:
    problem = case.attention
    if not problem.causal or problem.q_lens != problem.k_lens or _is_moved(problem):
        return None
    late = np.concatenate([np.arange(length) > length // 2 for length in problem.k_lens])
    k, v = (np.where(late[:, None, None], -x, x) for x in (problem.k, problem.v))

    def early_rows(original: Tensors, results: list[Tensors]) -> Tensors:
        names = original.keys() & {"out", "lse", "dq", "pool1d", "target"}
        return {n: np.where(late, original[n].T, results[0][n].T).T for n in names}

    return Variation([(recipe, case.having(k=k, v=v))], early_rows)


def separate_sequences(recipe: Recipe, case: Case) -> Variation | None:
    problem = case.attention
    spans = [span for span in problem.sequences() if span.q_len or span.k_len]
    is_whole = all(span.q_len and span.k_len for span in spans)
    if len(problem.q_lens) == 1 or not is_whole or _has_own_tensors(recipe):
        return None
    variants = []
    for span in spans:
        lengths: dict[str, Any] = {"q_lens": (span.q_len,), "k_lens": (span.k_len,)}
        its_queries = _of_queries(problem, span.queries, slice(span.number, span.number + 1))
        its_keys = {"k": problem.k[span.keys], "v": problem.v[span.keys], "origins": (span.origin,)}
        variants.append(
            (replace(recipe, **lengths), case.having(**its_queries | its_keys | lengths))
        )

    def joined(original: Tensors, parts: list[Tensors]) -> Tensors:
        whole = {name: np.zeros_like(tensor) for name, tensor in original.items()}
        for name, tensor in whole.items():
            starts = np.cumsum([0, *problem.rows_of(name)])
            for span, part in zip(spans, parts, strict=True):
                own = tensor if OUTPUTS[name].rows == "one" else tensor[starts[span.number] :]
                # Alone, a sequence's maps have only its own blocks.
                own[tuple(map(slice, part[name].shape))] += part[name]
        return whole

    return Variation(variants, joined)


def repeated_kv(recipe: Recipe, case: Case) -> Variation | None:
    problem = case.attention
    heads, group, sharing = problem.heads, problem.group, problem.heads // problem.list_heads
    if group == 1 or _has_own_tensors(recipe):
        return None
    if blocks := case.selection:
        problem = problem.masked_by(_changed(blocks, lambda x: x.repeat(sharing, axis=1)))
    problem = replace(problem, k=problem.k.repeat(group, axis=1), v=problem.v.repeat(group, axis=1))

    def sum_groups(original: Tensors, results: list[Tensors]) -> Tensors:
        starts = np.arange(0, heads, group)
        return {
            name: np.add.reduceat(tensor, starts, axis=1)
            if OUTPUTS[name].rows == "keys"
            else tensor
            for name, tensor in results[0].items()
            if name != "target"
        }

    sizes = replace(recipe, group=1, kv_heads=heads)
    return Variation([(sizes, replace(case, problem=problem))], sum_groups)


def merged_halves(recipe: Recipe, case: Case) -> Variation | None:
    """Even and odd blocks apart, then merged by their LSEs."""
    if not case.conventions.has_plain_lse or recipe.option("sinks") or recipe.option("filled"):
        return None
    blocks, forward = case.visited_blocks(), case.forward_only()
    encoding = replace(recipe.encoding, holes=recipe.has_lists, pad="-1")
    sizes = replace(recipe, empty_rows=True, grad_values=None, encoding=encoding)
    parities = (np.where(blocks.indices % 2 == parity, blocks.indices, -1) for parity in (0, 1))
    halves = [forward.attention.masked_by(replace(blocks, indices=ids)) for ids in parities]

    def merge(original: Tensors, results: list[Tensors]) -> Tensors:
        if "lse" not in original:
            return {}
        lse = np.logaddexp(*(result["lse"].astype(np.float64) for result in results))
        shift = np.where(np.isinf(lse), 0.0, lse)
        even, odd = (np.exp(r["lse"] - shift)[..., None] * r["out"] for r in results)
        return {"out": even + odd, "lse": lse}

    return Variation([(sizes, replace(case, problem=half)) for half in halves], merge)


def dense_attention(recipe: Recipe, case: Case) -> Variation | None:
    """A selection of every block is ordinary attention."""
    is_partial = recipe.picks < recipe.blocks_spanned or recipe.varied_picks or recipe.empty_rows
    has_repeats = recipe.duplicates and case.conventions.duplicates == "twice"
    problem = case.attention
    is_ordinary = problem.q_lens == problem.k_lens and case.conventions.non_causal == "sees-all"
    if is_partial or has_repeats or not is_ordinary or recipe.options:
        return None
    out = np.zeros(problem.shape_of("out"))
    for span in problem.sequences():
        for head in range(problem.heads if span.q_len else 0):
            k, v = (x[span.keys, head // problem.group] for x in (problem.k, problem.v))
            visible = np.tri(span.q_len, dtype=bool) | (not problem.causal)
            q = problem.q[span.queries, head]
            out[span.queries, head] = plain_attention(q, k, v, visible, problem.scale)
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
    is_tied = _has_own_tensors(recipe) or recipe.option("query_offset") is not None
    if (
        case.problem.is_top_left
        or max(recipe.q_lens) < 2
        or is_tied
        or recipe.operator.per_query_block
    ):
        return None
    is_late = np.concatenate([np.arange(length) >= length // 2 for length in recipe.q_lens])
    q_lens = tuple(length - length // 2 for length in recipe.q_lens)
    late = case.having(**_of_queries(case.forward_only().attention, is_late), q_lens=q_lens)

    def late_rows(original: Tensors, results: list[Tensors]) -> Tensors:
        rows = {name: original[name].copy() for name in original.keys() & {"out", "lse"}}
        for name, tensor in rows.items():
            tensor[is_late] = results[0][name]
        return rows

    return Variation([(replace(recipe, q_lens=q_lens, grad_values=None), late)], late_rows)


def page_layout(recipe: Recipe, case: Case) -> Variation | None:
    other = recipe.opting(page_layout="nhd" if recipe.option("page_layout") else "hnd")
    return Variation([(other, build_case(other))]) if recipe.has_cache else None


def _is_moved(problem: Attention) -> bool:
    return problem.key_stride is not None or problem.query_offset is not None


def _has_own_tensors(recipe: Recipe) -> bool:
    """Or functions, which go by the numbers of its sequences, queries and heads."""
    keys = (key for key, _ in recipe.options if key in FEATURES and key != "sinks")
    return any(FEATURES[key].tensors or key.endswith("_mod") for key in keys)


def _of_queries(
    problem: Attention, tokens: Flags | slice, sequences: slice = slice(None)
) -> dict[str, Any]:
    """The fields of a problem that has only those."""

    def part_of(mask: Mask) -> Mask:
        if isinstance(mask, Lines):
            return replace(
                mask, columns=mask.columns[sequences], diagonals=mask.diagonals[sequences]
            )
        return _changed(mask, lambda x: x[tokens]) if isinstance(mask, Blocks) else mask

    fields = {
        "q": problem.q[tokens],
        "grad_out": None if problem.grad_out is None else problem.grad_out[tokens],
        "masks": tuple(map(part_of, problem.masks)),
    }
    if isinstance(problem, GatedNsa):
        return fields | {"gates": {name: gate[tokens] for name, gate in problem.gates.items()}}
    return fields


def _changed(blocks: Blocks, change: Callable[[Integers], Integers]) -> Blocks:
    """In its indices and its counts alike."""
    counts = change(blocks.counts) if isinstance(blocks.counts, np.ndarray) else blocks.counts
    return replace(blocks, indices=change(blocks.indices), counts=counts)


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
