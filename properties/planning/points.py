"""A point gives each key of a domain one value. It stands for the plainest case that has them."""

import bisect
import functools
import itertools
from collections.abc import Callable, Collection, Sequence
from typing import Any

from sparsecheck.properties.generate.conforming import settle, with_fitting_lengths
from sparsecheck.properties.generate.lengths import with_queries_of
from sparsecheck.properties.generate.specialisations import nearest, options_of
from sparsecheck.properties.operators import HINTS
from sparsecheck.recipes.domain import FEW, KNOB, STORED_KEYS, Domain, knob_keys, relations_of
from sparsecheck.recipes.encoding import Encoding
from sparsecheck.recipes.features import GRADIENTS
from sparsecheck.recipes.keys import CASE_KEYS
from sparsecheck.recipes.operator_domains import has_key
from sparsecheck.recipes.recipe import Recipe
from sparsecheck.spec.conventions import Conventions
from sparsecheck.spec.operators import OPERATORS

Point = dict[str, Any]
Lengths = list[tuple[int, int]]  # (Tq, Tk) of each sequence
FULL_LISTS = "full lists"  # a point has this and GRADIENTS beside the domain's keys
_SCALES = {"default": None, "positive": 0.3, "negative": -0.15}
_FEW_BLOCKS, _FEW_SEQUENCES = 8, 6
TILE = 256  # the most tokens that a kernel takes at once
_PREFILL = 64  # queries, which end on each place of a usual tile of keys


def keys_of(domain: Domain) -> list[str]:
    return [*(key for key in CASE_KEYS if domain.shows(key)), *knob_keys(domain)]


def values_of(domain: Domain, key: str) -> Sequence[Any]:
    return options_of(domain, key) if key == "block_size" else domain[key]


@functools.lru_cache(maxsize=1024)
def extremes_of(domain: Domain, key: str) -> tuple[Any, ...]:
    """None if the domain has nothing else."""
    extremes = CASE_KEYS[key].extremes if key in CASE_KEYS else ()
    return () if key not in CASE_KEYS or set(domain[key]) <= set(extremes) else extremes


def usual_point(domain: Domain, gradients: bool) -> Point:
    """A length of None is just enough for the other keys to matter."""
    point: Point = {FULL_LISTS: False, GRADIENTS: gradients}
    for key in keys_of(domain):
        # A case with an extreme counts for no other goal, so a usual one would empty the plan.
        extremes = extremes_of(domain, key)
        options = [value for value in values_of(domain, key) if value not in extremes]
        is_plain = key.startswith(KNOB) or isinstance(options[0], str)
        point[key] = options[0] if is_plain else nearest(options, CASE_KEYS[key].usual)
    if domain["queries"][0] == "one":  # a lone row would leave most of its list's features to luck
        point["sequences"] = nearest(domain["sequences"], _FEW_SEQUENCES)
    return point | {"length": None}


