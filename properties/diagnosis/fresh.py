"""Cases near a failure in which a fault has room to show, each with other values."""

import random
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from sparsecheck.properties.diagnosis.conditions import cramped, without
from sparsecheck.properties.diagnosis.evidence import MAX_PAIRS, can_be_modelled, pairs_of
from sparsecheck.properties.diagnosis.experiments import Experiments
from sparsecheck.properties.diagnosis.grading import Grade, graded
from sparsecheck.properties.generate.sizes import allowed_lengths, at_most
from sparsecheck.properties.operators import HINTS
from sparsecheck.recipes.domain import STORED_KEYS, Domain
from sparsecheck.recipes.features import is_on
from sparsecheck.recipes.operator_domains import OPTIONS, varies
from sparsecheck.recipes.recipe import Recipe
from sparsecheck.spec.errors import InputError

NEAR, FAR = 48, 36  # how many there are of each kind
_PAIRS, _PAIRS_IF_SLOW = 200_000, 20_000  # one head of the longest fresh sequence has the latter
# These would wake other faults, or blur this one. Only far cases vary the values.
_KEPT = "dtype", "dead_memory", "strided", "reused", "values", "grad_values"
_FAMILIES = "values", "scores", "lses"
_ROOM = "kv_heads", "group", "width", "length"
_TILED = "group", "head_dim", "block_size"  # beside the lengths and the lists
_MOST = {"kv_heads": 3, "group": 6, "width": 8, "block_size": 32, "parts": 12, "top_k": 8}
_TRIES, _ASSORTED = 6, 12
_WHOLE, _TILE = 0.15, 64  # the share of lengths that are whole tiles
_LONG = 140  # keys
_STRETCHED = 4  # the case that is made large; by then few suspects are left to work out on it


