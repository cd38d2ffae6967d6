"""Turn a recipe into a case. One recipe gives the same tensors everywhere."""

import numpy as np

from sparsecheck.spec.case import Case, spans
from sparsecheck.spec.choosing import build_selection
from sparsecheck.spec.errors import InputError
from sparsecheck.spec.memory import memory_shortfall
from sparsecheck.spec.noise import Noise
from sparsecheck.spec.precision import PRECISIONS
from sparsecheck.spec.recipe import Recipe
from sparsecheck.spec.stored_tensors import case_held_by
from sparsecheck.spec.values import GRADIENT_FAMILIES, VALUE_FAMILIES, Draft, tame_for_scale

JUNK = 40.0  # far above live values, yet its products stay finite in float16
_DEAD_FILL = {"plain": 0.0, "junk": JUNK, "nan": float("nan")}


def build_case(recipe: Recipe) -> Case:
    if shortfall := memory_shortfall("the case", bytes_to_judge(recipe)):
        raise InputError(shortfall)
    if recipe.tensors is not None:
        return case_held_by(recipe)
    selection, dead = build_selection(recipe)
    draft = _draft_values(recipe)
    fill = _DEAD_FILL[recipe.encoding.dead_memory]
    if recipe.encoding.dead_memory != "plain":
        for tensor in (draft.k, draft.v):
            tensor[dead] = fill * np.where(tensor[dead] < 0, -1.0, 1.0) if fill == JUNK else fill
    rounded = PRECISIONS[recipe.dtype].round
    return Case(
        q=rounded(draft.q),
        k=rounded(draft.k),
        v=rounded(draft.v),
        grad_out=rounded(draft.grad_out) if recipe.grad_values else None,
        selection=selection,
        q_lens=recipe.q_lens,
        k_lens=recipe.k_lens,
        dtype=recipe.dtype,
        scale=recipe.effective_scale,
        causal=recipe.causal,
        conventions=recipe.conventions,
        op=recipe.op,
        cache=recipe.cache,
        layout=recipe.encoding.layout,
        strided=recipe.encoding.strided,
        past_end=fill,
        knobs=dict(recipe.knobs),
        copies=recipe.copies,
    )


def bytes_to_judge(recipe: Recipe) -> int:
    """About the most that building a case, its truth and one result take at a time."""
    queries, keys = sum(recipe.q_lens), sum(recipe.k_lens)
    if cache := recipe.cache:
        keys += len(recipe.k_lens) * cache.capacity // 8  # dead keys are only stored
    values = (queries * recipe.group + keys) * (recipe.head_dim + recipe.value_dim)
    ranks = 0 if recipe.tensors else max(recipe.q_lens) * recipe.blocks_spanned
    lists, picks = ranks + queries * recipe.encoding.width, recipe.picks
    if recipe.operator.selects == "all":
        lists, picks = queries * recipe.group * recipe.blocks_spanned, recipe.blocks_spanned
    seen = min(max(recipe.k_lens), picks * recipe.block_size) + recipe.block_size
    tile = max(128, recipe.group) * seen
    return 96 * recipe.kv_heads * values + 48 * recipe.list_heads * lists + 200 * tile


def _draft_values(recipe: Recipe) -> Draft:
    rows = sum(recipe.q_lens), recipe.kv_heads * recipe.group
    keys = sum(recipe.k_lens), recipe.kv_heads
    draft = Draft(
        q=Noise(recipe.seed, "q").normal(*rows, recipe.head_dim),
        k=Noise(recipe.seed, "k").normal(*keys, recipe.head_dim),
        v=Noise(recipe.seed, "v").normal(*keys, recipe.value_dim),
        grad_out=Noise(recipe.seed, "grad_out").normal(*rows, recipe.value_dim),
        key_positions=np.concatenate(
            [
                span.origin % recipe.block_size + np.arange(span.k_len)
                for span in spans(recipe.q_lens, recipe.k_lens, recipe.cache)
            ]
        ),
        block_size=recipe.block_size,
        scale=recipe.effective_scale,
        noise=Noise(recipe.seed, "family"),
    )
    tame_for_scale(draft)
    VALUE_FAMILIES[recipe.values](draft)
    GRADIENT_FAMILIES[recipe.grad_values or "normal"](draft)
    return draft
