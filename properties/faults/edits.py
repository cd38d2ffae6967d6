"""The ways in which a whole tensor is indexed wrongly or cut short."""

import math
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from sparsecheck.properties.faults.slips import Axis, index_slips, regions
from sparsecheck.spec.arrays import Flags, Integers
from sparsecheck.spec.problem import Problem, Ranged
from sparsecheck.spec.span import Lengths

Edit = Callable[[Any, Problem, Lengths], Any]  # of a tensor, given the lengths of its rows
TOKEN, KEY, HEAD, CHANNEL, SEQUENCE = "token", "key", "head", "channel", "sequence"
_RUNS = {TOKEN: (SEQUENCE,), KEY: (SEQUENCE, "block")}  # whose first row may be found rightly
_OF_TOKENS = re.compile("block|a tile of")  # slips that no other axis has
_ROPE_STARTS: dict[str, Callable[[Problem], int]] = {
    "channel 0": lambda problem: 0,
    "channel D - Dv": lambda problem: problem.head_dim - problem.value_dim,
    "channel Dv - 1": lambda problem: problem.value_dim - 1,
}
# A row's and a head's, of a tensor's rows, heads and elements for each head.
Strides = Callable[[int, int, int, Problem], tuple[int, int]]
_STRIDES: dict[str, Strides] = {
    "a row's stride lacks the count of heads": lambda t, h, c, problem: (c, c),
    "a row's stride counts KV heads": lambda t, h, c, problem: (problem.kv_heads * c, c),
    "a row's stride counts one group of heads": lambda t, h, c, problem: (problem.group * c, c),
    "a row's index stands for that of a (row, head)": lambda t, h, c, problem: (c, 0),
    "the heads are taken to come before the rows": lambda t, h, c, problem: (c, t * c),
    "a head's stride is D": lambda t, h, c, problem: (h * problem.head_dim, problem.head_dim),
    "a head's stride is Dv": lambda t, h, c, problem: (h * problem.value_dim, problem.value_dim),
    "a row's stride has D for its channels": lambda t, h, c, problem: (h * problem.head_dim, c),
    "a row's stride has Dv for its channels": lambda t, h, c, problem: (h * problem.value_dim, c),
    "a row's stride counts query heads": lambda t, h, c, problem: (problem.heads * c, c),
    "a head's stride is a row's": lambda t, h, c, problem: (h * c, h * c),
    "a row's and a head's strides are swapped": lambda t, h, c, problem: (c, h * c),
    "a row's stride is 1": lambda t, h, c, problem: (1, c),
    "a head's stride is 1": lambda t, h, c, problem: (h, 1),
    "a head's stride is one too short": lambda t, h, c, problem: (h * (c - 1), c - 1),
}
# A sequence and a head, of the number sequence × heads + head and the counts of both.
Decode = Callable[[Any, int, int], tuple[Any, Any]]
_DECODINGS: dict[str, Decode] = {
    "the sequence is taken as n % sequences": lambda n, b, h: (n % b, n % h),
    "the head is taken as n // sequences": lambda n, b, h: (n // h, n // b),
    "the sequence is taken to vary faster than the head": lambda n, b, h: (n % b, n // b),
    "the sequence's and the head's are swapped": lambda n, b, h: (n % h, n // h),
    "the sequence is taken as n // sequences": lambda n, b, h: (n // b, n % h),
    "the head is taken as n % sequences": lambda n, b, h: (n // h, n % b),
    "that of the first sequence's first head stands for all": lambda n, b, h: (0 * n, 0 * n),
}


def edits(axes: tuple[str, ...], holds_values: bool) -> Iterator[tuple[str, str, Edit]]:
    """The end of an id, words, and the edit."""
    for text, strides in _STRIDES.items() if HEAD in axes[1:2] else ():
        yield "strides", text, partial(_restrided, strides)
        for run in _RUNS.get(axes[0], ()):
            yield "strides", f"within a {run} {text}", partial(_restrided, strides, run=run)
    if HEAD in axes[1:2]:
        yield "strides", f"the first {axes[0]}'s first head stands for all", _first_vector
        for text, decode in _DECODINGS.items():
            yield "head-index", f"of a program's number, {text}", partial(_decoded, decode)
    if len(axes) > 2:
        text = f"the {axes[-1]}s are taken to come before the rows"
        yield "strides", text, partial(_axis_first, len(axes) - 1, True)
        text = f"the {axes[-1]}s are stored before the rows, and read after them"
        yield "strides", text, partial(_axis_first, len(axes) - 1, False)
    for place, noun in enumerate(axes):
        for text, index in _misplacings(noun):
            yield f"{noun}-index", text, partial(along, place, noun, _taken, index)
        for text, region in regions(noun) if holds_values else ():
            where = " of a group" if noun == HEAD else ""
            edit = partial(along, place, noun, zeroed, region)
            yield f"{noun}s-zeroed", f"0 stands for {text}{where}", edit


def _misplacings(noun: str) -> Iterator[tuple[str, Callable[[Axis], Integers]]]:
    """Words, and the index along the whole axis."""
    for text, slip in index_slips():
        if noun in (TOKEN, KEY, "column") or not _OF_TOKENS.search(text):
            within = " within its group" if noun == HEAD else ""
            yield f"the {noun}'s index{within} {text}", partial(_slipped, slip)
        if noun in (TOKEN, KEY) and "too" in text:  # a kernel may keep it inside the sequence
            yield f"the {noun}'s index {text}", partial(_clamped, slip)
        if noun == KEY and not _OF_TOKENS.search(text):
            yield f"a key's block {text}", partial(_in_blocks, slip, False)
            if "multiple of" not in text:  # which rounds the key's index just the same
                yield f"a key's place in its block {text}", partial(_in_blocks, slip, True)
    yield f"the {noun}s are reversed", lambda a: a.start + a.extent - 1 - a.number
    yield f"the last {noun} stands for all", lambda a: a.start + a.extent - 1
    if noun in (TOKEN, KEY):
        yield "the sequence's offset is missing", lambda a: a.number
        yield "the sequence's offset is added twice", lambda a: a.number + 2 * a.start
        yield "the sequence's end stands for its offset", lambda a: a.start + a.extent + a.number
        yield "every sequence is taken to be as long as the longest", partial(_padded, np.max)
        yield "every sequence is taken to be as long as its own", partial(_padded, np.asarray)
        yield "the queries' and the keys' offsets are mixed up", partial(_other_offset, noun)
        yield "the sequence's number stands for its offset", lambda a: _sequence(a) + a.number
    if noun == KEY:
        for way, rounding in (("down", np.floor), ("up", np.ceil)):
            words = f"a sequence's first block is its key offset / block size, rounded {way}"
            yield words, partial(_offset_in_blocks, rounding)
    if noun == CHANNEL:
        for words, start in _ROPE_STARTS.items():
            yield f"channels from Dv on are taken from {words} on", partial(_rope_from, start)
    if noun == HEAD:
        yield "the KV head's offset is missing", lambda a: a.number
        yield "the KV head's index stands for the head's", lambda a: a.start // a.extent
        yield (
            "the KV head's offset lacks the group's size",
            lambda a: a.start // a.extent + a.number,
        )
        yield (
            "the head's index is taken modulo Hkv",
            lambda a: (a.start + a.number) % a.problem.kv_heads,
        )
        yield "head 0 stands for all", lambda a: 0 * a.number
        yield "heads are taken as [group, Hkv], not [Hkv, group]", _transposed
        yield "heads are put as [group, Hkv], not [Hkv, group]", lambda a: _transposed(a).argsort()


def _slipped(slip: Callable[[Any, int], Any], axis: Axis) -> Integers:
    return np.asarray(axis.start + slip(axis.number, axis.problem.block_size))


def _clamped(slip: Callable[[Any, int], Any], axis: Axis) -> Integers:
    return _slipped(slip, axis).clip(axis.start, axis.start + axis.extent - 1)


def _rope_from(start: Callable[[Problem], int], channels: Axis) -> Integers:
    number, problem = channels.number, channels.problem
    return np.where(number < problem.value_dim, number, number - problem.value_dim + start(problem))


def _padded(length: Callable[[Any], Any], rows: Axis) -> Integers:
    return np.asarray(_sequence(rows) * length(rows.extent) + rows.number)


def _sequence(rows: Axis) -> Integers:
    return np.asarray(np.cumsum(rows.number == 0) - 1)


def _offset_in_blocks(rounding: Any, blocks: Axis) -> Integers:
    lengths, size = np.array([n for n in blocks.problem.k_lens if n]), blocks.problem.block_size
    if len(blocks.number) != sum(-(-lengths // size)):  # its rows are keys, not blocks
        return blocks.start + blocks.number
    firsts = rounding((lengths.cumsum() - lengths) / size).astype(int)
    return np.asarray(firsts.take(_sequence(blocks), mode="clip") + blocks.number)


def _other_offset(noun: str, rows: Axis) -> Integers:
    own, other = (rows.problem.q_lens, rows.problem.k_lens)[:: 1 if noun == TOKEN else -1]
    if sum(own) != len(rows.number):
        return rows.start + rows.number
    return np.asarray(np.repeat(np.cumsum(other) - other, own) + rows.number)


def _in_blocks(slip: Callable[[Any, int], Any], within: bool, keys: Axis) -> Integers:
    size = keys.problem.block_size
    block, place = np.divmod(keys.number, size)
    block, place = (block, slip(place, size)) if within else (slip(block, size), place)
    return np.asarray(keys.start + block * size + place)


def _first_vector(x: Any, problem: Problem, rows: Lengths) -> Any:
    return np.broadcast_to(x[:1, :1], x.shape) if x.ndim > 1 and x.size else x


def _decoded(decode: Decode, x: Any, problem: Problem, rows: Lengths) -> Any:
    """x: [rows or sequences, heads, ...]"""
    rows = rows if len(x) == sum(rows) else (1,) * len(x)
    if x.ndim < 2 or not x.size:
        return x
    lengths, heads = np.array(rows), x.shape[1]
    starts, own = lengths.cumsum() - lengths, np.arange(len(rows)).repeat(lengths)[:, None]
    sequence, head = decode(own * heads + np.arange(heads), len(rows), heads)
    row = np.arange(len(x))[:, None] - starts[own] + starts.take(sequence, mode="clip")
    read = x[row.clip(max=len(x) - 1), head.clip(max=heads - 1)]
    return x if np.array_equal(read, x, equal_nan=True) else read


def _axis_first(place: int, in_reading: bool, x: Any, problem: Problem, rows: Lengths) -> Any:
    place = min(place, x.ndim - 1)
    count, rest = x.shape[place], x.shape[place + 1 :]
    if not x.size or count in (1, math.prod(x.shape[: place + 1])):
        return x
    sizes = (count, -1) if in_reading else (-1, count)
    return x.reshape(*sizes, *rest).swapaxes(0, 1).reshape(x.shape)


def _transposed(heads: Axis) -> Integers:
    return heads.number * (len(heads.number) // heads.extent) + heads.start // heads.extent


def along(
    place: int, noun: str, edit: Any, choose: Any, x: Any, problem: Problem, rows: Lengths
) -> Any:
    is_last = place == 0 and (noun == CHANNEL or (noun, x.shape[-1]) == (HEAD, problem.heads))
    place = x.ndim - 1 if is_last else place
    if place >= x.ndim or not x.size:
        return x
    runs: Lengths = (x.shape[place],)
    if noun in (TOKEN, KEY) and not isinstance(problem, Ranged):
        runs = rows
    elif noun == HEAD and x.shape[place] == problem.heads:
        runs = (problem.group,) * problem.kv_heads
    axis = Axis(np.concatenate([*map(np.arange, runs)]), np.repeat(runs, runs), problem)
    return edit(x, choose(axis), place)


def _taken(x: Any, index: Integers, place: int) -> Any:
    is_right = (index.clip(0, len(index) - 1) == np.arange(len(index))).all()
    return x if is_right else x.take(index, place, mode="clip")


def zeroed(x: Any, flags: Flags, place: int) -> Any:
    along = flags.reshape(-1, *[1] * (x.ndim - 1 - place))
    return np.where(along, 0, x) if flags.any() else x


def _restrided(strides: Strides, x: Any, problem: Problem, rows: Lengths, run: str = "") -> Any:
    """x: [rows, heads, ...]. The first row of each `run` is found rightly."""
    if x.ndim < 2 or not x.size or (run and sum(rows) != len(x)):
        return x
    shape = len(x), x.shape[1], x[0, 0].size
    (of_row, of_head), (row, head, element) = strides(*shape, problem), np.indices(shape)
    steps = row
    if run:
        steps = np.concatenate([*map(np.arange, rows)])[:, None, None]
        steps = steps if run == SEQUENCE else steps % problem.block_size
    start = (row - steps) * x[0].size
    index = (start + steps * of_row + head * of_head + element).reshape(x.shape)
    return x if (index.ravel() == np.arange(x.size)).all() else x.take(index, mode="clip")