def recipe_at(point: Point, domain: Domain, conventions: Conventions, seed: int = 0) -> Recipe:
    point = settled(point, domain)
    operator, pairs = OPERATORS[domain.op], lengths_at(point, domain)
    stored = {key: point[key] for key in STORED_KEYS if key in point}
    encoding = Encoding(**{key: stored.pop(key) for key in vars(Encoding()) if key in stored})
    options = tuple((key, stored.pop(key)) for key in operator.keys if key in stored)

    longest, size = max(k_len for _, k_len in pairs), point["block_size"]
    choices = longest if operator.by_token else -(-longest // size)
    is_full = point[FULL_LISTS] or point["selection"] == "full"
    is_long = longest > _FEW_BLOCKS * size
    picks = encoding.width if is_full else 3 if is_long else max(2, choices - 1)
    if point["selection"] == "full":
        stored["empty_rows"] = False
    stored["grad_values"] = point["grad_values"] if point[GRADIENTS] else None
    head_dim = point.get("head_dim", 1)  # in MLA the recipe works it out
    recipe = Recipe(
        **stored,
        op=domain.op,
        value_dim=head_dim if point["value_dim"] == "same" else point["value_dim"],
        q_lens=tuple(q_len for q_len, _ in pairs),
        k_lens=tuple(k_len for _, k_len in pairs),
        scale=_SCALES.get(point["scale"], point["scale"]),
        picks=min(picks, encoding.width),
        varied_picks=not (is_full or is_long or operator.selects == "all"),
        seed=seed,
        encoding=encoding,
        conventions=conventions,
        knobs=tuple((key.removeprefix(KNOB), point[key]) for key in knob_keys(domain)),
        options=options,
    )
    return with_fitting_lengths(recipe, domain)


def settled(point: Point, domain: Domain, fixed: Collection[str] = ()) -> Point:
    point = dict(point)
    settle(point, domain, fixed)
    return point


def point_of(recipe: Recipe, domain: Domain) -> Point:
    q_len, k_len = max(zip(recipe.q_lens, recipe.k_lens, strict=True), key=lambda pair: pair[::-1])
    relations = [r for r in relations_of(q_len, k_len, recipe.has_cache) if r != "mixed"]
    relations = ["mixed"] * _is_mixed(recipe) + [*relations, "fewer", "mixed"]
    is_same = recipe.value_dim == recipe.head_dim and "same" in domain["value_dim"]
    is_full = recipe.picks == recipe.encoding.width and not recipe.varied_picks
    holds_all = recipe.picks >= recipe.choices and not (recipe.varied_picks or recipe.empty_rows)
    scale = "positive" if recipe.effective_scale > 0 else "negative"
    return {
        **{key: recipe.value_of(key) for key in STORED_KEYS if has_key(recipe.op, key)},
        **{KNOB + name: value for name, value in recipe.knobs},
        "grad_values": recipe.grad_values or domain["grad_values"][0],
        "value_dim": "same" if is_same else recipe.value_dim,
        "scale": "default"
        if recipe.scale is None
        else next(iter({recipe.scale} & {*domain["scale"]}), scale),
        "selection": "full" if holds_all and "full" in domain["selection"] else "sparse",
        "sequences": len(recipe.k_lens),
        "length": k_len,
        "ragged": k_len % recipe.block_size > 0,
        "empty_sequences": 0 in recipe.k_lens,
        "queries": next((r for r in relations if r in domain["queries"]), "same"),
        FULL_LISTS: is_full and (recipe.choices >= recipe.picks or k_len >= longest_in(domain)),
        GRADIENTS: recipe.grad_values is not None,
    }


def _is_mixed(recipe: Recipe) -> bool:
    """One sequence decodes, and another is prefilled."""
    pairs = list(zip(recipe.q_lens, recipe.k_lens, strict=True))
    return any(q == 1 < k for q, k in pairs) and any(FEW < q <= k for q, k in pairs)


@functools.lru_cache(maxsize=64)
def longest_in(domain: Domain) -> int:
    """The most keys that a case of the domain can have."""
    sizes, limit = values_of(domain, "block_size"), domain["length"][-1]
    if "sparse" not in domain["selection"]:
        limit = min(limit, domain["width"][-1] * sizes[-1])
    if True in domain["ragged"]:
        return _length_near(domain, 1, None, limit, at_most=True)
    return max(_length_near(domain, size, False, limit, at_most=True) for size in sizes)


def lengths_at(point: Point, domain: Domain) -> Lengths:
    """The longest sequence comes last, where its offsets matter."""
    size, count, operator = point["block_size"], point["sequences"], OPERATORS[domain.op]
    ragged = point["ragged"] if True in domain["ragged"] else False
    wanted = point["length"] or _keys_needed(point, domain) - (size // 2 - 1) * bool(ragged)
    most = point["width"] * size if point["selection"] == "full" else domain["length"][-1]
    longest = _length_near(domain, size, ragged, min(wanted, most), at_most=wanted >= most)
    k_lens = [longest] * count
    has_cache, relation = point.get("cache", "none") != "none", point["queries"]
    has_equal_queries = point["layout"] == "batched" or operator.is_cached
    if point["layout"] == "packed" or has_cache:
        wishes = itertools.cycle((size + 5, 1, 2 * size - 1, 3, size // 2, 7))
        for number in range(count - 1):
            wish = min(next(wishes), longest)
            k_lens[number] = _length_near(domain, size, ragged and None, wish, at_most=True)
        if point["empty_sequences"] and count > 1:
            k_lens[(count - 1) // 2] = 0
    fewer = HINTS[domain.op].most_queries or longest

    def gap(k_len: int, least: int) -> int:
        """Between Tq and Tk. In a case of a chosen, long length it spans whole tiles."""
        return least + TILE * (k_len > TILE and bool(point["length"]))

    q_lens: dict[str, Callable[[int], int]] = {
        "same": lambda k_len: k_len,
        "one": lambda k_len: int(k_len > 0 or has_cache),
        "fewer": lambda k_len: min(k_len, fewer, max(k_len // 2, k_len - gap(k_len, size + 3), 1)),
        "more": lambda k_len: k_len + gap(k_len, 5),
        "few": lambda k_len: min(k_len, FEW - 3 * (point["ragged"] is True)),
    }
    turns = ("one", "same", "few") if relation == "mixed" else (relation,)
    relations = [turns[n % len(turns)] for n in range(count - 1)]
    relations.append("fewer" if relation == "mixed" else relation)
    pairs = [(q_lens[r](k_len), k_len) for r, k_len in zip(relations, k_lens, strict=True)]
    if has_equal_queries and has_cache:
        return [with_queries_of(pairs[-1], k_len, domain, has_cache) for k_len in k_lens]
    if relation == "fewer" and not has_equal_queries and gap(longest, 0) and fewer == longest:
        # Each has one more key in its past, so that the diagonal meets a tile's edge in every way.
        for number in filter(k_lens.__getitem__, range(count - 1)):
            k_len = _length_near(domain, size, ragged and None, _PREFILL + number + 1, False)
            pairs[number] = min(_PREFILL, k_len - 1), k_len
    return pairs


def _keys_needed(point: Point, domain: Domain) -> int:
    """In whole blocks."""
    size, operator = int(point["block_size"]), OPERATORS[domain.op]

    def size_of(key: str) -> int:
        return point[key] if isinstance(point.get(key), int) else 0

    is_crowded = point["layout"] == "batched" and point["sequences"] > _FEW_SEQUENCES
    needs = (
        size * (2 if is_crowded else 4 if size < 64 else 3),
        (point["width"] + 1) * (1 if operator.by_token else size) * point[FULL_LISTS],
        2 * size_of("top_k")
        if operator.has_ranges or operator.is_latent
        else (size_of("top_k") + 2) * size,
        max(size_of("window"), size_of("lookahead"), size_of("chunk")) + size,
        2 * max(size_of("columns"), size_of("diagonals")),
        2 * size_of("page_size") + size if point.get("cache") == "paged" else 0,
    )
    return int(-(-max(needs) // size) * size)


def _length_near(domain: Domain, size: int, ragged: bool | None, wish: int, at_most: bool) -> int:
    lengths = _lengths(domain, size, ragged)
    place = bisect.bisect_right(lengths, wish) - 1 if at_most else bisect.bisect_left(lengths, wish)
    return lengths[min(max(place, 0), len(lengths) - 1)]


@functools.lru_cache(maxsize=256)
def _lengths(domain: Domain, size: int, ragged: bool | None) -> tuple[int, ...]:
    """Those that end inside a block or not, as far as the domain has any."""
    wanted = (length for length in domain["length"] if ragged in (None, length % size > 0))
    return tuple(wanted) or domain["length"]
