"""Cases that fill a GPU. A race needs many programs in flight, and may strike one launch in ten."""

from dataclasses import replace

from sparsecheck.properties.generate.conforming import with_fitting_lengths
from sparsecheck.properties.generate.sizes import allowed_lengths, at_most
from sparsecheck.properties.generate.specialisations import Specialisation, with_usual_options
from sparsecheck.properties.operators import HINTS
from sparsecheck.recipes.domain import Domain
from sparsecheck.recipes.kernel import Capabilities
from sparsecheck.recipes.recipe import Recipe

STRESS_LAUNCHES = 100
CONFIRMING_LAUNCHES = {"cuda": 30, "cpu": 4}  # tell a wrong kernel from a flaky one
_LISTS = 4096  # (token, KV head) pairs: about 30 programs for each multiprocessor of an H100
_ROWS = 65536


def queries_over(k_len: int, plainest: Recipe, domain: Domain) -> int:
    """As many as keep the plainest case's relation to its keys."""
    q_len = plainest.q_lens[0]
    is_few = domain["queries"][0] in ("one", "few")
    return min(q_len, k_len) if is_few else max(1, k_len + q_len - plainest.k_lens[0])


def stress_recipe(
    capabilities: Capabilities, specialisation: Specialisation, plainest: Recipe
) -> Recipe:
    """The specialisation's plainest recipe, grown as far as the domain allows."""
    domain = (
        capabilities.backward
        if plainest.grad_values and capabilities.backward
        else capabilities.forward
    )

    def size(key: str, wish: int) -> int:
        return int(specialisation.get(key) or at_most(domain[key], wish)[-1])

    picks = 4 * plainest.block_size // plainest.grain
    group, kv_heads, width = size("group", 16), size("kv_heads", 2), size("width", picks)
    has_few = HINTS[plainest.op].most_queries and "fewer" in domain["queries"]
    is_decode = plainest.q_lens[0] == 1 and not has_few
    sequences = size("sequences", _LISTS if is_decode else 2)
    tokens = min(_LISTS, _ROWS // group) // (kv_heads * sequences)
    tokens = (
        0 if plainest.operator.has_ranges else int(tokens * min(1, HINTS[plainest.op].keys_each))
    )
    k_len = at_most(allowed_lengths(domain, plainest.block_size), max(512, tokens))[-1]
    q_len = 1 if is_decode else queries_over(k_len, plainest, domain)
    grown = replace(
        with_usual_options(plainest, domain, specialisation),
        group=group,
        kv_heads=kv_heads,
        q_lens=(q_len,) * sequences,
        k_lens=(k_len,) * sequences,
        picks=min(width, picks),
        encoding=replace(plainest.encoding, width=width),
    )
    if grown.has_cache:  # one token has too few programs without its splits
        width = size("width", 16)
        grown = replace(grown.stored(width=width, splits=size("splits", 32)), picks=width)
    grown = with_fitting_lengths(grown, domain)
    return plainest if capabilities.violations(grown) else grown
