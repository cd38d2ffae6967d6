"""Find what a failure needs, by making one thing ordinary at a time."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from sparsecheck.properties.diagnosis.lab import Lab
from sparsecheck.properties.diagnosis.spelling import can_be_spelled
from sparsecheck.properties.trial import Trial
from sparsecheck.spec.recipe import Recipe
from sparsecheck.spec.verdict import Status

STRIDED, NAN, JUNK = "strided inputs", "NaN in dead memory", "junk in dead memory"
VALUES, PAD = "these values", "padding other than -1"
EMPTY_ROWS, UNEQUAL = "empty rows", "Tq unlike Tk"
_GROWN_BLOCKS = 3


def stored(recipe: Recipe, **changes: Any) -> Recipe:
    return replace(recipe, encoding=replace(recipe.encoding, **changes))


def _without_nan(recipe: Recipe) -> Recipe:
    return stored(recipe, dead_memory="junk") if recipe.encoding.dead_memory == "nan" else recipe


# Extremes blur a fault's effect, so those that it does not need are dropped for good.
_EXTREMES: dict[str, Callable[[Recipe], Recipe]] = {
    STRIDED: lambda recipe: stored(recipe, strided=False),
    NAN: _without_nan,
    JUNK: lambda recipe: stored(recipe, dead_memory="plain"),
    VALUES: lambda recipe: replace(recipe, values="normal"),
    "this dO": lambda recipe: replace(recipe, grad_values=recipe.grad_values and "normal"),
}


def tame(lab: Lab, failure: Trial) -> tuple[Trial, list[str]]:
    """The failure with as few extremes as it can have, and those that it keeps."""
    needs: list[str] = []
    for text, without in _EXTREMES.items():
        recipe = without(failure.recipe)
        if recipe == failure.recipe or (text == JUNK and NAN in needs):
            continue
        trial = lab.trial(recipe, failure.relation)
        if text == VALUES and trial and trial.verdict.status is Status.PASS:
            trial = lab.trial(grown(lab, recipe)) or trial  # a few normal values may pass by luck
        if trial and trial.verdict.status is Status.PASS:
            needs.append(text)
        elif trial:
            failure = trial
    return failure, needs


def needed_shapes(lab: Lab, failure: Trial) -> list[str]:
    """The traits of the lists and sizes without which the case passes."""
    needs = []
    for text, recipe in _ordinary(failure.recipe):
        trial = lab.trial(recipe, failure.relation) if recipe != failure.recipe else None
        if trial and trial.verdict.status is Status.PASS:
            needs.append(text)
    return needs


def _ordinary(recipe: Recipe) -> Iterator[tuple[str, Recipe]]:
    yield PAD, stored(recipe, pad="-1")
    yield "holes in a list", stored(recipe, holes=False)
    yield "unsorted lists", stored(recipe, order="ascending")
    yield "block counts", stored(recipe, counts="none")
    yield "a repeated block", replace(recipe, duplicates=False)
    yield "listed future blocks", replace(recipe, future_blocks=False)
    yield EMPTY_ROWS, replace(recipe, empty_rows=False)
    yield "no causal mask", replace(recipe, causal=True)
    yield "this scale", replace(recipe, scale=None)
    yield "several blocks in a list", replace(recipe, picks=1)

    q_len, k_len = max(zip(recipe.q_lens, recipe.k_lens, strict=True), key=min)
    yield "several sequences", replace(recipe, q_lens=(q_len,), k_lens=(k_len,))
    longer = tuple(map(max, recipe.q_lens, recipe.k_lens))
    yield UNEQUAL, replace(recipe, q_lens=longer, k_lens=longer)
    yield "a ragged tail", _lengthened(recipe, lambda k_len: -k_len % recipe.block_size)
    yield "several KV heads", replace(recipe, kv_heads=1)
    yield f"a group of {recipe.group}", replace(recipe, group=1)
    yield "Dv unlike D", replace(recipe, value_dim=recipe.head_dim)
    dim = _power_of_two(recipe.head_dim)
    value_dim = dim if recipe.value_dim == recipe.head_dim else recipe.value_dim
    yield "a D that is no power of two", replace(recipe, head_dim=dim, value_dim=value_dim)
    size = _power_of_two(recipe.block_size)
    yield "a block size that is no power of two", replace(recipe, block_size=size)


def grown(lab: Lab, recipe: Recipe, picks: int = 2) -> Recipe:
    """A shrunk case with room to tell faults apart. It needs no compile, and probes can read it."""

    def longer(r: Recipe, queries: bool) -> Recipe:
        def extra(k_len: int) -> int:
            return r.block_size if k_len < _GROWN_BLOCKS * r.block_size else 0

        return _lengthened(r, extra, queries=queries)

    def attempt(*candidates: Recipe) -> Recipe:
        return next((c for c in candidates if lab.is_free(c) and can_be_spelled(c)), recipe)

    for _ in range(_GROWN_BLOCKS):
        recipe = attempt(longer(recipe, queries=True), longer(recipe, queries=False))
        recipe = attempt(replace(recipe, group=max(2, recipe.group)))
    recipe = attempt(stored(recipe, width=max(picks, recipe.encoding.width)))
    return attempt(replace(recipe, picks=max(recipe.picks, min(picks, recipe.encoding.width))))


def _lengthened(recipe: Recipe, extra: Callable[[int], int], *, queries: bool = True) -> Recipe:
    """`extra` gives the tokens to add to a sequence of so many keys. An empty one stays empty."""
    added = [extra(k_len) if k_len else 0 for k_len in recipe.k_lens]
    return replace(
        recipe,
        q_lens=tuple(n + more * queries for n, more in zip(recipe.q_lens, added, strict=True)),
        k_lens=tuple(n + more for n, more in zip(recipe.k_lens, added, strict=True)),
    )


def _power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()
