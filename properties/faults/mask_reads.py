"""A block mask is one padded tensor, in which any stride can be wrong."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from sparsecheck.properties.faults.model import HeadModel
from sparsecheck.properties.faults.registry import Fault, variant
from sparsecheck.spec.lay_out import padded_mask

_AXES = "sequence", "head", "row", "column"
Strides = Callable[[list[int], tuple[int, ...]], list[int]]  # of the right ones, and the shape


def of_mask_reads() -> Iterator[Fault]:
    for text, strides in _slips():
        words, change = f"in reading the block mask, {text}", partial(_misread, strides)
        yield variant("mask-strides", words, "blocks", change, ("mask",))


def _slips() -> Iterator[tuple[str, Strides]]:
    for axis, other in itertools.permutations(range(len(_AXES)), 2):
        own, its = _AXES[axis], _AXES[other]
        yield f"a {own}'s stride is a {its}'s", partial(_taken, {axis: other})
        if axis < other:
            swapped = partial(_taken, {axis: other, other: axis})
            yield f"a {own}'s and a {its}'s strides are swapped", swapped
    for axis, noun in enumerate(_AXES):
        yield f"the first {noun} stands for all", partial(_without, axis)
    yield "its rows are taken to be as long as its columns", _as_if_square


def _taken(sources: dict[int, int], strides: list[int], shape: tuple[int, ...]) -> list[int]:
    return [strides[sources.get(axis, axis)] for axis in range(len(strides))]


def _without(axis: int, strides: list[int], shape: tuple[int, ...]) -> list[int]:
    return [stride * (n != axis) for n, stride in enumerate(strides)]


def _as_if_square(strides: list[int], shape: tuple[int, ...]) -> list[int]:
    return [*strides[:2], shape[2], 1]


def _misread(strides: Strides, blocks: Any, at: HeadModel) -> Any:
    mask = padded_mask(at.case, at.blocks)
    rows, columns = np.indices(blocks.shape)
    place = at.span.number, at.number, rows // at.blocks.query_block, columns
    steps = strides([*mask.strides], mask.shape)  # a flag takes one byte
    return mask.take(sum(map(np.multiply, place, steps)), mode="clip")
