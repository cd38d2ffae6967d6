"""Large cases: those that pass a 16- or 32-bit limit, and one of a real context's length."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from sparsecheck.properties.coverage import GRID_LIMIT, OFFSET_LIMIT
from sparsecheck.properties.generate.conforming import with_fitting_lengths
from sparsecheck.properties.generate.races import queries_over
from sparsecheck.properties.generate.sizes import EFFORT, allowed_lengths, at_most
from sparsecheck.properties.generate.specialisations import (
    nearest,
    options_of,
    plan_specialisations,
    with_usual_options,
)
from sparsecheck.properties.generate.strategies import draw_recipes
from sparsecheck.recipes.build import bytes_to_judge
from sparsecheck.recipes.domain import FEW, Domain, override
from sparsecheck.recipes.encoding import Encoding
from sparsecheck.recipes.kernel import Capabilities
from sparsecheck.recipes.keys import KEYS
from sparsecheck.recipes.recipe import Recipe
from sparsecheck.spec.memory import memory_shortfall
from sparsecheck.spec.operators import OPERATORS

_USUAL_LENGTH = KEYS["length"].default[-1]
_NEVER_SAMPLED = "sinks", "bias", "grad_lse", "append"
_PLANNED_BY_PAIR = "score_mod", "mask_mod", "tree", "key_mask", "variable_blocks"  # on the host
_LONGEST = 65_536
_LONG_LENGTHS = *KEYS["length"].default, *(_LONGEST >> halvings for halvings in (3, 2, 1, 0))
_REAL_PAIRS, _REAL_VALUES = 2**32, 2**28


def is_large_case(recipe: Recipe) -> bool:
    """A case that shrinking has brought down to a usual length no longer is."""
    is_long = recipe.grad_tokens is not None and max(recipe.k_lens) > _USUAL_LENGTH
    return recipe.copies > 1 or is_long


def large_recipes(capabilities: Capabilities) -> Iterator[Recipe]:
    """A small case, copied along the batch. The oracle judges one copy, and the device the rest."""
    domain, effort = capabilities.forward, EFFORT["cuda"]
    if (
        OPERATORS[domain.op].has_ranges or domain.op == "dsa"
    ):  # copies would lie along both of its axes
        return
    specialisation = plan_specialisations(domain, effort, seed=0)[0]
    plainest = draw_recipes(capabilities, specialisation, effort, count=1, random_seed=0)[0]
    plainest = replace(plainest, picks=min(2, plainest.encoding.width), group=domain["group"][0])
    plainest = with_usual_options(plainest, domain, specialisation)
    if plainest.option("sinks"):  # their gradient is a sum over the copies
        plainest = replace(plainest, grad_values=None)
    lengths = allowed_lengths(domain, plainest.block_size)

    def of_length(wish: int) -> Recipe:
        k_len = at_most(lengths, wish)[-1]
        q_len = 1 if plainest.q_lens[0] == 1 else queries_over(k_len, plainest, domain)
        return with_fitting_lengths(replace(plainest, q_lens=(q_len,), k_lens=(k_len,)), domain)

    short = of_length(3)
    yield replace(short, copies=GRID_LIMIT // short.kv_heads + 2)
    long = of_length(1000)
    tokens = max(long.q_lens[0] * long.group, long.k_lens[0])
    channels = long.head_dim if long.operator.has_logits else long.value_dim
    yield replace(long, copies=OFFSET_LIMIT // (tokens * long.kv_heads * channels) + 2)


def long_context_recipe() -> Recipe:
    """NSA at the size it is trained at. About one token of each block has a dO."""
    return Recipe(
        dtype="bfloat16",
        head_dim=128,
        value_dim=128,
        group=16,
        kv_heads=4,
        block_size=64,
        q_lens=(_LONGEST,),
        k_lens=(_LONGEST,),
        pattern="nsa",
        picks=16,
        grad_values="normal",
        grad_tokens=1024,
        encoding=Encoding(width=16),
    )


def long_context_within(capabilities: Capabilities) -> Recipe | None:
    """As near to that as the domain and the memory allow. None if it would not be long."""

    def fits(recipe: Recipe) -> bool:
        return not memory_shortfall("the case", bytes_to_judge(recipe))

    return _longest(capabilities, long_context_recipe(), fits, _NEVER_SAMPLED)


def real_size_within(capabilities: Capabilities) -> Recipe | None:
    """One KV head of that, with a dO for every token, and as long as a GPU judges in seconds."""

    def fits(recipe: Recipe) -> bool:
        rows, keys = sum(recipe.q_lens) * recipe.kv_heads * recipe.group, recipe.k_lens[0]
        seen = keys if recipe.operator.selects == "all" else min(keys, recipe.picks * recipe.grain)
        channels = recipe.head_dim + recipe.value_dim
        return rows * seen <= _REAL_PAIRS and rows * channels <= _REAL_VALUES

    wish = replace(long_context_recipe(), kv_heads=1, grad_tokens=_LONGEST)
    forward, backward = (
        override(domain, {"length": _LONG_LENGTHS}) if domain and domain.is_open_ended else domain
        for domain in (capabilities.forward, capabilities.backward)
    )
    assert forward is not None
    widened = replace(capabilities, forward=forward, backward=backward)
    return _longest(widened, wish, fits, (*_NEVER_SAMPLED, *_PLANNED_BY_PAIR))


def _longest(
    capabilities: Capabilities, wish: Recipe, fits: Callable[[Recipe], bool], without: Iterable[str]
) -> Recipe | None:
    """None too if every case of the domain has one of the features that it must be `without`."""
    forward, effort = capabilities.forward, EFFORT["cuda"]
    has_one = any(forward[key][0] != KEYS[key].default[0] for key in without)
    if has_one or not OPERATORS[forward.op].attends:
        return None
    for domain in filter(None, (capabilities.backward, capabilities.forward)):
        its_capabilities = Capabilities(
            domain, domain if domain is capabilities.backward else None, capabilities.conventions
        )
        specialisation = plan_specialisations(domain, effort, seed=0)[0]
        plainest = draw_recipes(its_capabilities, specialisation, effort, count=1, random_seed=0)[0]
        length = wish.k_lens[0]
        while length > _USUAL_LENGTH:
            recipe = with_fitting_lengths(_grown(plainest, wish, domain, length), domain)
            is_long = recipe.k_lens[0] > _USUAL_LENGTH
            if is_long and fits(recipe) and not capabilities.violations(recipe):
                return recipe
            length //= 2
    return None


def _grown(plainest: Recipe, wish: Recipe, domain: Domain, length: int) -> Recipe:
    keys = "dtype", "block_size", "head_dim", "group", "kv_heads", "pattern"
    sizes = {key: nearest(options_of(domain, key), getattr(wish, key)) for key in keys}
    value_dims = [sizes["head_dim"] if dim == "same" else dim for dim in domain["value_dim"]]
    width, sequences = nearest(domain["width"], wish.picks), domain["sequences"][0]
    k_len = at_most(allowed_lengths(domain, sizes["block_size"]), length)[-1]
    q_lens = {"same": k_len, "fewer": k_len - 1, "one": 1, "more": k_len + 1}
    q_lens |= {"few": FEW, "mixed": k_len - 1}
    return replace(
        with_usual_options(plainest, domain, {}),
        **sizes,
        value_dim=nearest(sorted(value_dims), wish.value_dim),
        q_lens=(q_lens[domain["queries"][0]],) * sequences,
        k_lens=(k_len,) * sequences,
        picks=width,
        encoding=replace(plainest.encoding, width=width),
        grad_tokens=wish.grad_tokens,
    )
