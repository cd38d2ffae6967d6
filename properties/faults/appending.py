"""Rarer faults in where a kernel stores the new keys and values of a cache."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from sparsecheck.properties.faults.registry import Fault, variant
from sparsecheck.properties.faults.slips import index_slips
from sparsecheck.spec.case import Case
from sparsecheck.spec.span import Span

_TENSORS = {"K and V": "kv", "K": "k", "V": "v"}
Place = Callable[[Any, Span, int], Any]  # of the right places, their sequence and the block size


def of_appending() -> Iterator[Fault]:
    for (noun, names), (how, text, place) in itertools.product(_TENSORS.items(), [*_places()]):
        words, change = f"in appending {noun}, {text}", partial(_misplaced, names, place)
        yield variant(f"appended-{how}", words, "case", change, ("append",))


def _places() -> Iterator[tuple[str, str, Place]]:
    yield "nowhere", "nothing is stored", lambda x, span, size: x + span.q_len
    yield "place", "a token's place is its number", lambda x, span, size: x - x[:1]
    yield "place", "all tokens take the last one's place", lambda x, span, size: 0 * x + x[-1:]
    yield "place", "a token's place is too low by Tq", lambda x, span, size: x - span.q_len
    yield "place", "the tokens are reversed", lambda x, span, size: x[::-1]
    for text, slip in index_slips():
        yield "place", f"a token's place {text}", partial(_slipped, slip)


def _slipped(slip: Callable[[Any, int], Any], places: Any, span: Span, size: int) -> Any:
    return slip(places, size)


def _misplaced(names: str, place: Place, case: Case, at: None) -> Case:
    """The places that it misses keep their dead memory."""
    problem, caches = case.attention, {}
    for name in names if problem.appends and not problem.quantized else ():
        caches[name] = cache = getattr(problem, name).copy()
        for span in problem.sequences():
            own, right = cache[span.keys], np.arange(span.k_len - span.q_len, span.k_len)
            new, wrong = own[right], place(right, span, problem.block_size)
            is_live = (wrong >= 0) & (wrong < span.k_len)
            own[right] = case.layout.fill
            own[wrong[is_live]] = new[is_live]
    return case.having(**caches) if caches else case
