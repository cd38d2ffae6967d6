"""All that the host works out for one KV head of one sequence, before any arithmetic."""

from typing import NamedTuple

import numpy as np

from sparsecheck.oracle.tiling import Batch, Room, batches_of
from sparsecheck.oracle.visibility import key_ranges
from sparsecheck.spec.arrays import Integers
from sparsecheck.spec.attention import Attention
from sparsecheck.spec.sample import Sample
from sparsecheck.spec.span import Span


class HeadPlan(NamedTuple):
    """Tokens are counted among `queries`. Each slice names heads of the GQA group."""

    span: Span
    kv_head: int
    queries: Integers  # the judged ones, from the sequence's start
    most_seen: Integers  # [queries], the keys that any one of their rows sees
    readers: Integers  # [Tk], the rows that see each key
    batches: list[tuple[slice, Batch]]
    empty: list[tuple[slice, Integers]]  # tokens that see no key


def plan_head(
    problem: Attention, sample: Sample | None, room: Room, span: Span, kv_head: int
) -> HeadPlan:
    wanted = sample.queries[span.queries, kv_head] if sample else slice(None)
    every = [ranges.of(wanted) for ranges in key_ranges(problem, span, kv_head)]
    seen = [ranges.keys_seen() for ranges in every]
    return HeadPlan(
        *(span, kv_head, np.arange(span.q_len)[wanted]),
        most_seen=np.maximum.reduce(seen),
        readers=np.add.reduce([ranges.readers(span.k_len) for ranges in every]),
        batches=[(ranges.heads, batch) for ranges in every for batch in batches_of(ranges, room)],
        empty=[(r.heads, np.flatnonzero(n == 0)) for r, n in zip(every, seen, strict=True)],
    )


def place_of(
    problem: Attention, sample: Sample | None, name: str, span: Span, kv_head: int
) -> tuple[slice, slice]:
    """Where one KV head of one sequence lies in a tensor of the truth."""
    tokens, heads = (span.keys, 1) if name == "dk" else (span.queries, problem.group)
    if sample:
        flags = sample.flags(name)
        start = np.count_nonzero(flags[:, :kv_head]) + flags[: tokens.start, kv_head].sum()
        tokens, kv_head = slice(start, start + flags[tokens, kv_head].sum()), 0
    return tokens, slice(kv_head * heads, (kv_head + 1) * heads)
