"""Block-sparse decoding."""

import numpy as np

from sparsecheck.properties import relations
from sparsecheck.properties.operators.hints import SearchHints
from sparsecheck.properties.relations import Variation, plain_attention, stored_otherwise
from sparsecheck.properties.triggers import ATTENDING, CACHES, COMMON, LISTS
from sparsecheck.recipes.recipe import Recipe
from sparsecheck.spec.case import Case

_LONGEST_PREFILL = 300


def mask_or_indices(recipe: Recipe, case: Case) -> Variation | None:
    return stored_otherwise(recipe, blocks_as="mask" if recipe.has_lists else "indices")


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
                out[span.queries, member] = plain_attention(q, k, v, visible, case.scale)[-1]
    return Variation([], lambda original, results: {"out": out})


HINTS = {
    "decode": SearchHints(
        (
            *(relations.split_count, relations.page_order, prefill_row, relations.unselected_keys),
            *(mask_or_indices, relations.paging, relations.slot_order, relations.padding),
            *(relations.separate_sequences, relations.repeated_kv, relations.merged_halves),
            relations.strides,
        ),
        COMMON | ATTENDING | LISTS | CACHES,
        keys_each=12,
    )
}
