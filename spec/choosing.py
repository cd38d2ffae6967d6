"""Choose the key blocks that a recipe's queries select."""

import numpy as np

from sparsecheck.spec.arrays import Flags, Integers
from sparsecheck.spec.case import Span, spans
from sparsecheck.spec.noise import Noise
from sparsecheck.spec.patterns import PATTERNS
from sparsecheck.spec.recipe import Recipe
from sparsecheck.spec.selection import Selection

_HIDDEN = 1e9  # a rank behind every visible block's


def build_selection(recipe: Recipe) -> tuple[Selection, Flags]:
    """The index lists, and which keys [key tokens, Hkv] lie in blocks that no query selects."""
    if recipe.operator.selects == "all":
        shape = sum(recipe.q_lens), recipe.kv_heads, max(1, recipe.blocks_spanned)
        every = Selection(np.broadcast_to(np.arange(shape[2]), shape), recipe.block_size)
        return every, np.zeros((sum(recipe.k_lens), recipe.kv_heads), dtype=bool)

    encoding, cache, noise = recipe.encoding, recipe.cache, Noise(recipe.seed, "selection")
    chosen, spare, dead = [], [], []
    for span in spans(recipe.q_lens, recipe.k_lens, cache):
        picked, left = _choose_blocks(recipe, span, noise)
        chosen.append(picked.reshape(-1, recipe.picks))
        spare.append(left.reshape(-1, encoding.width))
        key_blocks = (span.origin + np.arange(span.k_len)) // recipe.block_size
        unused = [~np.isin(key_blocks, ids) for ids in np.split(picked, recipe.kv_heads, axis=1)]
        dead.append(np.stack(unused, axis=1))

    indices, counts = encoding.write_lists(
        np.concatenate(chosen), np.concatenate(spare), Noise(recipe.seed, "slots")
    )
    longest = cache.capacity if cache else max(recipe.k_lens)
    indices[indices < 0] = encoding.pad_value(longest, recipe.block_size)
    stored_counts: dict[str, Integers | int | None] = {
        "none": None,
        "int": recipe.picks,
        "tensor": counts.reshape(-1, recipe.list_heads),
    }
    indices = indices.reshape(-1, recipe.list_heads, encoding.width)
    selection = Selection(indices, recipe.block_size, stored_counts[encoding.counts])
    return selection, np.concatenate(dead)


def _choose_blocks(recipe: Recipe, span: Span, noise: Noise) -> tuple[Integers, Integers]:
    """The chosen blocks [Tq, list heads, picks] and the next best [..., width]; -1 for none."""
    size = recipe.block_size
    step = size if recipe.operator.per_query_block else 1
    firsts = np.arange(0, span.q_len, step)  # of the tokens that share a choice
    rows = len(firsts), recipe.list_heads
    blocks = np.arange(len(span.blocks(size)))
    offset = span.k_len - span.q_len if recipe.conventions.alignment == "bottom-right" else 0
    first_own, own = (
        ((tokens + offset + span.origin % size) // size)[:, None, None]
        for tokens in (firsts, np.minimum(firsts + step, span.q_len) - 1)
    )
    hides_future = recipe.causal or recipe.conventions.non_causal == "skips-future-blocks"
    hidden = (blocks > own) & hides_future

    drawn = PATTERNS[recipe.pattern](noise.uniform(*rows, len(blocks)), blocks, own)
    ranks, available = drawn, np.full(rows, len(blocks))
    if not recipe.future_blocks:
        ranks, available = drawn + _HIDDEN * hidden, np.broadcast_to((~hidden).sum(axis=2), rows)
    if len(blocks) and (recipe.future_blocks or step > 1):
        # The best block that all those tokens see leads, so that no row is empty by accident.
        seen_by_all = np.minimum(own, first_own.clip(0))
        best = (drawn + _HIDDEN * ((blocks > seen_by_all) & hides_future)).argmin(axis=2)
        ranks = ranks - _HIDDEN * (blocks == best[..., None])

    most = np.minimum(available, recipe.picks)
    taken = np.minimum(most, 1 + noise.below(most, *rows)) if recipe.varied_picks else most
    if recipe.empty_rows:
        taken = taken * (noise.uniform(*rows) >= 0.25)
    taken = taken[..., None]

    reach = np.arange(recipe.picks + recipe.encoding.width)
    order = span.origin // size + ranks.argsort(axis=2, kind="stable")
    ranked = np.pad(order, [(0, 0), (0, 0), (0, len(reach))])
    ranked = np.where(reach < available[..., None], ranked[..., : len(reach)], -1)
    slots = reach[: recipe.picks]
    chosen = np.where(slots < taken, ranked[..., : recipe.picks], -1)
    if recipe.duplicates:
        chosen = np.where((slots == taken) & (taken > 0), chosen[..., :1], chosen)
    spare = np.take_along_axis(ranked, taken + reach[: recipe.encoding.width], axis=2)
    choice_of_token = np.arange(span.q_len) // step
    return chosen[choice_of_token], spare[choice_of_token]
