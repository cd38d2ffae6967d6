"""Turn a recipe into a case. One recipe gives the same tensors everywhere."""

import numpy as np

from sparsecheck.spec.arrays import Flags, Integers
from sparsecheck.spec.case import Case
from sparsecheck.spec.errors import InputError
from sparsecheck.spec.memory import memory_shortfall
from sparsecheck.spec.noise import Noise
from sparsecheck.spec.patterns import PATTERNS
from sparsecheck.spec.precision import PRECISIONS
from sparsecheck.spec.recipe import Recipe
from sparsecheck.spec.selection import Selection
from sparsecheck.spec.stored_tensors import case_held_by
from sparsecheck.spec.values import GRADIENT_FAMILIES, VALUE_FAMILIES, Draft, tame_for_scale

JUNK = 40.0  # far above live values, yet its products stay finite in float16
_DEAD_FILL = {"plain": 0.0, "junk": JUNK, "nan": float("nan")}
_HIDDEN = 1e9  # a rank behind every visible block's


def build_case(recipe: Recipe) -> Case:
    if shortfall := memory_shortfall("the case", bytes_to_judge(recipe)):
        raise InputError(shortfall)
    if recipe.tensors is not None:
        return case_held_by(recipe)
    selection, dead = _build_selection(recipe)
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
        layout=recipe.encoding.layout,
        strided=recipe.encoding.strided,
        past_end=fill,
        knobs=dict(recipe.knobs),
        copies=recipe.copies,
    )


def bytes_to_judge(recipe: Recipe) -> int:
    """About the most that building a case, its truth and one result take at a time."""
    queries, keys = sum(recipe.q_lens), sum(recipe.k_lens)
    values = (queries * recipe.group + keys) * (recipe.head_dim + recipe.value_dim)
    ranks = 0 if recipe.tensors else max(recipe.q_lens) * recipe.blocks_spanned
    lists = ranks + queries * recipe.encoding.width
    seen = min(max(recipe.k_lens), recipe.picks * recipe.block_size) + recipe.block_size
    tile = max(128, recipe.group) * seen
    return recipe.kv_heads * (96 * values + 48 * lists) + 200 * tile


def _draft_values(recipe: Recipe) -> Draft:
    rows = sum(recipe.q_lens), recipe.kv_heads * recipe.group
    keys = sum(recipe.k_lens), recipe.kv_heads
    draft = Draft(
        q=Noise(recipe.seed, "q").normal(*rows, recipe.head_dim),
        k=Noise(recipe.seed, "k").normal(*keys, recipe.head_dim),
        v=Noise(recipe.seed, "v").normal(*keys, recipe.value_dim),
        grad_out=Noise(recipe.seed, "grad_out").normal(*rows, recipe.value_dim),
        key_positions=np.concatenate([np.arange(length) for length in recipe.k_lens]),
        block_size=recipe.block_size,
        scale=recipe.effective_scale,
        noise=Noise(recipe.seed, "family"),
    )
    tame_for_scale(draft)
    VALUE_FAMILIES[recipe.values](draft)
    GRADIENT_FAMILIES[recipe.grad_values or "normal"](draft)
    return draft


def _build_selection(recipe: Recipe) -> tuple[Selection, Flags]:
    """The index lists, and which keys [key tokens, Hkv] lie in blocks that no query selects."""
    encoding, noise = recipe.encoding, Noise(recipe.seed, "selection")
    chosen, spare, dead = [], [], []
    for q_len, k_len in zip(recipe.q_lens, recipe.k_lens, strict=True):
        picked, left = _choose_blocks(recipe, q_len, k_len, noise)
        chosen.append(picked.reshape(-1, recipe.picks))
        spare.append(left.reshape(-1, encoding.width))
        key_blocks = np.arange(k_len) // recipe.block_size
        unused = [~np.isin(key_blocks, picked[:, head]) for head in range(recipe.kv_heads)]
        dead.append(np.stack(unused, axis=1))

    indices, counts = encoding.write_lists(
        np.concatenate(chosen), np.concatenate(spare), Noise(recipe.seed, "slots")
    )
    indices[indices < 0] = encoding.pad_value(max(recipe.k_lens), recipe.block_size)
    stored_counts: dict[str, Integers | int | None] = {
        "none": None,
        "int": recipe.picks,
        "tensor": counts.reshape(-1, recipe.kv_heads),
    }
    indices = indices.reshape(-1, recipe.kv_heads, encoding.width)
    selection = Selection(indices, recipe.block_size, stored_counts[encoding.counts])
    return selection, np.concatenate(dead)


def _choose_blocks(
    recipe: Recipe, q_len: int, k_len: int, noise: Noise
) -> tuple[Integers, Integers]:
    """One sequence's chosen blocks [Tq, Hkv, picks] and next best [Tq, Hkv, width]; -1 for none."""
    rows = q_len, recipe.kv_heads
    blocks = np.arange(-(-k_len // recipe.block_size))
    offset = k_len - q_len if recipe.conventions.alignment == "bottom-right" else 0
    own = ((np.arange(q_len) + offset) // recipe.block_size)[:, None, None]
    hides_future = recipe.causal or recipe.conventions.non_causal == "skips-future-blocks"
    hidden = (blocks > own) & hides_future

    ranks = PATTERNS[recipe.pattern](noise.uniform(*rows, len(blocks)), blocks, own)
    visible_first = ranks + _HIDDEN * hidden
    if recipe.future_blocks and len(blocks):
        # The best visible block leads, so that no row is empty by accident.
        ranks = ranks - _HIDDEN * (blocks == visible_first.argmin(axis=2)[..., None])
        available = np.full(rows, len(blocks))
    else:
        ranks = visible_first
        available = np.broadcast_to((~hidden).sum(axis=2), rows)

    most = np.minimum(available, recipe.picks)
    taken = np.minimum(most, 1 + noise.below(most, *rows)) if recipe.varied_picks else most
    if recipe.empty_rows:
        taken = taken * (noise.uniform(*rows) >= 0.25)
    taken = taken[..., None]

    reach = np.arange(recipe.picks + recipe.encoding.width)
    ranked = np.pad(ranks.argsort(axis=2, kind="stable"), [(0, 0), (0, 0), (0, len(reach))])
    ranked = np.where(reach < available[..., None], ranked[..., : len(reach)], -1)
    slots = reach[: recipe.picks]
    chosen = np.where(slots < taken, ranked[..., : recipe.picks], -1)
    if recipe.duplicates:
        chosen = np.where((slots == taken) & (taken > 0), chosen[..., :1], chosen)
    spare = np.take_along_axis(ranked, taken + reach[: recipe.encoding.width], axis=2)
    return chosen, spare
