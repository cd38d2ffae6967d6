"""The inputs that a kernel claims to handle."""

import functools
import itertools
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

from sparsecheck.recipes.declarations import DeclarationError, postponed
from sparsecheck.recipes.encoding import Encoding
from sparsecheck.recipes.features import CONFLICTS, GRADIENTS, Conflict, conflicts_in
from sparsecheck.recipes.key import Options, format_options, read_knob
from sparsecheck.recipes.keys import CASE_KEYS, KEYS, MULTIPLES, TIES
from sparsecheck.recipes.operator_domains import (
    CACHE_KEYS,
    DOMAINS,
    OPTIONS,
    SELECTION_KEYS,
    has_key,
    varies,
)
from sparsecheck.recipes.recipe import Recipe
from sparsecheck.spec.errors import InputError, invalid, require_choice
from sparsecheck.spec.operators import OPERATORS, read_op

KNOB = "knob."
# The other keys are worked out from several fields of a recipe.
STORED_KEYS = tuple(
    key
    for key in CASE_KEYS
    if key not in ("scale", "value_dim")
    and (key in OPTIONS or hasattr(Encoding, key) or hasattr(Recipe, key))
)
_OWNERS = dict.fromkeys(SELECTION_KEYS, "blocks")
_OWNERS |= dict.fromkeys(("page_size", "page_order", "page_layout", "slack"), "cache")
FEW = 8  # the most queries of speculative decoding
_SHAPING = ("dtype", "kv_heads", "group", "layout", "queries", "causal")


class Domain:
    """The allowed values for each key, such as `Domain(dtype="fp16", group=(16, 32))`.

    Keys left out keep the operator's defaults, which `sparsecheck list` prints. `knobs` gives the
    values of the kernel's own settings to sweep, such as `{"stages": (1, 2, 3)}`.
    """

    def __init__(
        self, knobs: Mapping[str, Any] | None = None, *, op: str = "nsa", **choices: Any
    ) -> None:
        self.op = "nsa"
        self.mistake: DeclarationError | None = None
        self._declared: dict[str, Options] = {}
        try:
            if not isinstance(knobs, Mapping | None):
                raise invalid("knobs", knobs, "a dict of names and their values")
            self.op = read_op("op", op)
            choices |= {KNOB + name: given for name, given in (knobs or {}).items()}
            self._declared = read_choices(choices)
            self._check_against_operator()
            self._options = _defaults(self.op) | self._declared
            self._drop_the_meaningless()
        except InputError as error:
            self.mistake = postponed(error)

    def _check_against_operator(self) -> None:
        operator, defaults = DOMAINS[self.op], _defaults(self.op)
        for key, options in self._declared.items():
            if key in operator.limits and key != "dtype" and options == KEYS[key].words:  # "all"
                options = self._declared[key] = _bounds(self.op)[key]
            if key in TIES and len(options) > 1:
                raise invalid(key, format_options(options), "one value")
            if key in operator.fixed and options != defaults[key]:
                expected = f"{format_options(defaults[key])}, as always in {self.op}"
                raise invalid(key, format_options(options), expected)
            if not has_key(self.op, key):
                lacked = "cache" if key in CACHE_KEYS else f"{key} to choose"
                raise invalid("domain key", key, f"a key of {self.op}, which has no {lacked}")
            if key in operator.limits and not set(options) <= set(_bounds(self.op)[key]):
                expected = f"some of {format_options(_bounds(self.op)[key])} in {self.op}"
                raise invalid(key, format_options(options), expected)

    def __getitem__(self, key: str) -> Options:
        if self.mistake:
            raise self.mistake
        return self._options[key]

    def _drop_the_meaningless(self) -> None:
        """Values that are in conflict with all of another key's, or that no case would heed."""
        options = self._options
        for conflict in (c for c in CONFLICTS if all(self.has(key) for key in c.tests)):
            for (key, test), (other, its_test) in itertools.permutations(conflict.tests.items()):
                if all(map(its_test, options[other])):
                    if all(map(test, options[key])):
                        raise conflict.error(options)
                    options[key] = tuple(value for value in options[key] if not test(value))
        options |= {key: options[key][:1] for key in _OWNERS if self._is_idle(key)}

    def _is_idle(self, key: str) -> bool:
        is_general = OPERATORS[self.op].is_general
        return is_general and key in _OWNERS and self[_OWNERS[key]] == ("none",)

    def has(self, key: str) -> bool:
        return key in KEYS and has_key(self.op, key)

    @property
    def is_open_ended(self) -> bool:
        """It states no length. Cases then keep to the default's, but for one of real size."""
        return "length" not in self._declared and self["length"] == KEYS["length"].default

    def shows(self, key: str) -> bool:
        """Whether the key matters here. A feature that is off does not."""
        operator = OPERATORS[self.op]
        is_optional = key in TIES or (key in operator.features and key not in operator.options)
        is_off = is_optional and self[key] == KEYS[key].default
        return has_key(self.op, key) and not is_off

    def describe(self, unlike: "Domain | None" = None) -> str:
        """Every key that the operator lets vary, or only those in which another domain differs."""
        keys = [key for key in (*CASE_KEYS, *TIES) if varies(self.op, key)] + knob_keys(self)
        if unlike:
            keys = [key for key in keys if self[key] != unlike[key] and not self._is_idle(key)]
        else:
            keys = [key for key in keys if self.shows(key) and not self._is_idle(key)]
        return " ".join(f"{key}={_in_brief(key, self[key])}" for key in keys)

    def __repr__(self) -> str:
        pairs = [f"{key}={format_options(options)!r}" for key, options in self._declared.items()]
        return f"Domain({', '.join([f'op={self.op!r}'] * (self.op != 'nsa') + pairs)})"


