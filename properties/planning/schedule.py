"""The plan of one kernel on one device, in the order in which it runs, and each shard's share."""

import hashlib
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import replace

from sparsecheck.properties.planning.goals import Goal, Trait
from sparsecheck.properties.planning.packing import Owed, Planned, owed_by, pack
from sparsecheck.properties.races import STRESS_LAUNCHES, stress_recipe
from sparsecheck.properties.signatures import plan_signatures
from sparsecheck.properties.sizes import EFFORT
from sparsecheck.properties.strategies import draw_recipes
from sparsecheck.spec.domain import compile_key
from sparsecheck.spec.kernel import Claims
from sparsecheck.spec.profiles import Shard

HEAVY = 2.0  # the cost from which a case waits for all lighter ones
RACES = Owed(Goal((Trait("launches", (STRESS_LAUNCHES,)),)), False)
_PLANS: dict[str, list[Planned]] = {}


def plan_name(claims: Claims, device: str) -> str:
    return hashlib.sha256(repr((claims, device)).encode()).hexdigest()[:16]


def whole_plan(claims: Claims, device: str) -> list[Planned]:
    if (name := plan_name(claims, device)) not in _PLANS:
        races = [race_case(claims)] if device == "cuda" else []
        _PLANS[name] = pack(claims, device, owed_by(claims), [r.recipe for r in races]) + races
    return _PLANS[name]


def race_case(claims: Claims) -> Planned:
    """At the shape that kernels are most used at."""
    signature = plan_signatures(claims.backward or claims.forward, EFFORT["cuda"], seed=0)[0]
    plainest = draw_recipes(claims, signature, EFFORT["cuda"], count=1, random_seed=0)[0]
    recipe = stress_recipe(claims, signature, replace(plainest, seed=1))
    return Planned(recipe, (RACES,), HEAVY, STRESS_LAUNCHES)


def by_signature(plan: list[Planned], claims: Claims) -> list[list[Planned]]:
    """Each begins with its plainest case, on which a fault is easiest to read."""
    groups: dict[Hashable, list[Planned]] = defaultdict(list)
    for planned in sorted(plan, key=lambda p: (p.recipe.values != "normal", p.cost)):
        groups[compile_key(claims.forward, planned.recipe)].append(planned)
    return sorted(groups.values(), key=len, reverse=True)


def share_of(plan: list[Planned], claims: Claims, shard: Shard) -> list[Planned]:
    """A signature's light cases stay together, so that shards share few compiles."""
    groups = by_signature([planned for planned in plan if planned.cost < HEAVY], claims)
    groups += [[p] for p in sorted(plan, key=lambda planned: planned.cost) if p.cost >= HEAVY]
    return [planned for place in shard.positions(len(groups)) for planned in groups[place]]
