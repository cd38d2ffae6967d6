"""Pack goals into few cases and few compiles. The same claims always give the same plan."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from sparsecheck.properties.generate.conforming import is_in_conflict
from sparsecheck.properties.generate.sizes import INTERPRETED_EFFORT
from sparsecheck.properties.generate.specialisations import nearest, pinned_keys
from sparsecheck.properties.operators import HINTS
from sparsecheck.properties.planning.goals import (
    Goal,
    Trait,
    goals_of,
    hiding_traits,
    inference_goals,
    is_trivial,
    shown_by,
    wishes_of,
)
from sparsecheck.properties.planning.points import (
    FULL_LISTS,
    Point,
    extremes_of,
    keys_of,
    lengths_at,
    point_of,
    recipe_at,
    settled,
    usual_point,
    values_of,
)
from sparsecheck.recipes.domain import Domain, violations
from sparsecheck.recipes.features import GRADIENTS, conflicts_in, is_on
from sparsecheck.recipes.kernel import Capabilities
from sparsecheck.recipes.keys import CASE_KEYS
from sparsecheck.recipes.recipe import Recipe
from sparsecheck.spec.features import MASKS

_FOR_A_COMPILE = {"cpu": 4, "cuda": 24}  # times the usual cost that a case may have, to save one
_LONG_BLOCK = 64  # as in models, and an interpreter has fewer to visit
_MASKS = *(key for key in MASKS if key != "lookahead"), "blocks", "variable_blocks"
_MOST_MASKS = 3  # with more at once, too few keys are left for any other fault to show
_OF_LENGTHS = "length", "ragged", "empty_sequences", "layout", "selection"


class Owed(NamedTuple):
    goal: Goal
    gradients: bool

    def __str__(self) -> str:
        return str(self.goal)


class Planned(NamedTuple):
    recipe: Recipe
    owed: tuple[Owed, ...]  # what no earlier case of the plan meets
    cost: float  # 1 is the most that a usual case has
    launches: int = 1


def owed_by(capabilities: Capabilities) -> list[Owed]:
    forward = goals_of(capabilities.forward, gradients=False)
    if capabilities.backward is None:
        return [Owed(goal, False) for goal in forward]
    owed = [Owed(goal, True) for goal in goals_of(capabilities.backward, gradients=True)]
    return owed + [Owed(goal, False) for goal in forward + inference_goals(capabilities.forward)]


def pack(
    capabilities: Capabilities,
    device: str,
    owed: Iterable[Owed],
    compiled: Sequence[Recipe] = (),
    attempt: int = 0,
) -> list[Planned]:
    """A goal that no case of the domain can meet is left out. A later attempt has other values."""
    open_goals, plan = dict.fromkeys(owed), list[Planned]()
    for domain, gradients in ((capabilities.backward, True), (capabilities.forward, False)):
        if domain is None:
            continue
        wishes = [] if attempt else wishes_of(domain, gradients)
        packer = _Packer(domain, gradients, wishes, _FOR_A_COMPILE[device])
        for recipe in (*compiled, *(planned.recipe for planned in plan)):
            packer.note_specialisation(recipe)
        for seed in sorted((o for o in open_goals if o.gradients == gradients), key=packer.urgency):
            if seed not in open_goals:
                continue
            goals = [other.goal for other in open_goals if other.gradients == gradients]
            for point in packer.points_for(seed.goal, goals):
                recipe = recipe_at(
                    point, domain, capabilities.conventions, 1000 * attempt + len(plan)
                )
                if met_by(recipe, capabilities, [seed]) and not violations(domain, recipe):
                    met = met_by(recipe, capabilities, open_goals)
                    plan.append(Planned(recipe, tuple(met), cost_of(point, domain)))
                    packer.note_case(recipe)
                    for one in met:
                        del open_goals[one]
                    break
            else:
                del open_goals[seed]
    return plan


def met_by(recipe: Recipe, capabilities: Capabilities, owed: Iterable[Owed]) -> list[Owed]:
    has_gradients = recipe.grad_values is not None
    shown, hiding = (
        shown_by(recipe, capabilities.forward),
        hiding_traits(recipe, capabilities.forward),
    )
    return [
        one
        for one in owed
        if has_gradients >= one.gradients
        and one.goal.is_met_by(shown)
        and hiding.issubset(one.goal.traits)
    ]


def cost_of(point: Point, domain: Domain) -> float:
    pairs, effort = lengths_at(point, domain), INTERPRETED_EFFORT
    queries, keys = (point["kv_heads"] * sum(lengths) for lengths in zip(*pairs, strict=True))
    channels = max(size for key in ("head_dim", "value_dim") if type(size := point.get(key)) is int)
    tokens = max(queries, keys / max(1, HINTS[domain.op].keys_each)) / effort.lists
    cost: float = max(tokens, queries * point["group"] / effort.rows) * max(1, channels / 128)
    return cost


class _Packer:
    """Makes points in one domain."""

    def __init__(self, domain: Domain, gradients: bool, wishes: list[Goal], room: float) -> None:
        self._domain, self._usual = domain, usual_point(domain, gradients)
        self._wishes, self._room = wishes, room
        self._static = [key for key in pinned_keys(domain) if key in self._usual]
        if "length" in domain["static"]:
            self._static += [key for key in _OF_LENGTHS if key not in self._static]
        self._specialisations: list[Point] = []

    def urgency(self, owed: Owed) -> tuple[bool, bool]:
        """Long cases choose their specialisations first. Then come goals that need a compile."""
        keys = [trait.key for trait in owed.goal.traits]
        return keys[0] != "length", not set(keys) <= set(self._static)

    def note_specialisation(self, recipe: Recipe) -> None:
        point = point_of(recipe, self._domain)
        specialisation = {key: point[key] for key in self._static}
        is_ours = all(value in self._domain[key] for key, value in specialisation.items())
        if is_ours and specialisation not in self._specialisations:
            self._specialisations.append(specialisation)

    def note_case(self, recipe: Recipe) -> None:
        self.note_specialisation(recipe)
        shown = shown_by(recipe, self._domain)
        self._wishes = [wish for wish in self._wishes if not wish.is_met_by(shown)]

    def points_for(self, seed: Goal, goals: list[Goal]) -> Iterator[Point]:
        """The most useful first, and last one that has nothing but the seed."""
        if (fixed := self._fixed_by(seed)) is None:
            return
        alone = max(1.0, self._cost(fixed))
        usable = [
            fixed | specialisation
            for specialisation in self._specialisations
            if _suits(specialisation, seed)
            and not any(conflicts_in(fixed | specialisation))
            and self._cost(fixed | specialisation) <= max(self._room, 4 * alone)
        ]
        extremes = self._extremes_in(seed)
        goals, wishes = (
            [goal for goal in some if self._extremes_in(goal) == extremes]
            for some in (goals, self._wishes)
        )
        if is_trivial(fixed.get("length", math.inf), self._usual["block_size"], self._domain):
            goals, wishes = [], []

        def appeal(point: Point) -> tuple[float, int, float]:
            cost = self._cost(point)
            return -max(cost, alone) // 0.5, sum(_suits(point, goal) for goal in goals), -cost

        usable.sort(key=appeal, reverse=True)
        for starts in (usable, [fixed]):
            yield from (self._filled(start, goals, wishes) for start in starts[:1])
            yield from (self._completed(start) for start in starts)

    def _fixed_by(self, seed: Goal) -> Point | None:
        domain, fixed = self._domain, Point()
        for key, values in seed.everything:
            is_key = key not in (FULL_LISTS, GRADIENTS)
            allowed = set(values_of(domain, key)) if is_key else set(values)
            if (value := next((value for value in values if value in allowed), None)) is None:
                return None
            fixed[key] = value
            if key in CASE_KEYS and (value != domain[key][0] or key in ("pad", "page_size")):
                fixed = self._needed_by(key) | fixed
            if (key, value) == ("queries", "mixed"):
                fixed = {"sequences": nearest(domain["sequences"], 3), "layout": "packed"} | fixed
        if type(fixed.get("value_dim")) is int and "head_dim" in self._usual:
            others = [size for size in domain["head_dim"] if size != fixed["value_dim"]]
            if others and self._usual["head_dim"] not in others:
                fixed = {"head_dim": nearest(others, self._usual["head_dim"])} | fixed
        if "length" in fixed:
            fixed = {FULL_LISTS: False} | fixed | {"ragged": None}
            is_long = fixed["length"] > 32 * _LONG_BLOCK
            sizes = values_of(domain, "block_size")
            fits = [size for size in sizes if fixed["length"] % size == 0]
            if "sparse" not in domain["selection"]:
                fixed |= {"block_size": domain["block_size"][-1], "width": domain["width"][-1]}
            elif True not in domain["ragged"] and fits:
                fixed.setdefault("block_size", nearest(fits, _LONG_BLOCK))
            elif is_long:
                fixed.setdefault("block_size", nearest(sizes, _LONG_BLOCK))
            if is_long:
                fixed |= {key: domain[key][0] for key in ("group", "kv_heads")}
        return fixed

    def _needed_by(self, key: str) -> Point:
        """A key that cannot be as wished is at least not off."""
        needs = ((k, v) for k, v in CASE_KEYS[key].needs.items() if k in self._usual)
        on = {k: [x for x in self._domain[k] if x != "none"] for k in CASE_KEYS[key].needs}
        return {k: nearest(on[k] or self._domain[k], v) for k, v in needs}

    def _extremes_in(self, goal: Goal) -> set[Trait]:
        return {t for t in goal.traits if t.values[0] in extremes_of(self._domain, t.key)}

    def _cost(self, point: Point) -> float:
        return cost_of(self._usual | point, self._domain)

    def _filled(self, fixed: Point, goals: list[Goal], wishes: list[Goal]) -> Point:
        """Each free key in turn takes the value that meets most, at no great cost."""
        point, least = dict(fixed), self._cost(fixed)
        wanted: dict[str, list[tuple[Goal, float]]] = defaultdict(list)
        for some, worth in ((goals, 1.0), (wishes, 0.001)):
            for goal in (goal for goal in some if _suits(point, goal)):
                for key, _ in goal.everything:
                    wanted[key].append((goal, worth))
        keys = (*keys_of(self._domain), FULL_LISTS)
        free = [key for key in keys if key not in point and key != "length"]
        for key in sorted(free, key=lambda key: key not in self._static):
            gains = self._gains(key, point, wanted[key])
            if (
                key in _MASKS
                and sum(is_on(point.get(mask, False)) for mask in _MASKS) >= _MOST_MASKS
            ):
                gains = {self._usual[key]: 0.0}
            limit = max(self._room if key in self._static else 1, 1.3 * least, self._cost(point))
            ranked = sorted(gains, key=gains.__getitem__, reverse=True)
            point[key] = next(v for v in ranked if self._cost(point | {key: v}) <= limit)
        return self._completed(point)

    def _completed(self, point: Point) -> Point:
        return settled(self._usual | point, self._domain, point)

    def _gains(self, key: str, point: Point, wanted: list[tuple[Goal, float]]) -> dict[Any, float]:
        """What each value would meet. A goal that waits for another key is worth a little."""
        open_traits = []
        for goal, worth in wanted:
            if _suits(point, goal):
                is_last = all(other in point or other == key for other, _ in goal.everything)
                open_traits.append((dict(goal.everything)[key], worth * (1 if is_last else 0.05)))
        allowed = (False, True) if key == FULL_LISTS else values_of(self._domain, key)
        firsts = (next((v for v in values if v in allowed), None) for values, _ in open_traits)
        return {
            value: sum(worth for values, worth in open_traits if value in values)
            for value in dict.fromkeys((self._usual[key], *firsts))
            if value is not None
            and (value == self._usual[key] or not is_in_conflict(point, key, value))
        }


def _suits(point: Point, goal: Goal) -> bool:
    return all(point[key] in values for key, values in goal.everything if key in point)
