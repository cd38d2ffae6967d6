"""Choose the few specialisations that are worth a compile.

A specialisation fixes the keys that make a kernel recompile. The values of a key fall into
classes that kernels treat alike, and a plan covers every pair of classes.
"""

import itertools
import random
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

from sparsecheck.properties.generate.sizes import (
    MIN_BLOCKS,
    Effort,
    allowed_block_sizes,
    allowed_lengths,
    at_most,
)
from sparsecheck.properties.operators import HINTS
from sparsecheck.recipes.domain import KNOB, Domain, knob_keys
from sparsecheck.recipes.operator_domains import varies
from sparsecheck.recipes.recipe import Recipe
from sparsecheck.spec.operators import OPERATORS

Specialisation = dict[str, Any]
SCALES = {
    "default": (None,),
    "positive": (0.1, 1.0, 0.3, 0.02, 2.5, 0.001),
    "negative": (-0.15, -1.0),
}
_CANDIDATES = 600
_COMMON = {"block_size": 32, "head_dim": 64, "group": 16, "kv_heads": 2, "width": 4, "sequences": 2}
# A plan opens with the shape that kernels are most used at, then with one whose lists can fill up.
_OPENERS: tuple[dict[str, Any], ...] = (
    {**_COMMON, "dtype": "float16", "layout": "packed", "counts": "tensor", "cache": "paged"},
    {**_COMMON, "dtype": "bfloat16", "block_size": 16, "head_dim": 32, "kv_heads": 1, "width": 16},
)


def plan_specialisations(domain: Domain, effort: Effort, seed: int) -> list[Specialisation]:
    """Each covers as many new pairs as any other would, so a short prefix goes far."""
    rng, effort = random.Random(seed), effort.within(domain)
    keys = pinned_keys(domain)
    classes = {key: by_class(key, options_of(domain, key)) for key in keys}
    candidates = [
        {key: _sample(rng.choice(classes[key]), rng) for key in keys} for _ in range(_CANDIDATES)
    ]
    enough = min(MIN_BLOCKS, max(_room(c, domain, effort) for c in candidates))
    candidates = [c for c in candidates if _room(c, domain, effort) >= enough]
    wishes = [
        {**usual, **own} for usual, own in zip(_OPENERS, HINTS[domain.op].openers, strict=True)
    ]
    openers = [
        {key: nearest(options_of(domain, key), wish.get(key)) for key in keys} for wish in wishes
    ]

    pool = [_complete(c, domain, effort, rng) for c in (*openers, *candidates)]
    uncovered = [pairs_of(specialisation) for specialisation in pool]
    plan: list[Specialisation] = []
    for step in itertools.count():
        best = (
            step if step < len(openers) else max(range(len(pool)), key=lambda i: len(uncovered[i]))
        )
        if plan and not uncovered[best]:
            if step < len(openers):
                continue
            break
        plan.append(pool[best])
        covered = uncovered[best]
        uncovered = [pairs - covered for pairs in uncovered]
    return plan


def least(key: str, specialisation: Specialisation, domain: Domain) -> int:
    """The smallest size that a case with this specialisation can have."""
    return int(specialisation[key] if key in specialisation else domain[key][0])


def pairs_of(specialisation: Specialisation) -> set[Hashable]:
    features = [(key, _class_of(key, value)) for key, value in specialisation.items()]
    if "length" in specialisation:
        features.append(("ragged", specialisation["length"] % specialisation["block_size"] > 0))
    return set(itertools.combinations_with_replacement(features, 2))


def pinned_keys(domain: Domain) -> list[str]:
    operator = OPERATORS[domain.op]
    keys = [key for key in domain["static"] if key != "length" and varies(domain.op, key)]
    keys += knob_keys(domain)
    if "length" in domain["static"]:
        keys += ["block_size", "sequences", "queries"]  # these decide the token counts too
        keys += ["slack", "cache", "page_size"] * domain.has("cache")
    if "scale" in keys or ("value_dim" in keys and "same" in domain["value_dim"]):
        keys += ["value_dim", "rope_dim"] if operator.is_latent else ["head_dim"]  # they follow it
    return list(dict.fromkeys(keys))


def options_of(domain: Domain, key: str) -> Sequence[Any]:
    if key == "scale":
        return [scale for word in domain["scale"] for scale in SCALES.get(word, (word,))]
    return allowed_block_sizes(domain) if key == "block_size" else domain[key]


def _class_of(key: str, value: Any) -> Hashable:
    if key == "scale":
        return "default" if value is None else bool(value > 0)
    if type(value) is not int or key.startswith(KNOB):
        return str(value)
    is_power = value & (value - 1) == 0
    if key in ("head_dim", "value_dim", "rope_dim"):
        if value % 8:
            return "unaligned"
        return "over 128" if value > 128 else "power of two" if is_power else "padded"
    if key == "block_size":
        return value if is_power else "padded"
    if key in ("group", "width", "top_k"):
        return value > 1, is_power, value > (16 if key == "group" else 8), value == 16
    return None if key == "length" else min(value, 3)


def by_class(key: str, options: Sequence[Any]) -> list[list[Any]]:
    classes = defaultdict(list)
    for option in options:
        classes[_class_of(key, option)].append(option)
    return list(classes.values())


def _sample(members: list[Any], rng: random.Random) -> Any:
    """Limits are where kernels break, so the largest member gets more than its share."""
    return members[-1] if rng.random() < 0.25 else rng.choice(members)


def nearest(options: Sequence[Any], wish: Any) -> Any:
    if isinstance(wish, int) and (sizes := [size for size in options if isinstance(size, int)]):
        return at_most(sizes, wish)[-1]
    return wish if wish in options else options[0]


def with_usual_options(recipe: Recipe, domain: Domain, specialisation: Specialisation) -> Recipe:
    """The plainest, such as a top-k of 1, would leave most of a kernel idle."""
    wishes = HINTS[recipe.op].usual.items()
    return recipe.opting(
        **{key: specialisation.get(key) or nearest(domain[key], n) for key, n in wishes}
    )


def _room(specialisation: Specialisation, domain: Domain, effort: Effort) -> int:
    keys = "block_size", "kv_heads", "group", "sequences"
    block_size, kv_heads, group, sequences = (least(key, specialisation, domain) for key in keys)
    return effort.room(block_size, kv_heads, group) // sequences


def _complete(
    specialisation: Specialisation, domain: Domain, effort: Effort, rng: random.Random
) -> Specialisation:
    if "length" not in domain["static"]:
        return specialisation
    size = specialisation["block_size"]
    blocks = max(
        MIN_BLOCKS, min(_room(specialisation, domain, effort), specialisation.get("width", 4) + 1)
    )
    wanted = blocks * size - rng.choice((0, 1, size - 1, rng.randrange(size)))
    return {**specialisation, "length": at_most(allowed_lengths(domain, size), wanted)[-1]}
