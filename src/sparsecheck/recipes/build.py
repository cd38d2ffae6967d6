"""Turn a recipe into a case. One recipe gives the same tensors everywhere."""

from sparsecheck.recipes.domain import require_possible
from sparsecheck.recipes.extras import build_extras
from sparsecheck.recipes.recipe import Recipe
from sparsecheck.recipes.selection import RANKED_AT_ONCE, build_selection
from sparsecheck.recipes.stored_tensors import case_held_by
from sparsecheck.recipes.value_families import MIXING_FAMILIES
from sparsecheck.recipes.values import DEAD_FILL, build_values
from sparsecheck.spec.case import Case
from sparsecheck.spec.errors import InputError
from sparsecheck.spec.memory import memory_shortfall
from sparsecheck.spec.sample import MAX_PAIRS, PAIRS_PER_CHANNEL
from sparsecheck.spec.span import spans
from sparsecheck.spec.styles import Rounding


def build_case(recipe: Recipe) -> Case:
    require_possible(recipe)
    if shortfall := memory_shortfall("the case", bytes_to_judge(recipe)):
        raise InputError(shortfall)
    if recipe.tensors is not None:
        return case_held_by(recipe)
    selection, dead = build_selection(recipe)
    values = build_values(recipe, dead)
    return Case(
        q=values["q"],
        k=values["k"],
        v=values["v"],
        grad_out=values["grad_out"] if recipe.grad_values else None,
        selection=selection,
        q_lens=recipe.q_lens,
        k_lens=recipe.k_lens,
        dtype=recipe.dtype,
        scale=recipe.effective_scale,
        causal=recipe.causal,
        conventions=recipe.conventions,
        op=recipe.op,
        extras=build_extras(recipe, list(spans(recipe.q_lens, recipe.k_lens, recipe.cache))),
        options={name: recipe.option(name) for name in recipe.operator.options},
        cache=recipe.cache,
        layout=recipe.encoding.layout,
        strided=recipe.encoding.strided,
        past_end=DEAD_FILL[recipe.encoding.dead_memory],
        knobs=dict(recipe.knobs),
        copies=recipe.copies,
        rounding=Rounding.parse(recipe.rounding),
    )


def bytes_to_judge(recipe: Recipe) -> int:
    """About the most that building a case, its truth and one result take at a time."""
    queries, keys = sum(recipe.q_lens), sum(recipe.k_lens)
    if cache := recipe.cache:
        keys += len(recipe.k_lens) * cache.capacity // 8  # dead keys are only stored
    channels = recipe.kv_heads * (recipe.head_dim + recipe.value_dim)
    row_values = judged = queries * recipe.group * channels
    if recipe.operator.attends and recipe.values not in MIXING_FAMILIES:
        judged = min(judged, MAX_PAIRS // PAIRS_PER_CHANNEL)
    # The rows outside a sample are only held, here and in the worker.
    values = 48 * (judged + keys * channels) + 8 * (row_values - judged)
    lists, picks = queries * recipe.encoding.width, recipe.picks
    ranks = 0 if recipe.tensors else recipe.list_heads * recipe.choices + RANKED_AT_ONCE
    if recipe.operator.selects == "all":
        picks, pooled = recipe.blocks_spanned, 1 if recipe.operator.attends else recipe.group
        lists = queries * pooled * picks + queries * keys * recipe.operator.is_square
    seen = min(max(recipe.k_lens), picks * recipe.grain) + recipe.block_size
    tile = max(2**17, max(128, recipe.group) * seen)
    return values + 100 * recipe.list_heads * lists + 48 * ranks + 200 * tile
