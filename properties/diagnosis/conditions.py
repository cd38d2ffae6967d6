"""What a failure may need of its case. Each condition comes with the way to take it out."""

import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any

from sparsecheck.properties.generate.specialisations import nearest
from sparsecheck.recipes.domain import KNOB, STORED_KEYS, Domain, knob_keys
from sparsecheck.recipes.keys import KEYS
from sparsecheck.recipes.operator_domains import OPTIONS, varies
from sparsecheck.recipes.recipe import Recipe

_BLOCKS = 4  # in an ordinary sequence, and slots in its lists
_SEQUENCES = 3
# Conditions that are two ways to one thing, such as several heads.
_TRAITS = {
    "heads": ("kv_heads", "group", "odd group"),
    "padding": ("varied picks", "empty_rows", "holes"),
    "size": ("length", "block_size"),  # lengths are drawn in blocks
    "ragged": ("ragged", "ragged queries", "short"),
    "sequences": ("sequences", "many sequences", "unequal sequences", "empty sequences"),
}


class Role(Enum):
    NUMBERS = auto()  # extreme ones pick no path, but blur or magnify any fault
    CHANCE = auto()  # it gives a fault more places to show
    SHAPE = auto()  # many faults need it
    FEATURE = auto()  # it has code of its own, so two failures that need it are likely one


@dataclass(frozen=True)
class Condition:
    name: str
    without: Callable[[Recipe], Recipe] = field(compare=False)
    role: Role = Role.SHAPE

    @property
    def is_a_path(self) -> bool:
        return self.role in (Role.SHAPE, Role.FEATURE)

    @property
    def trait(self) -> str:
        return next((trait for trait, names in _TRAITS.items() if self.name in names), self.name)

    def holds_in(self, recipe: Recipe) -> bool:
        return self.without(recipe) != recipe


def without(conditions: Iterable[Condition], recipe: Recipe) -> Recipe:
    return functools.reduce(lambda rest, condition: condition.without(rest), conditions, recipe)


def _resized(recipe: Recipe, change: Callable[[int, int], tuple[int, int]]) -> Recipe:
    """`change` gives the new Tq and Tk of a sequence. An empty one stays as it is."""
    pairs = zip(recipe.q_lens, recipe.k_lens, strict=True)
    return _of_sequences(recipe, [change(q, k) if q and k else (q, k) for q, k in pairs])


def _of_sequences(recipe: Recipe, pairs: list[tuple[int, int]]) -> Recipe:
    return replace(recipe, q_lens=tuple(q for q, _ in pairs), k_lens=tuple(k for _, k in pairs))


def _sequences(recipe: Recipe) -> list[tuple[int, int]]:
    """The fullest first."""
    return sorted(zip(recipe.q_lens, recipe.k_lens, strict=True), key=sorted, reverse=True)


def each_sequence(recipe: Recipe) -> list[Recipe]:
    """Alone, and only the fullest of those that are alike."""
    size, kinds = recipe.block_size, dict[tuple[bool, ...], Recipe]()
    for q, k in _sequences(recipe):
        kind = q < k, q > k, q == 1, k <= size, not q % size, not k % size
        if q and k:
            kinds.setdefault(kind, _of_sequences(recipe, [(q, k)]))
    return list(kinds.values())


def _cut(recipe: Recipe, blocks: int = _BLOCKS) -> Recipe:
    """By whole blocks, so that ragged ends stay, and the shorter of Tq and Tk stays so."""
    size = recipe.block_size

    def cut(length: int) -> int:
        return min(length, (blocks - 1) * size + (length - 1) % size + 1)

    def both(q: int, k: int) -> tuple[int, int]:
        short, long = cut(min(q, k)), cut(max(q, k))
        if q != k and short >= long:
            short = max(1, short - size)
        return (short, long) if q < k else (long, short)

    return replace(_resized(recipe, both), copies=1, grad_tokens=None)


