"""Work out from a kernel's refusals which domain it does take."""

import itertools
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

from sparsecheck.properties.generate.sizes import allowed_lengths
from sparsecheck.properties.generate.specialisations import nearest
from sparsecheck.properties.planning.packing import cost_of
from sparsecheck.properties.planning.points import (
    FULL_LISTS,
    Point,
    keys_of,
    point_of,
    recipe_at,
    usual_point,
    values_of,
)
from sparsecheck.properties.search.trial import Trial, run_trial
from sparsecheck.recipes.domain import Domain, narrow, override, violations
from sparsecheck.recipes.features import GRADIENTS
from sparsecheck.recipes.kernel import Runner
from sparsecheck.recipes.key import Options
from sparsecheck.recipes.recipe import Recipe
from sparsecheck.spec.verdict import Status

Answer = TypeVar("Answer")
Probing = Generator[Trial, None, Answer]  # it yields each trial that could be judged
_FEW = 8  # values, which are all tried
_SEEKING_SECONDS = 30.0
# What kernels are written for, the most usual first.
_MODEL_SIZES = {
    "head_dim": (64, 128, 32, 256),
    "block_size": (64, 32, 128, 16),
    "group": (16, 1, 4, 8),
    "width": (4, 16, 64),
}


class Limit(NamedTuple):
    key: str  # "" if the whole backward is refused
    values: Options
    of_backward: bool
    reason: str  # in the kernel's own words


class Narrowing:
    def __init__(self, runner: Runner) -> None:
        self._runner, self.capabilities = runner, runner.capabilities
        self.limits: list[Limit] = []
        self._taken: dict[bool, Recipe] = {}  # the cheapest so far, without and with gradients
        self._sought: set[tuple[bool, int]] = set()
        self._reason = ""  # of the latest refusal

    def note_taken(self, recipe: Recipe) -> None:
        if (
            not self.capabilities.violations(recipe)
            and recipe.copies == 1
            and recipe.tensors is None
        ):
            for gradients in {False, recipe.grad_values is not None}:
                known = self._taken.get(gradients, recipe)
                is_gone = bool(self.capabilities.violations(known))
                self._taken[gradients] = recipe if is_gone else min(known, recipe, key=self._size)

    def learn(self, refused: Trial) -> Probing[bool]:
        """Narrow the claims so that they leave the case out, if one key can do that."""
        point, gradients = point_of(refused.recipe, self.capabilities.forward), False
        if point[GRADIENTS]:
            gradients = yield from self._takes(
                point | {GRADIENTS: False}, self.capabilities.forward
            )
        point[GRADIENTS] = gradients
        domain = self.capabilities.backward if gradients else self.capabilities.forward
        assert domain is not None
        taken = yield from self._some_taken(domain, gradients, refused.verdict.status)
        if taken is None:
            if gradients:
                self._adopt(Limit("", (), True, refused.verdict.detail))
            return gradients

        # Go over to the case that was taken, one key at a time, and find where that starts to work.
        keys = sorted((*keys_of(domain), FULL_LISTS), key=lambda key: _turn(key, domain))
        keys = [key for key in keys if point[key] != taken[key]]

        def after(steps: int) -> Point:
            return point | {key: taken[key] for key in keys[:steps]}

        low, high, self._reason = 0, len(keys), refused.verdict.detail
        while high - low > 1:
            middle = (low + high) // 2
            is_taken = yield from self._takes(after(middle), domain)
            low, high = (low, middle) if is_taken else (middle, high)
        if not keys or (key := keys[low]) == FULL_LISTS:
            return False
        reason = self._reason
        values = yield from self._values_taken(key, after(high), domain)
        if not values or point[key] in values:
            return False
        self._adopt(Limit(key, values, gradients, reason))
        return True

    def _adopt(self, limit: Limit) -> None:
        self.limits.append(limit)
        forward, backward, changes = self.capabilities.forward, None, {limit.key: limit.values}
        if limit.key and self.capabilities.backward:
            backward = narrow(self.capabilities.backward, override(Domain(op=forward.op), changes))
        forward = forward if limit.of_backward else override(forward, changes)
        self.capabilities = replace(self.capabilities, forward=forward, backward=backward)

    def _size(self, recipe: Recipe) -> tuple[bool, bool, float]:
        point = point_of(recipe, self.capabilities.forward)
        is_odd = recipe.values != "normal" or point["length"] <= recipe.block_size
        return is_odd, point["ragged"], cost_of(point, self.capabilities.forward)

    def _takes(self, point: Point, domain: Domain) -> Probing[bool]:
        recipe = recipe_at(point, domain, self.capabilities.conventions)
        if violations(domain, recipe):
            return False
        trial = run_trial(self._runner, recipe)
        if trial.verdict.status.is_judged or trial.is_finding(self.capabilities):
            yield trial
        if trial.verdict.status.is_judged:
            self.note_taken(recipe)
        else:
            self._reason = trial.verdict.detail
        return trial.verdict.status.is_judged

    def _some_taken(self, domain: Domain, gradients: bool, status: Status) -> Probing[Point | None]:
        known = self._taken.get(gradients)
        if known is None or violations(domain, known if gradients else _forward(known)):
            if (gradients, len(self.limits)) in self._sought:
                return None
            self._sought.add((gradients, len(self.limits)))
            # What cannot run here seldom depends on a size, and may be slow to say so.
            points = list(_model_points(domain))[: 4 if status is Status.NOT_RUN else None]
            if gradients and False in self._taken:
                points.insert(0, point_of(self._taken[False], domain))
            deadline = time.monotonic() + _SEEKING_SECONDS
            for point in itertools.takewhile(lambda _: time.monotonic() < deadline, points):
                if (yield from self._takes(point | {GRADIENTS: gradients}, domain)):
                    return point | {GRADIENTS: gradients}
            return None
        return point_of(known, domain) | {GRADIENTS: gradients}

    def _values_taken(self, key: str, taken: Point, domain: Domain) -> Probing[Options]:
        options: Sequence[Any] = values_of(domain, key)
        if key == "length":
            options, taken = allowed_lengths(domain, taken["block_size"]), taken | {"ragged": None}
        answers = {taken[key]: True}

        def is_taken(value: Any) -> Probing[bool]:
            if value not in answers:
                answers[value] = yield from self._takes(taken | {key: value}, domain)
            return answers[value]

        sizes = [value for value in options if type(value) is int]
        for value in options:
            if len(sizes) <= _FEW or type(value) is not int or value & (value - 1) == 0:
                yield from is_taken(value)
        steps: list[int] = []
        if len(sizes) > _FEW and (found := [size for size in sizes if answers.get(size)]):
            steps = yield from _evenly_spaced(sizes, found[0], found[-1], is_taken)
        return tuple(value for value in options if answers.get(value, value in steps))


