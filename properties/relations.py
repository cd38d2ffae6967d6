"""Properties that need no true answer: two ways to pose one problem must agree.

Each returns the other way to pose it, or None where it has none.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from sparsecheck.spec.arrays import Flags, Floats
from sparsecheck.spec.build import build_case
from sparsecheck.spec.case import Case
from sparsecheck.spec.recipe import Recipe
from sparsecheck.spec.selection import Selection

Tensors = dict[str, Floats]
_LONGEST_PREFILL = 300


class Variation(NamedTuple):
    """`combine` turns the original's result and the variants' into what the first should equal."""

    variants: list[tuple[Recipe, Case]]  # each recipe has its case's sizes, for the domain check
    combine: Callable[[Tensors, list[Tensors]], Tensors] = lambda original, results: results[0]


def _stored_otherwise(recipe: Recipe, **changes: object) -> Variation:
    other = recipe.stored(**changes)
    return Variation([(other, build_case(other))])


def slot_order(recipe: Recipe, case: Case) -> Variation | None:
    if not recipe.has_lists:
        return None
    is_ascending = recipe.encoding.order == "ascending"
    return _stored_otherwise(recipe, order="descending" if is_ascending else "ascending")


def padding(recipe: Recipe, case: Case) -> Variation | None:
    return _stored_otherwise(recipe, holes=not recipe.encoding.holes) if recipe.has_lists else None


def strides(recipe: Recipe, case: Case) -> Variation | None:
    return _stored_otherwise(recipe, strided=not recipe.encoding.strided)


def unselected_keys(recipe: Recipe, case: Case) -> Variation | None:
    is_plain = recipe.encoding.dead_memory == "plain"
    return _stored_otherwise(recipe, dead_memory="junk" if is_plain else "plain")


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
    for span in spans:
        q_lens, k_lens, counts = (span.q_len,), (span.k_len,), case.selection.counts
        counts = counts[span.queries] if isinstance(counts, np.ndarray) else counts
        alone = replace(
            case,
            q=case.q[span.queries],
            k=case.k[span.keys],
            v=case.v[span.keys],
            grad_out=None if case.grad_out is None else case.grad_out[span.queries],
            selection=Selection(case.selection.indices[span.queries], recipe.block_size, counts),
            q_lens=q_lens,
            k_lens=k_lens,
        )
        variants.append((replace(recipe, q_lens=q_lens, k_lens=k_lens), alone))

    def joined(original: Tensors, parts: list[Tensors]) -> Tensors:
        whole = {name: np.zeros_like(tensor) for name, tensor in original.items()}
        for name, tensor in whole.items():
            starts = np.cumsum([0, *case.rows_of(name)])
            for number, part in zip(numbers, parts, strict=True):
                # Alone, a sequence's maps have only its own blocks.
                tensor[starts[number] :][tuple(map(slice, part[name].shape))] = part[name]
        return whole

    return Variation(variants, joined)


def repeated_kv(recipe: Recipe, case: Case) -> Variation | None:
    if case.group == 1:
        return None
    counts = case.selection.counts
    sharing = case.heads // case.list_heads
    counts = counts.repeat(sharing, axis=1) if isinstance(counts, np.ndarray) else counts
    selection = Selection(case.selection.indices.repeat(sharing, 1), recipe.block_size, counts)
    k, v = case.k.repeat(case.group, axis=1), case.v.repeat(case.group, axis=1)

    def sum_groups(original: Tensors, results: list[Tensors]) -> Tensors:
        starts = np.arange(0, case.heads, case.group)
        return {
            name: np.add.reduceat(tensor, starts, axis=1) if name in ("dk", "dv") else tensor
            for name, tensor in results[0].items()
            if name != "target"
        }

    sizes = replace(recipe, group=1, kv_heads=case.heads)
    return Variation([(sizes, replace(case, k=k, v=v, selection=selection))], sum_groups)


def merged_halves(recipe: Recipe, case: Case) -> Variation | None:
    """Even and odd blocks apart, then merged by their LSEs."""
    conventions, ids = case.conventions, case.selection.indices
    if (conventions.empty_out, conventions.empty_lse, conventions.lse_base) != ("0", "-inf", "e"):
        return None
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
            out[span.queries, head] = _attention(
                case.q[span.queries, head], k, v, visible, case.scale
            )
    return Variation([], lambda original, results: {"out": out})


def split_count(recipe: Recipe, case: Case) -> Variation | None:
    return _stored_otherwise(recipe, splits=1 if recipe.encoding.splits > 1 else 3)


def page_order(recipe: Recipe, case: Case) -> Variation | None:
    if recipe.encoding.cache != "paged":
        return None
    is_shuffled = recipe.encoding.page_order == "shuffled"
    return _stored_otherwise(recipe, page_order="ascending" if is_shuffled else "shuffled")


def paging(recipe: Recipe, case: Case) -> Variation | None:
    """Left padding moves the blocks, and so poses another problem."""
    other = {"paged": "right", "right": "paged"}.get(recipe.encoding.cache)
    return _stored_otherwise(recipe, cache=other) if other else None


def mask_or_indices(recipe: Recipe, case: Case) -> Variation | None:
    return _stored_otherwise(recipe, blocks_as="mask" if recipe.has_lists else "indices")


def prefill_row(recipe: Recipe, case: Case) -> Variation | None:
    """A decoded token is the last row of a causal prefill in which all rows select its blocks."""
    if not 0 < min(case.k_lens) <= max(case.k_lens) <= _LONGEST_PREFILL:
        return None
    out = np.zeros(case.shape_of("out"))
    for span in case.sequences():
        block = (span.origin + np.arange(span.k_len)) // recipe.block_size
        for head in range(case.kv_heads):
            is_selected = np.isin(block, case.selection.indices[span.queries, head])
            if not is_selected.any():
                return None
            k, v = (np.where(is_selected[:, None], x[span.keys, head], 0) for x in (case.k, case.v))
            visible = np.tril(np.broadcast_to(is_selected, (span.k_len, span.k_len)))
            for member in range(head * case.group, (head + 1) * case.group):
                q = np.vstack([k[:-1], case.q[span.queries, member]])  # any earlier queries will do
                out[span.queries, member] = _attention(q, k, v, visible, case.scale)[-1]
    return Variation([], lambda original, results: {"out": out})


def _attention(q: Floats, k: Floats, v: Floats, visible: Flags, scale: float) -> Floats:
    """q: [Tq, D]; k: [Tk, D]; v: [Tk, Dv]; visible: [Tq, Tk]. Empty rows hold no meaning."""
    logits = np.where(visible, scale * (q.astype(np.float64) @ k.T), -1e300)
    weights = np.exp(logits - logits.max(axis=1, keepdims=True))
    out: Floats = weights @ v / weights.sum(axis=1, keepdims=True)
    return out


Relation = Callable[[Recipe, Case], Variation | None]
_MASKED: tuple[Relation, ...] = (
    *(separate_sequences, future_keys, repeated_kv),
    *(unselected_keys, merged_halves, strides, dense_attention),
)
_BY_OPERATOR: dict[str, tuple[Relation, ...]] = {
    "nsa": (slot_order, _MASKED[0], padding, *_MASKED[1:]),
    "mask1d": _MASKED,
    "mask2d": _MASKED,
    "decode": (
        *(split_count, page_order, prefill_row, unselected_keys, mask_or_indices, paging),
        *(slot_order, padding, separate_sequences, repeated_kv, merged_halves, strides),
    ),
    "pooling": (separate_sequences, future_keys, repeated_kv, strides),
}
RELATIONS_OF = {
    op: {relation.__name__.replace("_", "-"): relation for relation in relations}
    for op, relations in _BY_OPERATOR.items()
}
RELATIONS = {name: relation for named in RELATIONS_OF.values() for name, relation in named.items()}
