"""What a pass owes: each named value, each range's bounds, each count's octaves, and all pairs."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from sparsecheck.properties.planning.points import (
    FULL_LISTS,
    TILE,
    extremes_of,
    keys_of,
    longest_in,
    point_of,
    values_of,
)
from sparsecheck.recipes.domain import KNOB, Domain
from sparsecheck.recipes.features import GRADIENTS, conflicts_in, is_on
from sparsecheck.recipes.key import Key, format_options
from sparsecheck.recipes.keys import CASE_KEYS
from sparsecheck.recipes.operator_domains import varies
from sparsecheck.recipes.recipe import Recipe
from sparsecheck.spec.features import FEATURES
from sparsecheck.spec.operators import OPERATORS
from sparsecheck.spec.styles import tells_styles_apart

Shown = dict[str, set[Any]]
_RANGE = 6  # evenly spaced sizes that make a range; fewer count as named
_SHORTEST_OCTAVE = 128  # of keys. Every other case lies below it
_SPLIT_FROM = 512  # keys
_SEVERAL_TILES = 192  # keys
_PATHS = "layout", "cache"  # each has its own arithmetic of offsets
# At the greatest lengths these are left off: they hide far keys, or grow with Tq × Tk.
_COSTLY_OR_HIDING = "chunk", "query_offset", "bias", "tree", "key_mask", "mask_mod", "score_mod"
_GROUPED = range(2, 33)  # query heads for each KV head
_OF_LISTS = "pad", "holes", "order", "duplicates"


class Trait(NamedTuple):
    key: str
    values: tuple[Any, ...]  # any one will do, and the first is preferred

    def __str__(self) -> str:
        if self.key in (FULL_LISTS, GRADIENTS):
            return self.key if self.values[0] else f"no {self.key}"
        return f"{self.key}={format_options(self.values[:1])}"


class Goal(NamedTuple):
    """Traits that one judged case must have together."""

    traits: tuple[Trait, ...]
    setting: tuple[Trait, ...] = ()  # more of them, which only make the first show

    def __str__(self) -> str:
        return " with ".join(map(str, self.traits))

    @property
    def everything(self) -> tuple[Trait, ...]:
        return self.traits + self.setting

    def is_met_by(self, shown: Shown) -> bool:
        return all(not shown[key].isdisjoint(values) for key, values in self.everything)


def goals_of(domain: Domain, gradients: bool) -> list[Goal]:
    """The costly and the rare come first, since the others fit in beside them."""
    keys = [key for key in keys_of(domain) if gradients or key != "grad_values"]
    keys = [key for key in keys if varies(domain.op, key)]
    pairs = itertools.combinations(_features(domain, gradients), 2)
    goals = [*_reaching(domain), *_over_steps(domain)]
    goals += [Goal((trait,)) for key in keys for trait in _own_traits(domain, key, gradients)]
    goals += [Goal((one, other)) for one, other in pairs if one.key != other.key]
    dtypes = [Trait("dtype", (dtype,)) for dtype in domain["dtype"]]
    for family in _families(domain, keys):
        setting = _inexact_scale(domain) if family == Trait("values", ("sharp",)) else ()
        if family.key == "values" and domain["softcap"][0] == "none" != domain["softcap"][-1]:
            setting += (Trait("softcap", ("none",)),)  # a cap would flatten the family's logits
        goals += [Goal((family, dtype), setting) for dtype in dtypes]
    goals += [*_saturating(domain), *_really_split(domain, gradients), *_beside_new_keys(domain)]
    goals += [*_across_tiles(domain), *_on_own_paths(domain), *_in_long_rows(domain)]
    goals += _behind_windows(domain)
    if True in domain["variable_blocks"]:  # a block may be several of the kernel's tiles
        sizes = _own_traits(domain, "block_size", gradients)
        goals += [Goal((Trait("variable_blocks", (True,)), size)) for size in sizes]
    return [goal for goal in dict.fromkeys(goals) if _has_meaning(goal)]


def _has_meaning(goal: Goal) -> bool:
    return not any(conflicts_in({trait.key: trait.values[0] for trait in goal.traits}))


def _really_split(domain: Domain, gradients: bool) -> Iterator[Goal]:
    """A split takes whole tiles, so in a short row the first would have all keys."""
    splits = [size for size in domain["splits"] if size > 1] if domain.has("splits") else []
    lengths = [size for size in domain["length"] if size >= _SEVERAL_TILES]
    if splits and lengths:
        split = Trait("splits", tuple(splits)), Trait("length", tuple(lengths))
        features = (trait for trait in _features(domain, gradients) if trait.key in FEATURES)
        yield from (Goal((trait,), split) for trait in features if is_on(trait.values[0]))


def _beside_new_keys(domain: Domain) -> Iterator[Goal]:
    """A store that overruns shows only on a page with room, whose dead places hold no zeros."""
    setting = {
        "page_size": [size for size in domain["page_size"] if size > 1],
        "dead_memory": [dead for dead in domain["dead_memory"] if dead != "plain"],
        "ragged": [True],
    }
    return _together(domain, setting, append=[True], cache=["paged"])


def _where_allowed(domain: Domain, **wishes: Sequence[Any]) -> tuple[Trait, ...]:
    """Each key with those of its wished values that the domain has, if it has any."""
    kept = {key: [v for v in wishes[key] if v in domain[key]] for key in wishes if domain.has(key)}
    return tuple(Trait(key, tuple(values)) for key, values in kept.items() if values)


def _together(domain: Domain, setting: dict[str, Any], **traits: Sequence[Any]) -> Iterator[Goal]:
    """Nothing unless the domain has all the traits. Of the setting it takes what the domain has."""
    if len(allowed := _where_allowed(domain, **traits)) == len(traits):
        yield Goal(allowed, _where_allowed(domain, **setting))


def _across_tiles(domain: Domain) -> Iterator[Goal]:
    """Tiles of queries that lie wholly off the diagonal, hold one token, or end inside a group."""
    if not OPERATORS[domain.op].attends:
        return
    lengths = range(TILE + 1, 2 * TILE)
    plain: dict[str, Any] = {"window": ["none"], "chunk": ["none"], "causal": [True]}
    for queries in ("fewer", "more"):
        yield from _together(domain, plain, queries=[queries], length=lengths)
    # Under a low LSE, a padded key's weight overflows in the backward.
    yield from _together(domain, plain, values=["negative"], queries=["more"], length=lengths)
    pasts = plain | {"layout": ["packed"], "sequences": range(11, 17), "empty_sequences": [False]}
    yield from _together(domain, pasts, group=[7], queries=["fewer"], length=lengths)
    biased = {"queries": ["same"], "bias": ["normal"]}
    yield from _together(domain, biased, kv_heads=[1], group=_GROUPED, length=[TILE + 1])


def _on_own_paths(domain: Domain) -> Iterator[Goal]:
    """The largest head often has a kernel to itself, and so does a batch that only decodes."""
    if "head_dim" in keys_of(domain):
        yield from _together(domain, {}, head_dim=domain["head_dim"][-1:], strided=[True])
    plain = {"window": ["none"], "empty_sequences": [False], "sequences": range(3, 9)}
    yield from _together(domain, plain, queries=["one"], splits=range(2, 33), group=_GROUPED)


def _in_long_rows(domain: Domain) -> Iterator[Goal]:
    """A mask hides several tiles before the first key, or near-equal scores overfill a buffer."""
    plain: dict[str, Any] = {"queries": ["same"], "window": ["none"], "chunk": ["none"]}
    yield from _together(domain, plain, bias=["sliding"], length=range(4 * TILE + 1, 8 * TILE))
    plain = {"window": ["none"], "dtype": ["float32"], "top_k": range(64, 2049)}
    yield from _together(domain, plain, scores=["near-equal"], length=domain["length"][-1:])


def _saturating(domain: Domain) -> Iterator[Goal]:
    """A cap does little to logits far inside it, and leaves nothing of those far outside."""
    caps = _sizes(domain, "softcap")[-1:] or [cap for cap in domain["softcap"] if cap != "none"]
    for cap, family in itertools.product(caps, ("peaked", "sharp", "negative")):
        if family in domain["values"]:
            yield Goal((Trait("softcap", (cap,)), Trait("values", (family,))))
    # Under the least cap, the exponentials of which a tanh may be made overflow.
    for family in ("rising", "bottomless"):
        yield from _together(domain, {}, softcap=_sizes(domain, "softcap")[:1], values=[family])


def _behind_windows(domain: Domain) -> Iterator[Goal]:
    """A window hides a row's first tile. If its maximum then counts as 0, low logits vanish."""
    plain: dict[str, Any] = dict.fromkeys(("softcap", "sinks", "chunk"), ("none",))
    plain |= {"queries": ["same"], "group": [1], "length": range(TILE + 1, 2 * TILE)}
    # Just past a multiple of 16, the windows of a tile's queries may all begin in one tile.
    windows = [size for size in _sizes(domain, "window") if size <= TILE // 2]
    windows.sort(key=lambda size: (size % 16 != 1, size))
    yield from _together(domain, plain, window=windows[-1:], values=["very-negative"])
    # The oldest key ends a tile of any size, so a loop that starts one key late skips it.
    plain = dict.fromkeys(("softcap", "sinks", "chunk"), ("none",))
    plain |= {"values": ["normal"], "causal": [True]}
    for size in windows[-1:]:
        yield from _together(domain, plain, window=[size], queries=["one"], length=[size + 127])


def _over_steps(domain: Domain) -> Iterator[Goal]:
    """A lazy maximum overflows only where a row has several tiles, and all rows the same ones."""
    plain: dict[str, Any] = dict.fromkeys(("softcap", "sinks", "chunk", "window"), ("none",))
    plain |= {"length": range(2 * TILE + 1, 3 * TILE + 1), "queries": ["same"]}
    plain |= {"width": range(3, 9), "pattern": ["earliest"]}
    for family in ("stepped", "v-large", "spikes"):  # so do a sum of V and a later spike
        yield from _together(domain, plain, values=[family], dtype=["float16"])


def inference_goals(domain: Domain) -> list[Goal]:
    """A kernel may take another path where no input requires a gradient."""
    without = Trait(GRADIENTS, (False,))
    return [Goal((without,)), *(Goal((trait, without)) for trait in _features(domain, False))]


def wishes_of(domain: Domain, gradients: bool) -> list[Goal]:
    """Not owed, but met wherever a case leaves room."""
    keys, features = keys_of(domain), _features(domain, gradients)
    wishes = [Goal((family, trait)) for family in _families(domain, keys) for trait in features]
    for key in (key for key in keys if _key(key).kind == "size"):
        wishes += [Goal((Trait(key, octave[::-1]),)) for octave in _octaves(_sizes(domain, key))]
    return wishes


def shown_by(recipe: Recipe, domain: Domain) -> Shown:
    """The values that a case really puts to the test."""
    point, shown = point_of(recipe, domain), defaultdict(set)
    has_spare_slots = recipe.varied_picks and recipe.picks >= min(2, domain["width"][-1])
    for key, value in point.items():
        is_plain = key in CASE_KEYS and value == domain[key][0] and key not in ("pad", "page_size")
        is_idle = key in _OF_LISTS and recipe.operator.selects != "all" and not has_spare_slots
        is_idle &= "sparse" in domain["selection"] and not (key == "order" and recipe.picks > 1)
        if is_plain or (recipe.heeds(key) and not is_idle):
            shown[key].add(value)
    return shown


def hiding_traits(recipe: Recipe, domain: Domain) -> set[Trait]:
    """A case with these counts only for the goals that name them."""
    point = point_of(recipe, domain)
    hiding = {key for key, value in point.items() if value in extremes_of(domain, key)}
    is_its_longest = point["selection"] == "full" and point["width"] == 1
    if is_trivial(point["length"], recipe.block_size, domain) and not is_its_longest:
        hiding.add("length")
    return {Trait(key, (point[key],)) for key in hiding}


def is_trivial(length: int, block_size: int, domain: Domain) -> bool:
    """With one block, most of a kernel is idle."""
    return length <= block_size < longest_in(domain)


def _key(name: str) -> Key:
    return Key(name, "", ()) if name.startswith(KNOB) else CASE_KEYS[name]


def _named(domain: Domain, key: str, gradients: bool) -> list[Any]:
    named = (v for v in values_of(domain, key) if not (_key(key).has_sizes and type(v) is int))
    return [value for value in named if gradients or (key, value) != ("strided", "grad")]


def _sizes(domain: Domain, key: str) -> list[int]:
    return [v for v in values_of(domain, key) if _key(key).has_sizes and type(v) is int]


def _is_power(size: int) -> bool:
    return size & (size - 1) == 0


def _octaves(sizes: Sequence[int]) -> list[tuple[int, ...]]:
    """Those just past each power of two, up to the next."""
    return [tuple(run) for _, run in itertools.groupby(sizes, lambda n: (n - 1).bit_length())]


def _from_usual(key: str, sizes: Sequence[int]) -> tuple[int, ...]:
    usual = _key(key).usual or 1
    return tuple(sorted(sizes, key=lambda size: (size < usual, abs(size - usual))))


def _landmarks(key: str, sizes: Sequence[int]) -> list[tuple[int, ...]]:
    """Each named size, and of each range its bounds and a size that is no power of two."""
    inside: set[int] = set()
    for _, run in itertools.groupby(itertools.pairwise(sizes), lambda pair: pair[1] - pair[0]):
        if len(later := [size for _, size in run]) >= _RANGE - 1:
            inside.update(later[:-1])
    marks: list[tuple[int, ...]] = [(size,) for size in reversed(sizes) if size not in inside]
    odd = _from_usual(key, [size for size in inside if not _is_power(size)])
    return [*marks, odd] if odd else marks


def _own_traits(domain: Domain, key: str, gradients: bool) -> Iterator[Trait]:
    yield from (Trait(key, (value,)) for value in _named(domain, key, gradients))
    if key not in ("length", "width") and (sizes := _sizes(domain, key)):
        yield from (Trait(key, mark) for mark in _landmarks(key, sizes))
        if _key(key).kind == "count":
            yield from (Trait(key, octave) for octave in reversed(_octaves(sizes)))


def _reaching(domain: Domain) -> Iterator[Goal]:
    """Lengths with blocks selected at their far end, and lists with every slot in use."""
    keys, widths, longest = keys_of(domain), domain["width"], longest_in(domain)
    pattern = ("nsa",) * (widths[-1] > 2) + ("local", "random", "shared", "nsa", "earliest")
    plain = {"queries": "same", "window": "none", "values": "normal", "reused": False}
    plain |= {"empty_rows": False} | {key: CASE_KEYS[key].default[0] for key in _COSTLY_OR_HIDING}
    setting = [Trait(k, (v,)) for k, v in plain.items() if k in keys and v in domain[k]]
    setting.append(Trait("pattern", (next(p for p in pattern if p in domain["pattern"]),)))
    if "sparse" in domain["selection"]:
        setting.append(Trait("width", _from_usual("width", [w for w in widths if w > 2] or widths)))

    far_end, sizes = Trait("length", (longest,)), values_of(domain, "block_size")
    full = Trait(FULL_LISTS, (True,)), *(Trait(k, domain[k][:1]) for k in ("empty_rows", "reused"))
    operator = OPERATORS[domain.op]
    selects = operator.selects != "all" and not (
        operator.is_general and domain["blocks"] == ("none",)
    )
    if selects and operator.is_general:
        full = *full, Trait("blocks", tuple(kind for kind in domain["blocks"] if kind != "none"))
    if (
        selects
        and not operator.is_general
        and not operator.by_token
        and "sparse" in domain["selection"]
    ):
        # Block ids grow largest in the first, and a row's sums longest in the second.
        yield Goal((far_end, Trait("block_size", (sizes[0],))), tuple(setting))
        widest = Trait("block_size", (sizes[-1],)), Trait("width", (widths[-1],))
        causal = Trait("causal", domain["causal"])  # by preference, for half the work
        yield Goal((far_end, *widest), (*(t for t in setting if t.key != "width"), full[0], causal))
    for key in (key for key in _PATHS if key in keys and len(domain[key]) > 1):
        yield from (Goal((far_end, Trait(key, (value,))), tuple(setting)) for value in domain[key])
    lengths = [length for length in domain["length"] if length <= longest]
    if True not in domain["ragged"]:
        lengths = [length for length in lengths if length % sizes[0] == 0] or [longest]
    marks: list[tuple[int, ...]] = [
        (longest,),
        *(mark for mark in _landmarks("length", lengths) if len(mark) == 1),
    ]
    marks += [octave for octave in reversed(_octaves(lengths)) if octave[0] > _SHORTEST_OCTAVE]
    for mark in marks:
        yield Goal((Trait("length", mark),), tuple(setting) if mark[0] > _SHORTEST_OCTAVE else ())

    # Long rows are rescaled often, and split: an empty part must lose to any logit.
    split = [length for length in lengths if length > _SPLIT_FROM][:1] or [longest]
    others = tuple(trait for trait in setting if trait.key != "values")
    for family in ("sharp", "bottomless"):
        if "values" in keys and family in domain["values"]:
            yield Goal((Trait("length", tuple(split)), Trait("values", (family,))), others)

    if not selects:
        return
    for mark in (*_landmarks("width", widths), *reversed(_octaves(widths))):
        yield Goal((Trait("width", mark),), full)


def _features(domain: Domain, gradients: bool) -> list[Trait]:
    """The values of each key that picks a path. Sizes count as two kinds."""
    features = []
    for key in keys_of(domain):
        named = [v for v in _named(domain, key, gradients) if v not in extremes_of(domain, key)]
        kinds: list[tuple[Any, ...]] = [(value,) for value in named]
        sizes = _sizes(domain, key)
        if _key(key).paired and named:
            kinds.append(_from_usual(key, sizes))
        elif _key(key).paired:
            is_plain = (lambda size: size == 1) if sizes[0] == 1 else _is_power
            kinds = [_from_usual(key, [n for n in sizes if is_plain(n) == is_]) for is_ in (1, 0)]
        kinds = [kind for kind in kinds if kind]
        if len(kinds) > 1 and _key(key).kind != "family":
            features += [Trait(key, kind) for kind in kinds]
    return features


def _inexact_scale(domain: Domain) -> tuple[Trait, ...]:
    """Under a power of two, a forward and a backward that fold it in differently still agree."""
    if "positive" in domain["scale"] and varies(domain.op, "scale"):
        return (Trait("scale", ("positive",)),)
    sizes = [size for size in domain["head_dim"] if tells_styles_apart(size**-0.5)]
    is_free = sizes and "head_dim" in keys_of(domain)
    return (Trait("head_dim", _from_usual("head_dim", sizes)),) if is_free else ()


def _families(domain: Domain, keys: list[str]) -> list[Trait]:
    """Their values shape numbers, whose range depends on the dtype."""
    return [
        Trait(key, (value,))
        for key in keys
        for value in domain[key]
        if (_key(key).kind == "family" and key != "pattern") or value in extremes_of(domain, key)
    ]
