"""Strategies for the sequence lengths of a case."""

import functools

from hypothesis import strategies as st

from sparsecheck.properties.generate.conforming import Pair
from sparsecheck.properties.generate.sizes import MIN_BLOCKS, allowed_lengths, at_most
from sparsecheck.properties.generate.specialisations import Specialisation, least
from sparsecheck.properties.operators import HINTS
from sparsecheck.recipes.domain import FEW, Domain, override, relations_of
from sparsecheck.spec.arguments import LARGEST
from sparsecheck.spec.operators import OPERATORS

Lengths = list[Pair]
_MOST_SEQUENCES = (5,) * 6 + (8, LARGEST)  # the plan has the large counts


@st.composite
def lengths(
    draw: st.DrawFn,
    domain: Domain,
    specialisation: Specialisation,
    layout: str,
    block_size: int,
    wish: int,
    room: int,
    relations: tuple[str, ...],
    has_cache: bool,
) -> Lengths:
    """One sequence has `wish` blocks, if the `room` for blocks in all sequences allows."""
    if "length" in specialisation:
        return draw(_fixed_total(domain, specialisation, layout, block_size))
    domain = _with_queries(domain, relations)
    fewest = least("sequences", specialisation, domain)
    blocks = min(wish, max(MIN_BLOCKS, room // fewest))
    main = draw(_sequence(domain, block_size, blocks))

    counts = at_most(domain["sequences"], draw(st.sampled_from(_MOST_SEQUENCES)))
    if layout == "batched":
        counts = at_most(counts, max(draw(st.integers(1, 2)), room // blocks))
    count = specialisation.get("sequences") or draw(st.sampled_from(counts))
    if layout == "batched" and not has_cache:
        return [main] * count
    # Offset faults need a second sequence of two blocks, with or without room for it.
    left = max(draw(st.sampled_from((0, 2))), room - blocks)
    others = []
    for _ in range(count - 1):
        others.append(draw(_neighbour(domain, block_size, min(left, blocks + 1))))
        left -= -(-others[-1][1] // block_size)
    if layout == "batched" or OPERATORS[domain.op].is_cached:  # only the cached keys vary
        others = [with_queries_of(main, k_len, domain, has_cache) for _, k_len in others]
    others.insert(draw(st.integers(0, count - 1)), main)
    return others


def with_queries_of(main: Pair, k_len: int, domain: Domain, has_cache: bool) -> Pair:
    """Or else `main` itself, if the domain has no such sequence."""
    relation = [r for r in relations_of(*main, has_cache) if r in domain["queries"]][:1]
    fits = not set(relation).isdisjoint(relations_of(main[0], k_len, has_cache))
    return (main[0], k_len) if fits else main


@functools.lru_cache(maxsize=256)
def _with_queries(domain: Domain, relations: tuple[str, ...]) -> Domain:
    return domain if relations == domain["queries"] else override(domain, {"queries": relations})


@st.composite
def _sequence(
    draw: st.DrawFn, domain: Domain, block_size: int, blocks: int, longest: int | None = None
) -> tuple[int, int]:
    tail = draw(st.sampled_from((block_size, 1, max(1, block_size - 1), None, None)))
    wanted = (blocks - 1) * block_size + (tail or draw(st.integers(1, block_size)))
    k_len = at_most(allowed_lengths(domain, block_size), longest or wanted)[-1]
    relations = domain["queries"]
    relation = draw(st.sampled_from((relations[0], *relations)))
    if relation == "mixed":
        relation = draw(st.sampled_from(("same", "fewer", "one", "few")))
    if relation == "few":
        return min(k_len, draw(st.integers(1, FEW))), k_len
    if relation == "fewer" and (most := HINTS[domain.op].most_queries):
        return max(1, min(k_len - 1, draw(st.integers(1, most)))), k_len
    if relation == "fewer":
        gaps: tuple[int | None, ...] = block_size, 1, None, None
        if OPERATORS[domain.op].per_query_block:  # whole tiles of queries are an edge of their own
            gaps += (k_len % block_size or block_size,) * 2
        gap = draw(st.sampled_from(gaps)) or draw(st.integers(1, k_len))
        return max(1, k_len - gap), k_len
    if relation == "more":
        return k_len + draw(st.integers(1, longest or block_size + 1)), k_len
    return 1 if relation == "one" else k_len, k_len


@st.composite
def _neighbour(draw: st.DrawFn, domain: Domain, block_size: int, most: int) -> tuple[int, int]:
    """Up to `most` blocks, or a few tokens if there is no room for one."""
    kind = draw(st.sampled_from(("any", "any", "any", "one token", "empty")))
    if kind == "empty" and True in domain["empty_sequences"]:
        if OPERATORS[domain.op].is_cached:
            return 1, 0
        one_sided = {"fewer": (0, allowed_lengths(domain, block_size)[0]), "more": (3, 0)}
        allowed = [pair for name, pair in one_sided.items() if name in domain["queries"]]
        return draw(st.sampled_from([(0, 0), *allowed]))
    if kind == "one token" and allowed_lengths(domain, block_size)[0] == 1:
        return (2, 1) if domain["queries"] == ("more",) else (1, 1)
    if most < 1:
        return draw(_sequence(domain, block_size, 1, longest=draw(st.integers(2, 9))))
    return draw(_sequence(domain, block_size, draw(st.integers(1, most))))


@st.composite
def _fixed_total(
    draw: st.DrawFn, domain: Domain, specialisation: Specialisation, layout: str, block_size: int
) -> Lengths:
    """The kernel is compiled for one token count. Packed sequences can still divide it unevenly."""
    k_len, count = specialisation["length"], specialisation["sequences"]
    q_lens = {"same": k_len, "one": 1, "fewer": max(1, k_len // 2), "more": k_len + 5}
    q_lens |= {"few": min(k_len, FEW), "mixed": q_lens["fewer"]}
    q_lens["fewer"] = min(q_lens["fewer"], HINTS[domain.op].most_queries or k_len)
    pairs = [(q_lens[specialisation["queries"]], k_len)] * count
    if layout == "packed" and count > 1 and specialisation["queries"] == "same":
        allowed = set(allowed_lengths(domain, block_size))
        if True in domain["empty_sequences"]:
            allowed.add(0)
        moves = [move for move in range(k_len + 1) if {k_len - move, k_len + move} <= allowed]
        move = draw(st.sampled_from(moves))
        pairs[:2] = (k_len - move, k_len - move), (k_len + move, k_len + move)
        return list(draw(st.permutations(pairs)))
    return pairs