def _evenly_spaced(
    sizes: list[int], least: int, most: int, is_taken: Callable[[int], Probing[bool]]
) -> Probing[list[int]]:
    """Kernels take the multiples of some power of two, between two bounds."""
    for step in (2**power for power in range(most.bit_length())):
        multiples = [size for size in sizes if size % step == 0]
        odd = [size for size in multiples if size // step % 2 and size & (size - 1)]
        near = [size for size in odd if least <= size <= most] or [n for n in odd if n > most][:1]
        if near and (yield from is_taken(near[0])) and (yield from is_taken(near[-1])):
            below = [size for size in reversed(multiples) if size < least]
            above = [size for size in multiples if size > most]
            found = [size for size in multiples if least <= size <= most]
            for beyond in (below, above):
                low, high = 0, len(beyond) + 1
                while high - low > 1:
                    middle = (low + high) // 2
                    is_inside = yield from is_taken(beyond[middle - 1])
                    low, high = (middle, high) if is_inside else (low, middle)
                found += beyond[:low]
            return found
    return []


def _turn(key: str, domain: Domain) -> tuple[bool, bool]:
    """Static keys first, so that later steps need no compile. `ragged` says more than a length."""
    return key == "length", key not in domain["static"]


def _forward(recipe: Recipe) -> Recipe:
    return replace(recipe, grad_values=None)


def _model_points(domain: Domain) -> Iterator[Point]:
    usual = usual_point(domain, gradients=False) | {"ragged": False, "length": 256}
    if "head_dim" not in usual:
        usual["value_dim"] = nearest(domain["value_dim"], 512)
    choices = {
        key: list(dict.fromkeys(nearest(values_of(domain, key), wish) for wish in wishes))
        for key, wishes in _MODEL_SIZES.items()
        if key in usual
    } | {"dtype": list(domain["dtype"])}
    ranks = itertools.product(*(range(len(values)) for values in choices.values()))
    for rank in sorted(ranks, key=sum):
        point = usual | {key: choices[key][n] for key, n in zip(choices, rank, strict=True)}
        if "same" not in domain["value_dim"] and "head_dim" in point:
            point["value_dim"] = nearest(domain["value_dim"], point["head_dim"])
        yield point