def _in_brief(key: str, options: Options) -> str:
    is_all = key in KEYS and len(options) > 2 and options == KEYS[key].words
    return "all" if is_all else format_options(options)


def read_choices(choices: Mapping[str, Any]) -> dict[str, Options]:
    """Each key's values, whatever the operator."""
    read = {}
    for key, given in choices.items():
        if key.startswith(KNOB):
            read[key] = read_knob(key, given)
        else:
            require_choice("domain key", key, KEYS)
            read[key] = KEYS[key].read(given)
    return read


@functools.cache
def _defaults(op: str) -> dict[str, Options]:
    usual = {name: key.default for name, key in KEYS.items()}
    return usual | read_choices({**DOMAINS[op].defaults, **DOMAINS[op].fixed})


@functools.cache
def _bounds(op: str) -> dict[str, Options]:
    return read_choices({**DOMAINS[op].limits, **DOMAINS[op].fixed})


def knob_keys(domain: Domain) -> list[str]:
    return [key for key in domain._declared if key.startswith(KNOB)]


def override(domain: Domain, changes: Mapping[str, Any]) -> Domain:
    choices: dict[str, Any] = domain._declared | read_choices(changes)
    return Domain(op=domain.op, **choices)


def narrow(domain: Domain, limits: Domain) -> Domain | None:
    """Keep what both allow in the keys that `limits` declares. None if nothing is left."""
    shared = {
        key: tuple(option for option in domain[key] if option in options)
        for key, options in limits._declared.items()
        if key != "static"
    }
    return override(domain, shared) if all(shared.values()) else None


def violations(domain: Domain, recipe: Recipe) -> list[str]:
    """The keys in which a recipe lies outside the domain."""
    if recipe.op != domain.op:
        return ["op"]
    outside = (key for key, names in _traits(recipe) if not any(n in domain[key] for n in names))
    keys = [key for key in dict.fromkeys(outside) if has_key(domain.op, key)]
    if "length" in keys and domain.is_open_ended:
        keys.remove("length")
    for q_len, k_len in zip(recipe.q_lens, recipe.k_lens, strict=True):
        sizes = zip(MULTIPLES, (q_len, k_len - q_len), strict=True)
        keys += [key for key, size in sizes if size % domain[key][0] and key not in keys]
    if domain["equal_lengths"][0] and len(set(zip(recipe.q_lens, recipe.k_lens, strict=True))) > 1:
        keys.append("equal_lengths")
    if has_key(domain.op, "cache") and not _is_stackable(recipe):
        keys.append("layout")
    return keys or [key for conflict in _conflicts(recipe) for key in conflict.tests]


