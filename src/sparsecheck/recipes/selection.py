"""Choose the key blocks that a recipe's queries select."""

import copy
from dataclasses import replace

import numpy as np

from sparsecheck.recipes.extras import key_ranges
from sparsecheck.recipes.recipe import Recipe
from sparsecheck.recipes.selection_patterns import FROM_FIRST_ROW, PATTERNS
from sparsecheck.spec.arrays import Flags, Floats, Integers
from sparsecheck.spec.errors import InputError
from sparsecheck.spec.masks import Blocks
from sparsecheck.spec.noise import Noise
from sparsecheck.spec.span import Span, last_keys
from sparsecheck.spec.threads import in_order, spare_threads

RANKED_AT_ONCE = 2**17  # blocks, over all rows: memory must not follow tokens × blocks
_PIECES_FOR_THREADS = 64
_MOST_RANKS = 2**34  # in one sequence; they take a few minutes
_HIDDEN = 1e9  # a rank behind every visible block's


def build_selection(recipe: Recipe) -> tuple[Blocks | None, Flags]:
    """Any index lists, and which keys [key tokens, Hkv] lie in blocks that no query selects."""
    if recipe.operator.selects == "all":
        return None, _but_for_new_keys(recipe, _before_every_window(recipe))

    recipe = replace(recipe, block_size=recipe.grain)
    if not recipe.has_lists:
        recipe = replace(recipe, duplicates=False).stored(counts="none")
    elif recipe.option("filled"):
        recipe = replace(recipe, picks=recipe.encoding.width, varied_picks=False)
    encoding, cache, noise = recipe.encoding, recipe.cache, Noise(recipe.seed, "selection")
    chosen, spare, dead = [], [], []
    for span in recipe.spans():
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
    step = recipe.block_size if recipe.operator.per_query_block else 1
    selection = Blocks(indices, recipe.block_size, stored_counts[encoding.counts], step)
    return selection, _but_for_new_keys(recipe, np.concatenate(dead) | _before_every_window(recipe))


def _before_every_window(recipe: Recipe) -> Flags:
    dead = np.zeros((sum(recipe.k_lens), recipe.kv_heads), dtype=bool)
    has_window = recipe.op == "dense" or (recipe.operator.attends and recipe.option("window"))
    for span in recipe.spans() if has_window else ():
        dead[span.keys][: key_ranges(recipe, span)[0].min(initial=span.k_len)] = True
    return dead


def _but_for_new_keys(recipe: Recipe, dead: Flags) -> Flags:
    if recipe.option("append"):
        dead[last_keys(recipe.q_lens, recipe.k_lens)] = False
    return dead


def _choose_blocks(recipe: Recipe, span: Span, noise: Noise) -> tuple[Integers, Integers]:
    """The chosen blocks [Tq, list heads, picks] and the next best [..., width]; -1 for none."""
    size = recipe.block_size
    step = size if recipe.operator.per_query_block else 1
    firsts = np.arange(0, span.q_len, step)  # of the tokens that share a choice
    rows = len(firsts), recipe.list_heads
    first_own, own = (
        ((span.positions[tokens] + span.origin % size) // size)[:, None, None]
        for tokens in (firsts, np.minimum(firsts + step, span.q_len) - 1)
    )
    reach = np.arange(recipe.picks + recipe.encoding.width)
    ranked, available = _rank_blocks(recipe, len(span.blocks(size)), first_own, own, noise)
    if recipe.option("filled") and recipe.has_lists:  # hidden blocks rank last, and fill the rest
        available[:] = len(span.blocks(size))
    ranked = np.where(reach < available[..., None], span.origin // size + ranked, -1)

    most = np.minimum(available, recipe.picks)
    taken = np.minimum(most, 1 + noise.below(most, *rows)) if recipe.varied_picks else most
    if recipe.empty_rows:
        taken = taken * (noise.uniform(*rows) >= 0.25)
    taken = taken[..., None]

    slots = reach[: recipe.picks]
    chosen = np.where(slots < taken, ranked[..., : recipe.picks], -1)
    if recipe.duplicates:
        chosen = np.where((slots == taken) & (taken > 0), chosen[..., :1], chosen)
    spare = np.take_along_axis(ranked, taken + reach[: recipe.encoding.width], axis=2)
    choice_of_token = np.arange(span.q_len) // step
    return chosen[choice_of_token], spare[choice_of_token]


def _rank_blocks(
    recipe: Recipe, count: int, first_own: Integers, own: Integers, noise: Noise
) -> tuple[Integers, Integers]:
    """The best of `count` blocks [choices, list heads, picks + width], and how many can be had.

    first_own, own: [choices, 1, 1], the blocks of the first and last token that share a choice.
    """
    if (needed := len(own) * recipe.list_heads * count) > _MOST_RANKS:
        raise InputError(
            f"the case is too large: its lists rank {needed:,} blocks, and the limit is "
            f"{_MOST_RANKS:,}"
        )
    blocks, reach = np.arange(count), recipe.picks + recipe.encoding.width
    hides_future = recipe.causal or recipe.conventions.non_causal == "skips-future-blocks"
    ranked = np.zeros((len(own), recipe.list_heads, reach), dtype=np.int64)
    available = np.full(ranked.shape[:2], count)
    each = recipe.list_heads * count
    starts = range(0, len(own) if count else 0, step := max(1, RANKED_AT_ONCE // max(1, each)))
    streams = [noise.reserve(each * len(own[start : start + step])) for start in starts]

    def rank(piece: int) -> None:
        rows = slice(starts[piece], starts[piece] + step)
        shape = len(own[rows]), recipe.list_heads, count
        if recipe.pattern in FROM_FIRST_ROW:
            draws = np.broadcast_to(copy.deepcopy(streams[0]).uniform(1, *shape[1:]), shape)
        else:
            draws = streams[piece].uniform(*shape)
        ranks = drawn = PATTERNS[recipe.pattern](draws, blocks, own[rows])
        if not recipe.future_blocks:
            hidden = (blocks > own[rows]) & hides_future
            ranks, available[rows] = drawn + _HIDDEN * hidden, (~hidden).sum(axis=2)
        if recipe.future_blocks or (recipe.operator.per_query_block and recipe.block_size > 1):
            # The best block that all those tokens see leads, so that no row is empty by accident.
            seen_by_all = np.minimum(own[rows], first_own[rows].clip(0))
            best = (drawn + _HIDDEN * ((blocks > seen_by_all) & hides_future)).argmin(axis=2)
            ranks = ranks - _HIDDEN * (blocks == best[..., None])
        ranked[rows, :, :count] = _lowest(ranks, reach)

    threads = spare_threads() if len(starts) >= _PIECES_FOR_THREADS else 1
    list(in_order(rank, range(len(starts)), threads))
    return ranked, available


def _lowest(ranks: Floats, count: int) -> Integers:
    """The first `count` of a stable argsort along the last axis, without sorting the rest."""
    if ranks.shape[-1] > 2 * count:
        is_low = ranks <= np.partition(ranks, count - 1)[..., count - 1, None]
        places = np.flatnonzero(is_low)
        if len(places) == count * ranks[..., 0].size:  # no tie at the limit
            places = places.reshape(*ranks.shape[:-1], count)
            order = ranks.ravel()[places].argsort(kind="stable")
            lowest: Integers = np.take_along_axis(places, order, axis=-1) % ranks.shape[-1]
            return lowest
    return ranks.argsort(kind="stable")[..., :count]
