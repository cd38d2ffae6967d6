"""An indexer's key loop starts at the earliest range of a tile of rows, and misreads from there."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from sparsecheck.properties.faults.registry import Fault, variant
from sparsecheck.properties.faults.slips import KEY_TILES, TILES, problem_of
from sparsecheck.spec.arrays import Integers

Slip = Callable[[Integers, Integers], Integers]  # of the loop's start and a key's distance from it


def _slips() -> Iterator[tuple[str, Slip]]:
    yield "the loop's start is missing", lambda start, past: past
    for keys in (*KEY_TILES, 256):
        yield f"the loop stays in its first tile of {keys} keys", partial(_stuck, keys)


def _stuck(keys: int, start: Integers, past: Integers) -> Integers:
    return start + past % keys


def of_range_reads() -> Iterator[Fault]:
    for rows, (text, slip) in itertools.product((1, *TILES), _slips()):
        for name, noun, stage, read in (
            ("k", "K", "sums", _taken),
            ("k-scale", "the keys' scales", "raw_logits", _rescaled),
            ("k", "K and its scales", "raw_logits", _taken),
        ):
            words = f"in reading {noun}, {text}, with tiles of {rows} queries"
            change = partial(_misread, read, rows, slip)
            yield variant(f"{name}-key-index", words, stage, change, ("scoring",))


def _misread(read: Callable[..., Any], rows: int, slip: Slip, values: Any, at: Any) -> Any:
    """values: [rows, keys]"""
    problem, row = problem_of(at), np.arange(len(values))
    start = np.minimum.reduceat(problem.starts, row[::rows])[row // rows, None]
    keys = np.arange(problem.keys)
    return read(values, np.where(keys < start, keys, slip(start, keys - start)), problem.k_scale)


def _taken(values: Any, keys: Integers, k_scale: Any) -> Any:
    return np.take_along_axis(values, keys, axis=1)


def _rescaled(logits: Any, keys: Integers, k_scale: Any) -> Any:
    return logits * (k_scale[keys] / k_scale)