def _is_stackable(recipe: Recipe) -> bool:
    """A batch axis needs equal lengths, of the keys too unless they lie in a cache."""
    if recipe.encoding.layout == "packed" and not recipe.operator.is_cached:
        return True
    return len(set(recipe.q_lens)) == 1 and (recipe.has_cache or len(set(recipe.k_lens)) == 1)


def _conflicts(recipe: Recipe) -> Iterator[Conflict]:
    return conflicts_in(_telling_values(recipe))


def _telling_values(recipe: Recipe) -> dict[str, Any]:
    """Those that can be in conflict."""
    keys = {key for conflict in CONFLICTS for key in conflict.tests}.intersection(STORED_KEYS)
    values = {key: recipe.value_of(key) for key in keys if has_key(recipe.op, key)}
    if any(q > k for q, k in zip(recipe.q_lens, recipe.k_lens, strict=True)):
        values["queries"] = "more"
    return values | {GRADIENTS: recipe.grad_values is not None and recipe.operator.has_gradients}


def require_possible(recipe: Recipe) -> None:
    """Refuse a recipe, such as an edited one, whose case the operator could not take."""
    bounds = _bounds(recipe.op)
    for key, names in _traits(recipe) if recipe.operator.inputs else [("dtype", (recipe.dtype,))]:
        if key in _SHAPING and key in bounds and not set(names) & set(bounds[key]):
            raise invalid(key, names[0], f"{format_options(bounds[key])} in {recipe.op}")
    if recipe.operator.is_cached and not recipe.has_cache:
        raise invalid("cache", "none", f"a cache in {recipe.op}")
    for conflict in _conflicts(recipe):
        raise conflict.error({key: (value,) for key, value in _telling_values(recipe).items()})


def compile_key(domain: Domain, recipe: Recipe) -> Hashable:
    """Equal for two recipes that one compiled kernel serves."""
    cache = recipe.cache
    sizes = {
        "sequences": len(recipe.k_lens),
        "length": (sum(recipe.q_lens), cache.capacity if cache else sum(recipe.k_lens)),
        "scale": recipe.effective_scale,
    }
    static = (sizes[key] if key in sizes else recipe.value_of(key) for key in domain["static"])
    return (*static, recipe.knobs, recipe.copies)


def _traits(recipe: Recipe) -> Iterator[tuple[str, Options]]:
    """Pairs of a key and the names that fit the recipe. A domain must allow one of each."""
    for key in STORED_KEYS:
        if key in _OWNERS and recipe.operator.is_general and not recipe.heeds(key):
            continue
        if (value := recipe.value_of(key)) is not None:
            yield key, (value,)
    same = ("same",) if recipe.value_dim == recipe.head_dim else ()
    yield "value_dim", (recipe.value_dim, *same)
    sign = "positive" if recipe.effective_scale > 0 else "negative"
    yield "scale", ("default",) if recipe.scale is None else (sign, recipe.scale)
    is_full = recipe.picks >= recipe.choices and not (recipe.varied_picks or recipe.empty_rows)
    yield "selection", ("sparse", "full") if is_full else ("sparse",)
    yield "sequences", (len(recipe.k_lens),)
    for q_len, k_len in zip(recipe.q_lens, recipe.k_lens, strict=True):
        if not (q_len and k_len):
            yield "empty_sequences", (True,)
        if k_len and recipe.option("filled") and recipe.has_lists:
            yield "filled", (True,) * (k_len > (recipe.encoding.width - 1) * recipe.grain)
        if k_len:
            yield "length", (k_len,)
            yield "ragged", (True,) if k_len % recipe.block_size else (False, True)
        if q_len or k_len:
            yield "queries", relations_of(q_len, k_len, recipe.has_cache)


def relations_of(q_len: int, k_len: int, has_cache: bool) -> tuple[str, ...]:
    """The values of `queries` that fit a sequence. Its cache may be empty."""
    is_fewer, is_idle = q_len < k_len or q_len == k_len == 1, has_cache and not k_len
    fits = {
        "same": q_len == k_len,
        "one": q_len == 1 and (k_len > 0 or is_idle),
        "more": q_len > k_len,
        "few": 1 <= q_len <= FEW and (q_len <= k_len or is_idle),
        "mixed": q_len <= k_len,
        "fewer": is_fewer,
    }
    return tuple(name for name, holds in fits.items() if holds)
