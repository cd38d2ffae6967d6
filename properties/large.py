"""The large tier: a small case, copied along the batch until a 16- or 32-bit limit is passed.

The oracle judges one copy, and the others are compared with it on the device.
"""

from collections.abc import Iterator
from dataclasses import replace

from sparsecheck.properties.coverage import GRID_LIMIT, OFFSET_LIMIT
from sparsecheck.properties.signatures import plan_signatures
from sparsecheck.properties.sizes import EFFORT, allowed_lengths, at_most
from sparsecheck.properties.strategies import draw_recipes
from sparsecheck.spec.kernel import Claims
from sparsecheck.spec.recipe import Recipe


def large_recipes(claims: Claims) -> Iterator[Recipe]:
    domain, effort = claims.forward, EFFORT["cuda"]
    signature = plan_signatures(domain, effort, seed=0)[0]
    plainest = draw_recipes(claims, signature, effort, count=1, random_seed=0)[0]
    plainest = replace(plainest, picks=min(2, plainest.encoding.width), group=domain["group"][0])
    lengths = allowed_lengths(domain, plainest.block_size)

    def of_length(wish: int) -> Recipe:
        k_len = at_most(lengths, wish)[-1]
        q_len = 1 if plainest.q_lens[0] == 1 else k_len + plainest.q_lens[0] - plainest.k_lens[0]
        return replace(plainest, q_lens=(max(1, q_len),), k_lens=(k_len,))

    short = of_length(3)
    yield replace(short, copies=GRID_LIMIT // short.kv_heads + 2)
    long = of_length(1000)
    tokens = max(long.q_lens[0] * long.group, long.k_lens[0])
    yield replace(long, copies=OFFSET_LIMIT // (tokens * long.kv_heads * long.head_dim) + 2)
