"""The inputs that a kernel claims to handle."""

import functools
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

from sparsecheck.recipes.declarations import DeclarationError, postponed
from sparsecheck.recipes.encoding import Encoding
from sparsecheck.recipes.key import Options, format_options, read_knob
from sparsecheck.recipes.keys import CASE_KEYS, KEYS
from sparsecheck.recipes.operator_domains import CACHE_KEYS, DOMAINS, OPTIONS, has_key, varies
from sparsecheck.recipes.recipe import Recipe
from sparsecheck.spec.errors import InputError, invalid, require_choice
from sparsecheck.spec.operators import read_op

KNOB = "knob."
# The other keys are worked out from several fields of a recipe.
STORED_KEYS = tuple(
    key
    for key in CASE_KEYS
    if key not in ("scale", "value_dim")
    and (key in OPTIONS or hasattr(Encoding, key) or hasattr(Recipe, key))
)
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
        except InputError as error:
            self.mistake = postponed(error)

    def _check_against_operator(self) -> None:
        operator, defaults = DOMAINS[self.op], _defaults(self.op)
        for key, options in self._declared.items():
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
        return self._declared[key] if key in self._declared else _defaults(self.op)[key]

    def describe(self, unlike: "Domain | None" = None) -> str:
        """Every key that the operator lets vary, or only those in which another domain differs."""
        keys = [key for key in CASE_KEYS if varies(self.op, key)] + knob_keys(self)
        keys = [key for key in keys if unlike is None or self[key] != unlike[key]]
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
    return [key for key in dict.fromkeys(outside) if has_key(domain.op, key)]


def require_possible(recipe: Recipe) -> None:
    """Refuse a recipe, such as an edited one, whose case the operator could not take."""
    bounds = _bounds(recipe.op)
    for key, names in _traits(recipe) if recipe.operator.inputs else [("dtype", (recipe.dtype,))]:
        if key in _SHAPING and key in bounds and not set(names) & set(bounds[key]):
            raise invalid(key, names[0], f"{format_options(bounds[key])} in {recipe.op}")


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
        if (value := recipe.value_of(key)) is not None:
            yield key, (value,)
    same = ("same",) if recipe.value_dim == recipe.head_dim else ()
    yield "value_dim", (recipe.value_dim, *same)
    sign = "positive" if recipe.effective_scale > 0 else "negative"
    yield "scale", ("default" if recipe.scale is None else sign,)
    is_full = recipe.picks >= recipe.choices and not (recipe.varied_picks or recipe.empty_rows)
    yield "selection", ("sparse", "full") if is_full else ("sparse",)
    yield "sequences", (len(recipe.k_lens),)
    for q_len, k_len in zip(recipe.q_lens, recipe.k_lens, strict=True):
        if not (q_len and k_len):
            yield "empty_sequences", (True,)
        if k_len:
            yield "length", (k_len,)
            yield "ragged", (True,) if k_len % recipe.block_size else (False, True)
        if q_len or k_len:
            has_cache = k_len > 0 or recipe.operator.is_cached
            fits = {"same": q_len == k_len, "one": q_len == 1 and has_cache}
            fits |= {"fewer": q_len < k_len or q_len == k_len == 1, "more": q_len > k_len}
            yield "queries", tuple(name for name, holds in fits.items() if holds)
