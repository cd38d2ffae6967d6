"""Sequences and KV heads do not mix, so a large call can be judged on some of them."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from sparsecheck.spec.axes import Shapes
from sparsecheck.watching import cutting


class Part(NamedTuple):
    cut: Mapping[str, slice] = {}
    words: str = ""
    rows: int = 0  # this and `all_rows` count a token in one head
    all_rows: int = 0
    pairs: float = math.inf  # about so many, visible or not


def part_of(shapes: Shapes, given: Mapping[str, Any], most_pairs: float, turn: int) -> Part:
    """As many heads, and then sequences, as fit. The turns go through them all."""
    sizes, q_lens, k_lens = shapes
    count, kv_heads, group = len(q_lens), sizes["Hkv"], sizes["Hq"] // sizes["Hkv"]
    each = group * sum(q * k for q, k in zip(q_lens, k_lens, strict=True)) / count
    if each * count * kv_heads <= most_pairs:
        return Part(pairs=each * count * kv_heads)
    heads = _range(kv_heads, most_pairs / each, turn)
    # A sink's gradient sums over the sequences, and a cut needs tokens on both sides.
    may_part = "sinks" not in given and min(*q_lens, *k_lens) > 0
    fitting = most_pairs / each / len(heads) if may_part else count
    some = _range(count, fitting, turn // -(-kv_heads // len(heads)))
    cut, words = cutting.kv_heads(shapes, heads.start, heads.stop), []
    if len(some) < count:
        cut |= cutting.sequences(shapes, some.start, some.stop)
        words.append(_named("sequence", some))
    if len(heads) < kv_heads:
        words.append(_named("head", range(group * heads.start, group * heads.stop)))
    rows = group * len(heads) * sum(q_lens[some.start : some.stop])
    part = Part(cut, ", ".join(words), rows, sizes["Hq"] * sum(q_lens)) if words else Part()
    return part._replace(pairs=each * len(heads) * len(some))


def _range(count: int, fitting: float, turn: int) -> range:
    size = max(1, min(count, int(fitting)))
    start = turn % -(-count // size) * size
    return range(start, min(count, start + size))


def _named(noun: str, some: range) -> str:
    return f"{noun} {some[0]}" if len(some) == 1 else f"{noun}s {some[0]} to {some[-1]}"
