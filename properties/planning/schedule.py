"""The plan of one kernel on one device, in the order in which it runs, and each shard's share."""

import hashlib
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import replace

from sparsecheck.properties.generate.large import real_size_within
from sparsecheck.properties.generate.races import STRESS_LAUNCHES, stress_recipe
from sparsecheck.properties.generate.sizes import EFFORT
from sparsecheck.properties.generate.specialisations import nearest, plan_specialisations
from sparsecheck.properties.generate.strategies import draw_recipes
from sparsecheck.properties.planning.goals import Goal, Trait
from sparsecheck.properties.planning.packing import Owed, Planned, owed_by, pack
from sparsecheck.recipes.domain import compile_key
from sparsecheck.recipes.kernel import Capabilities
from sparsecheck.recipes.operator_domains import varies
from sparsecheck.spec.profiles import Shard

HEAVY = 2.0  # the cost from which a case waits for all lighter ones
RACES = Owed(Goal((Trait("launches", (STRESS_LAUNCHES,)),)), False)
REAL_SIZE = Owed(Goal((Trait("size", ("real",)),)), False)
_OF_REAL_SIZE = 100 * HEAVY  # so it is the last to be waited for
_USUAL_CHANNELS = 64
_PLANS: dict[str, list[Planned]] = {}


def plan_name(capabilities: Capabilities, device: str) -> str:
    return hashlib.sha256(repr((capabilities, device)).encode()).hexdigest()[:16]


def whole_plan(capabilities: Capabilities, device: str) -> list[Planned]:
    if (name := plan_name(capabilities, device)) not in _PLANS:
        own = gpu_cases(capabilities) if device == "cuda" else []
        compiled = [planned.recipe for planned in own if RACES in planned.owed]
        _PLANS[name] = pack(capabilities, device, owed_by(capabilities), compiled) + own
    return _PLANS[name]


def gpu_cases(capabilities: Capabilities) -> list[Planned]:
    """Each has a goal of its own, which no packed case meets."""
    long = real_size_within(capabilities)
    of_real_size = [Planned(long, (REAL_SIZE,), _OF_REAL_SIZE)] if long else []
    return [race_case(capabilities), *of_real_size]


def race_case(capabilities: Capabilities) -> Planned:
    """At the shape that kernels are most used at."""
    domain = capabilities.backward or capabilities.forward
    # Left to the draw, a head that needs no compile of its own would be the narrowest.
    channels = {
        key: nearest(domain[key], _USUAL_CHANNELS)
        for key in ("head_dim", "value_dim")
        if varies(domain.op, key) and "same" not in domain[key]
    }
    specialisation = channels | plan_specialisations(domain, EFFORT["cuda"], seed=0)[0]
    plainest = draw_recipes(capabilities, specialisation, EFFORT["cuda"], count=1, random_seed=0)[0]
    recipe = stress_recipe(capabilities, specialisation, replace(plainest, seed=1))
    return Planned(recipe, (RACES,), HEAVY, STRESS_LAUNCHES)


def by_specialisation(plan: list[Planned], capabilities: Capabilities) -> list[list[Planned]]:
    """Each begins with its plainest case, on which a fault is easiest to read."""
    groups: dict[Hashable, list[Planned]] = defaultdict(list)
    for planned in sorted(plan, key=lambda p: (p.recipe.values != "normal", p.cost)):
        groups[compile_key(capabilities.forward, planned.recipe)].append(planned)
    return sorted(groups.values(), key=len, reverse=True)


def share_of(plan: list[Planned], capabilities: Capabilities, shard: Shard) -> list[Planned]:
    """A specialisation's light cases stay together, so that shards share few compiles."""
    groups = by_specialisation([planned for planned in plan if planned.cost < HEAVY], capabilities)
    groups += [[p] for p in sorted(plan, key=lambda planned: planned.cost) if p.cost >= HEAVY]
    return [planned for place in shard.positions(len(groups)) for planned in groups[place]]