class FreshCases:
    """Near cases keep the failure's features and values. Far ones are for telling rivals apart."""

    def __init__(
        self,
        experiments: Experiments,
        failure: Recipe,
        larger: list[Recipe],
        grade: Grade | None = None,
    ) -> None:
        self._grade = grade
        self._experiments, self._domain = experiments, experiments.capabilities.forward
        failure = replace(failure, conventions=experiments.capabilities.conventions)
        self._failure, self._random = failure, random.Random(0)
        self._failure = failure = self._inside_the_domain(failure)
        self._pairs = min(max(_PAIRS, 3 * pairs_of(failure)), MAX_PAIRS)
        self._starts = [failure]  # the kernel takes these, and has compiled for them
        for recipe in larger:
            self._add_start(recipe)
        keys = (key for key in (*STORED_KEYS, "value_dim", "scale") if varies(failure.op, key))
        self._keys = [key for key in keys if key not in (*_KEPT, *_FAMILIES, *_ROOM)]
        self._refusals: Counter[str] = Counter()
        self._moved: list[str] = []
        self._seed = failure.seed

    def _inside_the_domain(self, recipe: Recipe) -> Recipe:
        """A saved call, or the case file of another kernel, may lie outside it."""
        violations = self._experiments.capabilities.violations
        for key in violations(recipe) * _TRIES:
            with suppress(InputError):
                is_stored = key in (*STORED_KEYS, "value_dim", "scale")
                moved = self._with(recipe, key, True) if is_stored else self._resized(recipe)
                recipe = moved if len(violations(moved)) < len(violations(recipe)) else recipe
        return recipe

    def _add_start(self, recipe: Recipe) -> None:
        recipe = replace(recipe, conventions=self._failure.conventions)
        for key in _KEPT:
            recipe = recipe.having(key, self._failure.value_of(key))
        has_its_features = dict(recipe.options).keys() == dict(self._failure.options).keys()
        if has_its_features and recipe.tensors is None and self._is_allowed(recipe):
            self._starts.append(recipe)

    def __iter__(self) -> Iterator[tuple[Recipe, bool]]:
        """With each, whether it is far."""
        # Near cases have short lists, which a fault in a tile of slots may strike whole.
        roomy = without(cramped(self._domain), self._failure)
        if roomy != self._failure and self._is_allowed(roomy):
            yield replace(roomy, seed=self._seed), False
        for number in range(NEAR + FAR):
            recipe = self._varied(number, is_far := number >= NEAR)
            recipe = self._stretched(recipe) if number == _STRETCHED else recipe
            if self._grade and not is_far and number % 2 == 0 and self._is_allowed(recipe):
                with suppress(InputError):  # a function without a name cannot be held
                    recipe = graded(recipe, self._grade)
            if self._is_allowed(recipe):
                yield recipe, is_far

    def assorted(self) -> Iterator[tuple[Recipe, bool]]:
        """A few, near and far in turn."""
        for number in range(_ASSORTED):
            recipe = self._varied(number // 2, is_far := number % 2 == 1)
            if self._is_allowed(recipe):
                yield recipe, is_far

    def enlarged(self) -> Iterator[Recipe]:
        """The failure with one size at a time past any usual tile, as far as is allowed."""
        failure, domain = self._failure, self._domain
        growths = [
            partial(_longer, failure, domain=domain),
            partial(_longer, failure, domain=domain, keeps_queries=True),
            *(
                partial(_with_up_to, failure, key, domain)
                for key in _TILED
                if varies(failure.op, key)
            ),
        ]
        largest = (self._first_allowed(grown, (128, 64, 32, 16, 8, 4)) for grown in growths)
        return (recipe for recipe in dict.fromkeys(largest) if recipe and recipe != failure)

    def report(self, recipe: Recipe, was_taken: bool) -> None:
        """Under a preset a kernel may refuse much of the domain. Its keys are then varied less."""
        for key in self._moved:
            self._refusals[key] = 0 if was_taken else self._refusals[key] + 1
        if was_taken:
            self._add_start(recipe)

    def stay_below(self, slow: Recipe) -> None:
        """A slow kernel would spend the time of a proof on a few large cases."""
        least = max(_PAIRS_IF_SLOW, 2 * pairs_of(self._failure))
        self._pairs = min(self._pairs, max(least, pairs_of(slow) // 2))

    def _varied(self, number: int, is_far: bool) -> Recipe:
        is_tight = number % 4 == 3  # a fault with a narrow trigger may show in no other
        recipe = self._failure if is_tight or number % 2 else self._random.choice(self._starts)
        # Keys that always moved together could never be told apart as a fault's condition.
        order = self._random.sample(self._keys, len(self._keys)) if is_far else self._keys
        keys = order[number % 3 :: 3][:: 3 if is_tight else 1]
        keys += _ROOM[number // 4 % 4 :][:1] if is_tight else _ROOM
        for key in (key for key in _FAMILIES if varies(recipe.op, key)):
            is_needed = self._failure.value_of(key) != self._domain[key][0]
            keys += [key] * (is_far or (is_needed and number % 3 == 2))
        self._seed, self._moved = self._seed + 1, []
        for key in keys:
            if self._random.random() < 0.3 ** self._refusals[key]:
                moved = self._move(recipe, key, is_far)
                self._moved += [key] * (moved != recipe)
                recipe = moved
        return replace(recipe, seed=self._seed)

    def _stretched(self, otherwise: Recipe) -> Recipe:
        """A model that holds within the failure's few tiles may not hold over several more."""
        longer = self._first_allowed(
            partial(_longer, self._failure, domain=self._domain), (4, 3, 2)
        )
        return replace(longer, seed=otherwise.seed) if longer else otherwise

    def _first_allowed(self, grown: Callable[[int], Recipe], sizes: Iterable[int]) -> Recipe | None:
        for size in sizes:
            with suppress(InputError):
                if self._is_allowed(recipe := grown(size)):
                    return recipe
        return None

    def _move(self, recipe: Recipe, key: str, is_far: bool) -> Recipe:
        for _ in range(_TRIES):
            with suppress(InputError):
                moved = (
                    self._resized(recipe) if key == "length" else self._with(recipe, key, is_far)
                )
                if (moved != recipe or key == "width") and self._is_allowed(moved):
                    return moved
        return recipe

    def _is_allowed(self, recipe: Recipe) -> bool:
        lengths = set(zip(recipe.q_lens, recipe.k_lens, strict=True))
        if recipe.encoding.layout == "batched" and len(lengths) > 1 and not recipe.has_cache:
            return False
        return can_be_modelled(recipe, self._pairs) and self._experiments.allows(recipe)

    def _with(self, recipe: Recipe, key: str, is_far: bool) -> Recipe:
        own = self._failure.value_of(key)
        value = self._random.choice(self._choices(key, own, is_far))
        if key == "scale":
            size = self._random.uniform(0.4, 1.8) * recipe.head_dim**-0.5
            value = {"default": None, "positive": size, "negative": -size}.get(value, value)
        elif key == "width":
            picks = self._random.randint((value + 1) // 2, value)
            varied = self._random.random() < 0.5
            encoding = replace(recipe.encoding, width=value)
            return replace(recipe, picks=picks, varied_picks=varied, encoding=encoding)
        elif key == "head_dim" and recipe.value_dim == recipe.head_dim:
            return replace(recipe, head_dim=value, value_dim=value)
        return recipe.having(key, recipe.head_dim if value == "same" else value)

    def _choices(self, key: str, own: Any, is_far: bool) -> list[Any]:
        values = list(self._domain[key])
        # Rope channels are no feature: without them D is Dv, and a mix-up of the two is hidden.
        is_feature = key in OPTIONS and (key != "rope_dim" or is_on(own))
        if is_feature and not is_far and not is_on(OPTIONS[key].default[0]):
            values = [value for value in values if is_on(value) == is_on(own)]
        if key == "scale" and not is_far and self._failure.effective_scale > 0:
            values = [value for value in values if value != "negative"]
        if sizes := [value for value in values if type(value) is int]:
            most = max(_MOST.get(key, 64), 2 * own + 1 if type(own) is int else 0)
            fitting = at_most(sorted(sizes), max(most, 2 * min(sizes)))
            values = [value for value in values if type(value) is not int or value in fitting]
        return values or [own]

    def _resized(self, recipe: Recipe) -> Recipe:
        chance, sequences = self._random, len(self._failure.k_lens)
        count = chance.choice([1, 2, 3, sequences, sequences + 1])
        pairs = [self._lengths(recipe) for _ in range(count)]
        if chance.random() < 0.25:
            pairs = pairs[:1] * count
        elif "packed" in self._domain["layout"] and count > 1:
            recipe = recipe.stored(layout="packed")
        # A sequence may have shrunk to nothing although the fault needs only that it is there.
        if not all(self._failure.q_lens + self._failure.k_lens) and chance.random() < 0.6:
            olds = zip(self._failure.q_lens, self._failure.k_lens, strict=True)
            pairs.insert(chance.randrange(count), min(olds, key=min))
        q_lens, k_lens = zip(*pairs, strict=True)
        recipe = replace(recipe, q_lens=q_lens, k_lens=k_lens)
        if "sparse" in self._domain["selection"]:
            return recipe
        encoding = replace(recipe.encoding, width=max(recipe.choices, recipe.encoding.width))
        return replace(recipe, picks=recipe.choices, varied_picks=False, encoding=encoding)

    def _lengths(self, recipe: Recipe) -> tuple[int, int]:
        chance, size, failure = self._random, recipe.block_size, self._failure
        q_old, k_old = chance.choice([*zip(failure.q_lens, failure.k_lens, strict=True)])
        stretch = 3 if HINTS[recipe.op].keys_each > 1 else 1
        spans = [
            (size, 3 * size),
            (2 * size, 5 * size * stretch),
            (65, _LONG),
            (k_old, k_old + size),
        ]
        if k_old > _LONG:  # a limit that only the failure passes needs cases just short of it
            spans += [(k_old // 2, k_old)] * 2
        wish = chance.randint(*chance.choice(spans))
        if chance.random() < _WHOLE:  # a fault in a ragged tail must spare these
            wish = max(wish - wish % _TILE, _TILE)
        k_len = at_most(allowed_lengths(self._domain, size) or (k_old,), wish)[-1]
        fewer, more = chance.randint(1, max(1, k_len - 1)), k_len + chance.randint(1, 2 * size)
        alike = k_len if q_old == k_old else more if q_old > k_old else fewer
        options = {"same": k_len, "one": 1, "few": chance.randint(1, 8), "more": more}
        q_len = options.get(chance.choice(self._domain["queries"]), fewer)
        if "one" not in self._domain["queries"][:1] and chance.random() < 0.6:
            q_len = alike
        multiple = max(self._domain[key][0] for key in ("query_multiple", "offset_multiple"))
        return q_len if q_len == k_len else -(-q_len // multiple) * multiple, k_len


def _with_up_to(recipe: Recipe, key: str, domain: Domain, most: int) -> Recipe:
    value = at_most(sorted(domain[key]), most)[-1]
    if key == "head_dim" and recipe.value_dim == recipe.head_dim:
        recipe = replace(recipe, value_dim=value)
    return recipe.having(key, value)


def _longer(recipe: Recipe, times: int, domain: Domain, *, keeps_queries: bool = False) -> Recipe:
    """Its longest sequence and its lists grow that many times, as far as the domain allows."""
    size, k_old = recipe.block_size, max(recipe.k_lens)
    # A short case ends late in a block, so that several rows see that block's first key.
    wish = max(times * k_old + 1, (2 * times + 1) * size - 1)
    k_len = at_most(allowed_lengths(domain, size) or (k_old,), wish)[-1]
    keeps_queries |= recipe.has_cache or max(recipe.q_lens) == 1 < k_old
    growth = 0 if keeps_queries else k_len - k_old
    q_lens, k_lens = zip(
        *(
            (q + growth, k_len) if k == k_old else (q, k)
            for q, k in zip(recipe.q_lens, recipe.k_lens, strict=True)
        ),
        strict=True,
    )
    recipe = replace(recipe, q_lens=q_lens, k_lens=k_lens)
    if not varies(recipe.op, "width"):
        return recipe
    width = at_most(sorted(domain["width"]), times * max(recipe.encoding.width, 2) + 1)[-1]
    return replace(recipe.stored(width=width), picks=width, varied_picks=False)
