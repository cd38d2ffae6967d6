"""Rarer faults in how splits divide the keys, and in how their results are merged."""

import copy
import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from sparsecheck.properties.faults.arithmetic import beside_zero_keys
from sparsecheck.properties.faults.caches import (
    key_slots,
    merged,
    split_of_keys,
    split_parts,
)
from sparsecheck.properties.faults.model import HeadModel
from sparsecheck.properties.faults.registry import SPLITS, Fault, rare, variant
from sparsecheck.properties.faults.slips import KEY_TILES, Axis, power_above, regions

_SPLIT, _CACHED = ("splits",), ("keys in a cache",)
# Where split n starts, of `count` keys or slots.
Start = Callable[[Any, int, int], Any]
_STARTS: dict[str, Start] = {
    "n × count // splits": lambda n, count, splits: n * count // splits,
    "n × (count // splits)": lambda n, count, splits: n * (count // splits),
    "n × ⌈count / splits⌉": lambda n, count, splits: n * -(-count // splits),
    "⌈n × count / splits⌉": lambda n, count, splits: -(-n * count // splits),
    "n × (count // splits) + min(n, count % splits)": lambda n, count, splits: (
        n * (count // splits) + np.minimum(n, count % splits)
    ),
}
_UNBOUNDED: dict[str, Start] = {
    "0": lambda n, count, splits: 0 * n,
    "the last one's end": lambda n, count, splits: 0 * n + count,
}
Unit = Callable[[HeadModel], tuple[Any, int]]  # each key's own [Tq or 1, K], and their count


def _tiles(keys: int, at: HeadModel) -> tuple[Any, int]:
    return at.keys[None] // keys, -(-at.span.k_len // keys)


def _own_blocks(at: HeadModel) -> tuple[Any, int]:
    own = at.span.blocks(at.size)
    return (at.origin + at.keys[None]) // at.size - own.start, len(own)


_UNITS: dict[str, Unit] = {
    "slot": lambda at: key_slots(at)[:2],
    "key": partial(_tiles, 1),
    **{f"tile of {n} keys": partial(_tiles, n) for n in KEY_TILES},
    "block of the sequence": _own_blocks,
}
_MOVED_ENDS = {"takes in the next one's first": 1, "leaves out its last": -1}


@rare("out", "the splits' outs are added up, without weights", *_SPLIT)
def splits_summed(out: Any, at: HeadModel) -> Any:
    return split_parts(at)[0].sum(axis=0)


@rare("out", "the splits' natural LSEs are merged as if in base 2", *_SPLIT)
def splits_merged_in_base_two(out: Any, at: HeadModel) -> Any:
    outs, lses = split_parts(at)
    return merged(outs, lses * np.log(2))


@rare("out", "the merge does not rescale its sum when a later split's LSE is larger", *_SPLIT)
def merge_not_rescaled(out: Any, at: HeadModel) -> Any:
    outs, lses = split_parts(at)
    weights = np.nan_to_num(np.exp(lses - np.maximum.accumulate(lses)))
    total = np.nan_to_num(np.exp(lses - lses.max(axis=0))).sum(axis=0)
    return (weights * outs).sum(axis=0) / np.maximum(total, 1)


@rare("total", "the lanes that pad the splits to a power of two count with an LSE of 0", *_SPLIT)
def padded_splits_count(total: Any, at: HeadModel) -> Any:
    splits = at.case.layout.splits
    spare = power_above(splits) - splits
    return beside_zero_keys(spare, total, at)


@rare("copies", "the keys left over by the division into splits are lost", *_SPLIT)
def drops_remaining_keys(copies: Any, at: HeadModel) -> Any:
    return copies * (at.keys < at.span.k_len // key_slots(at)[2] * key_slots(at)[2])


def of_splits() -> Iterator[Fault]:
    for tile, start in itertools.product(KEY_TILES, _STARTS.values()):
        words = f"a split reads whole tiles of {tile} keys, and so some of the next one's"
        yield variant("splits-overlap", words, "copies", partial(_overlap, tile, start), _SPLIT)
        words = f"keys past a split's end count as zeros, up to a tile of {tile} keys"
        yield variant("tail-unmasked", words, "total", partial(_zero_keys, tile, start), _CACHED)
    starts, ends = (_STARTS | {words: start} for words, start in _UNBOUNDED.items())
    for noun, one, other in itertools.product(_UNITS, starts, ends):
        texts = {f"split n starts at {noun} {one}, and the one before it ends at {other}": 0}
        if one == other:
            texts |= {f"a split {how} {noun}": by for how, by in _MOVED_ENDS.items()}
        for words, by in texts.items():
            change = partial(_divided, _UNITS[noun], starts[one], ends[other], by)
            yield variant("split-bounds", words, "copies", change, _CACHED)
    for noun, (one, other) in itertools.product(_UNITS, itertools.permutations(_STARTS, 2)):
        words = f"split n starts at {noun} {one}, but is as long as if all started at {other}"
        end = partial(_end_of_a_share, _STARTS[one], _STARTS[other])
        change = partial(_divided, _UNITS[noun], _STARTS[one], end, 0)
        yield variant("split-bounds", words, "copies", change, _CACHED)
    words = "a split takes in the next one's first key"
    overlap = variant("split-bounds", words, "copies", _first_keys_twice, _CACHED)
    yield overlap._replace(follows_splits=True)
    words = "every split reads its keys from the sequence's start"
    restarted = variant("split-start-missing", words, "read_keys", _from_the_start, _CACHED)
    yield restarted._replace(follows_splits=True)
    words = "a sink is counted in every split that holds a key"
    sinks = variant("sink-in-every-split", words, "total", _more_sinks, ("sinks", *_CACHED))
    yield sinks._replace(follows_splits=True)
    for text, region in regions("key"):
        words, change = f"it leaves out {text} of each split", partial(_lost_in_splits, region)
        lost = variant("split-bounds", words, "copies", change, _CACHED)
        yield lost._replace(follows_splits=True)


def in_each_split(fault: Fault) -> Fault:
    """Every split runs a softmax with that fault, and they are merged rightly."""
    cause = fault.cause._replace(text=f"in each split, {fault.cause.text}")
    change = partial(_split_by_split, fault)
    return Fault(fault.name, SPLITS, "attended", cause, change, needs=_CACHED, follows_splits=True)


def _split_by_split(fault: Fault, whole: Any, at: HeadModel) -> Any:
    faulty, split_of = copy.copy(at), split_of_keys(at)
    faulty.fault = fault
    return attended_in_turn([(faulty, split_of == n) for n in range(at.case.layout.splits)])


def attended_in_turn(loops: list[tuple[HeadModel, Any]]) -> tuple[Any, Any]:
    """Out and LSE, if each model attends its flagged keys [Tq or 1, K] and they are merged."""
    outs, lses = [], []
    for model, is_own in loops:
        part = copy.copy(model)
        part.copies, part.visible = model.copies * is_own, model.visible & is_own
        part.logits = np.where(is_own, model.logits, np.float32(-np.inf))
        part.forward()
        outs.append(np.where(part.empty, 0, part.out))
        lses.append(np.where(part.empty, -np.inf, part.lse))
    return merged(np.stack(outs), np.stack(lses)), np.logaddexp.reduce(lses)


def _lost_in_splits(region: Callable[[Axis], Any], copies: Any, at: HeadModel) -> Any:
    for split in range(at.case.layout.splits):
        is_own = (split_of_keys(at) == split) & (copies > 0)
        so_far = is_own.cumsum(axis=1)
        copies = copies * ~(is_own & region(Axis(so_far - 1, so_far[:, -1:], at.problem)))
    return copies


def _first_keys_twice(copies: Any, at: HeadModel) -> Any:
    split = split_of_keys(at)
    return copies * (1 + (np.diff(split, prepend=split[:, :1]) != 0))


def _from_the_start(keys: Any, at: HeadModel) -> Any:
    split = split_of_keys(at)[0]
    return keys - (split == split[:, None]).argmax(axis=1)


def _more_sinks(total: Any, at: HeadModel) -> Any:
    assert at.problem.sinks is not None
    others = np.isfinite(split_parts(at)[1]).sum(axis=0).clip(1) - 1
    terms = np.exp(at.problem.sinks[at.heads, None, None] - at.largest)
    return total + np.where(others > 0, others * terms, 0)


def _shares(start: Start, at: HeadModel) -> tuple[Any, Any]:
    """[splits, 1] each: a split's first key, and how many it has."""
    splits, keys = at.case.layout.splits, at.span.k_len
    starts = start(np.arange(splits)[:, None], keys, splits).clip(max=keys)
    return starts, np.diff(starts, axis=0, append=keys)


def _overlap(tile: int, start: Start, copies: Any, at: HeadModel) -> Any:
    starts, counts = _shares(start, at)
    ends = starts - -counts // tile * tile
    return copies * ((starts <= at.keys) & (at.keys < ends)).sum(axis=0)


def _zero_keys(tile: int, start: Start, total: Any, at: HeadModel) -> Any:
    return beside_zero_keys((-_shares(start, at)[1] % tile).sum(), total, at)


def _divided(unit: Unit, start: Start, end: Start, by: int, copies: Any, at: HeadModel) -> Any:
    (place, count), splits = unit(at), at.case.layout.splits
    n = np.arange(splits)[:, None, None]
    is_own = (start(n, count, splits) <= place) & (place < end(n + 1, count, splits) + by)
    return copies * is_own.sum(axis=0)


def _end_of_a_share(start: Start, share: Start, n: Any, count: int, splits: int) -> Any:
    """Of split n - 1, which starts by one rule and is as long as another makes it."""
    return start(n - 1, count, splits) + share(n, count, splits) - share(n - 1, count, splits)