def _lengthened(recipe: Recipe) -> Recipe:
    """By whole blocks. A single query stays single, unless it had a single key."""
    size = recipe.block_size
    extra = max(0, _BLOCKS - -(-max(*recipe.q_lens, *recipe.k_lens) // size)) * size
    decodes = recipe.operator.is_cached or (
        max(recipe.q_lens) == 1 and recipe.q_lens != recipe.k_lens
    )
    return _resized(recipe, lambda q, k: (q + extra * (not decodes), k + extra))


def _whole_blocks_of_keys(recipe: Recipe) -> Recipe:
    def change(q: int, k: int) -> tuple[int, int]:
        extra = -k % recipe.block_size
        return q + extra * (q >= k and not recipe.operator.is_cached), k + extra

    return _resized(recipe, change)


def _whole_blocks_of_queries(recipe: Recipe) -> Recipe:
    def change(q: int, k: int) -> tuple[int, int]:
        up = q + -q % recipe.block_size
        whole = up if q > k or up < k else q - q % recipe.block_size
        return q if q == k else whole or q, k

    return _resized(recipe, change)


def _as_many_queries(recipe: Recipe) -> Recipe:
    return _resized(recipe, lambda q, k: (max(q, k), max(q, k)))


def _equal(recipe: Recipe) -> Recipe:
    return _of_sequences(recipe, _sequences(recipe)[:1] * len(recipe.k_lens))


def _filled(recipe: Recipe) -> Recipe:
    pairs, fullest = zip(recipe.q_lens, recipe.k_lens, strict=True), _sequences(recipe)[0]
    return _of_sequences(recipe, [pair if all(pair) else fullest for pair in pairs])


def _few_sequences(recipe: Recipe) -> Recipe:
    return replace(recipe, q_lens=recipe.q_lens[:_SEQUENCES], k_lens=recipe.k_lens[:_SEQUENCES])


def _batched(recipe: Recipe) -> Recipe:
    return (
        recipe if recipe.encoding.layout == "batched" else _equal(recipe).stored(layout="batched")
    )


def _mild_scale(recipe: Recipe) -> Recipe:
    is_sharp = recipe.scale and recipe.scale**2 * recipe.head_dim > 2
    sign = 1 if recipe.effective_scale > 0 else -1
    return replace(recipe, scale=sign * 0.75 / recipe.head_dim**0.5) if is_sharp else recipe


def _near_sinks(recipe: Recipe) -> Recipe:
    return recipe.opting(sinks="normal") if recipe.option("sinks") in ("above", "below") else recipe


def _one_block(recipe: Recipe) -> Recipe:
    return _cut(recipe, 1) if recipe.operator.selects == "all" else replace(recipe, picks=1)


def _with_lists(domain: Domain, bound: Callable[[int, int], int], recipe: Recipe) -> Recipe:
    """`bound` chooses between a size of the recipe's lists and the ordinary one."""
    if recipe.operator.selects == "all" or not varies(domain.op, "width"):
        return recipe
    ordinary = nearest(domain["width"], _BLOCKS * recipe.block_size // recipe.grain)
    width = bound(recipe.encoding.width, ordinary)
    picks = bound(recipe.picks, ordinary - ordinary // 4 * ("sparse" in domain["selection"]))
    return replace(recipe, picks=min(picks, width), encoding=replace(recipe.encoding, width=width))


def _set(key: str, value: Any, recipe: Recipe) -> Recipe:
    if key == "head_dim" and recipe.value_dim == recipe.head_dim:
        recipe = replace(recipe, value_dim=value)
    elif key == "head_dim" and recipe.value_dim == value:
        return recipe  # that they differ is a condition of its own
    is_idle = recipe.value_of(key) is None  # as dO is, without gradients
    return recipe if is_idle else recipe.having(key, value)


def _power_of_two(key: str, recipe: Recipe) -> Recipe:
    return _set(key, 1 << recipe.value_of(key).bit_length() - 1, recipe)


def _plain_value_dim(domain: Domain, recipe: Recipe) -> Recipe:
    can_be_same = not {"same", recipe.head_dim}.isdisjoint(domain["value_dim"])
    is_same = can_be_same and varies(domain.op, "head_dim")
    dim = recipe.head_dim if is_same else _ordinary(domain, "value_dim")
    return replace(recipe, value_dim=dim) if isinstance(dim, int) else recipe


def _knob(key: str, value: Any, recipe: Recipe) -> Recipe:
    return replace(recipe, knobs=tuple({**dict(recipe.knobs), key: value}.items()))


def _cache(kind: str, recipe: Recipe) -> Recipe:
    return recipe.stored(cache="right") if recipe.encoding.cache == kind else recipe


def _ordinary(domain: Domain, key: str) -> Any:
    first, usual = domain[key][0], KEYS[key].usual
    if not KEYS[key].has_sizes or isinstance(first, str):
        return first
    if key in OPTIONS and usual:  # the least window or top-k would hide most faults
        return nearest(domain[key], usual)
    return next((size for size in domain[key] if int(size).bit_count() == 1), first)


def _role(key: str) -> Role:
    if KEYS[key].kind == "family" or key in ("dtype", "dead_memory"):
        return Role.CHANCE if key == "pattern" else Role.NUMBERS
    is_shape = key in ("block_size", "head_dim", "group", "kv_heads", "causal", "blocks", "cache")
    return Role.SHAPE if is_shape else Role.FEATURE


def _of_keys(domain: Domain) -> Iterator[Condition]:
    partial = functools.partial
    for key in ("block_size", "head_dim", "group"):
        yield Condition(f"odd {key}", partial(_power_of_two, key))
    for kind in ("left", "paged"):
        yield Condition(f"{kind} cache", partial(_cache, kind), Role.FEATURE)
    for key in STORED_KEYS:
        if varies(domain.op, key) and key not in ("width", "layout"):
            yield Condition(key, partial(_set, key, _ordinary(domain, key)), _role(key))
    yield Condition("value_dim", partial(_plain_value_dim, domain), Role.FEATURE)
    for key in knob_keys(domain):
        yield Condition(key, partial(_knob, key.removeprefix(KNOB), domain[key][0]), Role.FEATURE)


LONG = Condition("length", _cut, Role.CHANCE)
SEVERAL_SEQUENCES = Condition("sequences", lambda recipe: [*each_sequence(recipe), recipe][0])
SEVERAL_BLOCKS = Condition("several blocks", _one_block)
OWN_TENSORS = Condition("stored tensors", lambda recipe: replace(recipe, tensors=None))


def cramped(domain: Domain) -> list[Condition]:
    """Taking these out adds room. A tiny case passes by luck, and seems to need too much."""
    return [
        Condition("short", _lengthened),
        Condition("short lists", functools.partial(_with_lists, domain, max)),
    ]


def bulk(domain: Domain) -> list[Condition]:
    """Those that make a case slow."""
    names = "block_size", "head_dim", "value_dim", "group", "kv_heads", LONG.name
    return [condition for condition in unusual(domain) if condition.name in names]


def unusual(domain: Domain) -> list[Condition]:
    """Without all of them, any case is the same ordinary one but for its seed."""
    return [
        Condition("gradients", lambda recipe: replace(recipe, grad_values=None)),
        Condition("sharp scale", _mild_scale, Role.NUMBERS),
        Condition("far sinks", _near_sinks, Role.NUMBERS),
        Condition("scale", lambda recipe: replace(recipe, scale=None)),
        *_of_keys(domain),
        Condition("width", functools.partial(_with_lists, domain, min)),
        Condition("varied picks", lambda r: replace(r, varied_picks=False), Role.CHANCE),
        Condition("empty sequences", _filled),
        Condition("many sequences", _few_sequences),
        Condition("unequal sequences", _equal),
        Condition("layout", _batched),
        LONG,
        Condition("queries", _as_many_queries),
        Condition("ragged", _whole_blocks_of_keys),
        Condition("ragged queries", _whole_blocks_of_queries),
    ]
