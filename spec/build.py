"""Turn a recipe into a case. One recipe gives the same tensors everywhere."""

import numpy as np

from sparsecheck.spec.arrays import Flags, Floats
from sparsecheck.spec.case import Case, spans
from sparsecheck.spec.choosing import build_selection
from sparsecheck.spec.errors import InputError
from sparsecheck.spec.memory import memory_shortfall
from sparsecheck.spec.noise import Noise
from sparsecheck.spec.precision import PRECISIONS
from sparsecheck.spec.recipe import Recipe
from sparsecheck.spec.stored_tensors import case_held_by
from sparsecheck.spec.values import (
    GRADIENT_FAMILIES,
    MIXING_FAMILIES,
    VALUE_FAMILIES,
    Draft,
    tame_for_scale,
)

JUNK = 40.0  # far above live values, yet its products stay finite in float16
_PIECE = 2**16  # values drafted at a time
_DEAD_FILL = {"plain": 0.0, "junk": JUNK, "nan": float("nan")}


def build_case(recipe: Recipe) -> Case:
    if shortfall := memory_shortfall("the case", bytes_to_judge(recipe)):
        raise InputError(shortfall)
    if recipe.tensors is not None:
        return case_held_by(recipe)
    selection, dead = build_selection(recipe)
    q, k, v, grad_out = _build_values(recipe, dead)
    return Case(
        q=q,
        k=k,
        v=v,
        grad_out=grad_out if recipe.grad_values else None,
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
        past_end=_DEAD_FILL[recipe.encoding.dead_memory],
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
    return 48 * recipe.kv_heads * values + 48 * recipe.list_heads * lists + 200 * tile


def _build_values(recipe: Recipe, dead: Flags) -> tuple[Floats, Floats, Floats, Floats]:
    """q, k, v and grad_out. Their float64 drafts exist only a few tokens at a time."""
    rows = sum(recipe.q_lens), recipe.kv_heads * recipe.group
    keys = sum(recipe.k_lens), recipe.kv_heads
    q, k = (np.empty((*tokens, recipe.head_dim), np.float32) for tokens in (rows, keys))
    v = np.empty((*keys, recipe.value_dim), np.float32)
    grad_out = np.empty((*rows, recipe.value_dim if recipe.grad_values else 0), np.float32)
    noises = {name: Noise(recipe.seed, name) for name in ("q", "k", "v", "grad_out")}
    key_positions = np.concatenate(
        [
            span.origin % recipe.block_size + np.arange(span.k_len)
            for span in spans(recipe.q_lens, recipe.k_lens, recipe.cache)
        ]
    )
    pieces = 1 if recipe.values in MIXING_FAMILIES else 1 + max(q.size, k.size) // _PIECE
    for piece in range(pieces):
        its_rows, its_keys = (
            slice(piece * len(each) // pieces, (piece + 1) * len(each) // pieces) for each in (q, k)
        )
        parts = {"q": q[its_rows], "k": k[its_keys], "v": v[its_keys]}
        parts["grad_out"] = grad_out[its_rows]
        draft = Draft(
            **{name: noises[name].normal(*part.shape) for name, part in parts.items()},
            key_positions=key_positions[its_keys],
            block_size=recipe.block_size,
            scale=recipe.effective_scale,
            noise=Noise(recipe.seed, "family"),
        )
        _shape_draft(draft, recipe, dead[its_keys])
        for name, part in parts.items():
            part[:] = PRECISIONS[recipe.dtype].round(getattr(draft, name))
    return q, k, v, grad_out


def _shape_draft(draft: Draft, recipe: Recipe, dead: Flags) -> None:
    tame_for_scale(draft)
    VALUE_FAMILIES[recipe.values](draft)
    GRADIENT_FAMILIES[recipe.grad_values or "normal"](draft)
    fill = _DEAD_FILL[recipe.encoding.dead_memory]
    if recipe.encoding.dead_memory != "plain":
        for tensor in (draft.k, draft.v):
            tensor[dead] = fill * np.where(tensor[dead] < 0, -1.0, 1.0) if fill == JUNK else fill
