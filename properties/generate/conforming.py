"""Keep a recipe to those rules of a domain that tie one key to another."""

import functools
from collections.abc import Collection, Iterable, MutableMapping
from dataclasses import replace
from typing import Any

from sparsecheck.properties.generate.sizes import allowed_lengths
from sparsecheck.recipes.domain import Domain, relations_of
from sparsecheck.recipes.features import GRADIENTS, conflicts_in
from sparsecheck.recipes.keys import MULTIPLES
from sparsecheck.recipes.recipe import Recipe
from sparsecheck.spec.errors import InputError

Pair = tuple[int, int]  # Tq and Tk


def settle(values: MutableMapping[str, Any], domain: Domain, fixed: Collection[str] = ()) -> None:
    """In each conflict, one key takes its plainest value that is in none. `fixed` ones go last."""
    for conflict in conflicts_in(values):
        for key in sorted(conflict.tests, key=lambda key: key in fixed):
            options = () if key == GRADIENTS else domain[key]
            free = [value for value in options if not is_in_conflict(values, key, value)]
            if free:
                values[key] = free[0]
                break


def is_in_conflict(values: MutableMapping[str, Any], key: str, value: Any) -> bool:
    return any(key in conflict.tests for conflict in conflicts_in({**values, key: value}))


def with_fitting_lengths(recipe: Recipe, domain: Domain) -> Recipe:
    """The nearest that keep the declared ties, and that have enough blocks to fill a list."""
    if domain["equal_lengths"][0]:
        k_len, q_len = max(zip(recipe.k_lens, recipe.q_lens, strict=True))
        count = len(recipe.k_lens)
        recipe = replace(recipe, q_lens=(q_len,) * count, k_lens=(k_len,) * count)
    is_filled = recipe.option("filled") and recipe.has_lists
    least = (recipe.encoding.width - 1) * recipe.grain + 1 if is_filled else 1
    pairs: Iterable[Pair] = zip(recipe.q_lens, recipe.k_lens, strict=True)
    if recipe.option("append"):  # even an empty cache gets the queries' own keys
        pairs = ((q, max(q, k)) for q, k in pairs)
    elif least == 1 and all(domain[key] == (1,) for key in MULTIPLES):
        return recipe
    fitted = [_nearest(domain, recipe.block_size, least, pair, recipe.has_cache) for pair in pairs]
    if recipe.encoding.layout == "batched" or recipe.operator.is_cached:
        fitted = _with_equal_queries(fitted, recipe)
    q_lens, k_lens = zip(*fitted, strict=True)
    return replace(recipe, q_lens=q_lens, k_lens=k_lens)


def _with_equal_queries(pairs: list[Pair], recipe: Recipe) -> list[Pair]:
    longest = max(pairs, key=lambda pair: pair[1])
    is_short = [recipe.option("append") and k < q for q, k in pairs]
    return [
        longest if q != longest[0] or short else (q, k)
        for (q, k), short in zip(pairs, is_short, strict=True)
    ]


@functools.lru_cache(maxsize=4096)
def _nearest(domain: Domain, block_size: int, least: int, pair: Pair, has_cache: bool) -> Pair:
    (q_len, k_len), (q_step, offset_step) = pair, (domain[key][0] for key in MULTIPLES)
    if not k_len and q_len % q_step == q_len % offset_step == 0:
        return pair
    own = [r for r in relations_of(q_len, k_len, has_cache) if r in domain["queries"]]
    lengths = [length for length in allowed_lengths(domain, block_size) if length >= least]
    lengths = lengths or list(allowed_lengths(domain, block_size)[-1:])
    lengths.sort(key=lambda length: (length < k_len, abs(length - k_len)))
    for wanted in (own[:1], domain["queries"]):
        for keys in lengths:
            wish = q_len + keys - k_len if q_len >= k_len else q_len
            every = range(q_step * bool(q_len), max(keys, wish) + q_step * offset_step + 1, q_step)
            for queries in sorted(
                (q for q in every if (keys - q) % offset_step == 0), key=lambda q: abs(q - wish)
            ):
                if not set(wanted).isdisjoint(relations_of(queries, keys, has_cache)):
                    return queries, keys
    named = ", ".join(f"{key}={domain[key][0]}" for key in MULTIPLES)
    raise InputError(f"no length fits {named} and queries={','.join(domain['queries'])} together")
