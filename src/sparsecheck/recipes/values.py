"""A recipe's q, k, v and dO. Their float64 drafts exist only a few tokens at a time."""

import math

import numpy as np

from sparsecheck.recipes.recipe import Recipe
from sparsecheck.recipes.value_families import (
    GRADIENT_FAMILIES,
    MIXING_FAMILIES,
    OF_VALUES,
    VALUE_FAMILIES,
    Draft,
    tame_for_scale,
)
from sparsecheck.spec.arrays import Flags, Floats
from sparsecheck.spec.boundary_tokens import spread_tokens
from sparsecheck.spec.cache import JUNK
from sparsecheck.spec.memory import mostly_zeros
from sparsecheck.spec.noise import Noise
from sparsecheck.spec.precision import PRECISIONS
from sparsecheck.spec.threads import in_order, spare_threads

DEAD_FILL = {"plain": 0.0, "junk": JUNK, "nan": float("nan")}
_PIECE = 2**17  # values drafted at a time
_PIECES_FOR_THREADS = 512


def build_values(recipe: Recipe, dead: Flags) -> dict[str, Floats]:
    """Shaped as in `Attention`; an unwanted grad_out has no channels. dead: [key tokens, Hkv]."""
    rows, keys = (sum(recipe.q_lens), recipe.kv_heads * recipe.group), dead.shape
    shapes = {"q": (*rows, recipe.head_dim), "k": (*keys, recipe.head_dim)}
    shapes["v"] = *keys, recipe.value_dim
    shapes["grad_out"] = *rows, recipe.value_dim if recipe.grad_values else 0
    tensors: dict[str, Floats] = {n: np.empty(shape, np.float32) for n, shape in shapes.items()}
    count = rows[0]
    if recipe.grad_tokens is not None:
        count, tensors["grad_out"] = (
            recipe.grad_tokens,
            mostly_zeros(shapes["grad_out"], np.float32),
        )
    driven = np.flatnonzero(
        spread_tokens(recipe.q_lens, recipe.k_lens, recipe.block_size, count, recipe.seed)
    )
    key_positions = np.concatenate(
        [span.origin % recipe.block_size + np.arange(span.k_len) for span in recipe.spans()]
    )
    largest = max(tensor.size for tensor in tensors.values())
    pieces = 1 if recipe.values in MIXING_FAMILIES else 1 + largest // _PIECE

    def normal(name: str, first: int, stop: int) -> Floats:
        noise = Noise(recipe.seed, name, skipping=int(first) * math.prod(shapes[name][1:]))
        return noise.normal(stop - first, *shapes[name][1:])

    def fill(piece: int) -> None:
        its_rows, its_keys = (
            (piece * tokens // pieces, (piece + 1) * tokens // pieces)
            for tokens in (rows[0], keys[0])
        )
        its_driven = np.searchsorted(driven, its_rows)
        draft = Draft(
            q=normal("q", *its_rows),
            k=normal("k", *its_keys),
            v=normal("v", *its_keys),
            grad_out=normal("grad_out", *its_driven),
            key_positions=key_positions[slice(*its_keys)],
            block_size=recipe.block_size,
            scale=recipe.effective_scale,
            noise=Noise(recipe.seed, "family"),
        )
        _shape(draft, recipe, dead[slice(*its_keys)])
        rounded = PRECISIONS[recipe.dtype].round
        tensors["q"][slice(*its_rows)] = rounded(draft.q)
        tensors["k"][slice(*its_keys)] = rounded(draft.k)
        tensors["v"][slice(*its_keys)] = rounded(draft.v)
        tensors["grad_out"][driven[slice(*its_driven)]] = rounded(draft.grad_out)

    threads = spare_threads() if pieces >= _PIECES_FOR_THREADS else 1
    list(in_order(fill, range(pieces), threads))
    return tensors


def _shape(draft: Draft, recipe: Recipe, dead: Flags) -> None:
    tame_for_scale(draft)
    VALUE_FAMILIES[recipe.values](draft)
    if recipe.operator.is_latent:
        latent = draft.k[..., : recipe.value_dim]
        source, target = (draft.v, latent) if recipe.values in OF_VALUES else (latent, draft.v)
        target[:] = source
    GRADIENT_FAMILIES[recipe.grad_values or "normal"](draft)
    draft.grad_out *= draft.grad_scale
    fill = DEAD_FILL[recipe.encoding.dead_memory]
    if recipe.encoding.dead_memory != "plain":
        for tensor in (draft.k, draft.v):
            tensor[dead] = fill * np.where(tensor[dead] < 0, -1.0, 1.0) if fill == JUNK else fill
