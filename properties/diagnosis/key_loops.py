"""Many kernels have two loops over keys, such as one with the causal mask and one without.

A fault may lie in either alone.
"""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from sparsecheck.properties.faults.model import HeadModel
from sparsecheck.properties.faults.rarer_splits import attended_in_turn
from sparsecheck.properties.faults.registry import Fault
from sparsecheck.properties.faults.slips import KEY_TILES

# The stages that a loop may work out for itself.
STAGES = {
    *("case", "kv_head", "key_start", "read_keys", "places", "loaded", "kv", "q", "k", "v"),
    *("query_index", "position", "last_key", "causal_keys", "length", "k_len", "exists"),
    *("window", "first_key", "window_keys", "first_new_key", "tree", "tree_sequence"),
    *("blocks", "copies", "visible", "scale", "products", "cap_input", "capped", "logits"),
    *("terms", "weights", "summed", "total", "out"),
    *("stored_lse", "p", "dp", "delta", "ds", "dq", "dk", "dv"),
}


class KeyLoop(NamedTuple):
    trait: str  # with which a case has it
    later_keys: Callable[[Any], Any]  # of a model; they broadcast to [Tq, K]
    is_later: bool

    def keys(self, at: Any) -> Any:
        return self.later_keys(at) == self.is_later

    def other_keys(self, at: Any) -> Any:
        return ~self.keys(at)

    def confining(self, fault: Fault, in_backward: bool) -> Fault:
        """The other loop is right."""
        stage, change = ("gradients", _summed) if in_backward else ("attended", _merged)
        return fault._replace(stage=stage, change=partial(change, fault, self))


def _on_the_diagonal(tile: int, at: HeadModel) -> Any:
    """Without causality, the loop that has no mask takes every key."""
    first_query = np.arange(at.span.q_len)[:, None] // tile * tile + at.span.shift
    return (at.keys >= first_query // tile * tile) & at.problem.causal


def _divisions() -> Iterator[tuple[str, str, str, Callable[[Any], Any]]]:
    """Each has the words for both loops, its trait, and the later loop's keys."""
    lines = "in the diagonals' tiles", "for the columns outside the tiles"
    yield *lines, "lines", lambda at: ~at.slashes
    cached = "for the keys before the queries' own", "for the queries' own keys"
    yield *cached, "keys in a cache", lambda at: at.keys >= at.span.k_len - at.span.q_len
    for tile in KEY_TILES:
        diagonal = f"the diagonal tile of {tile} keys"
        yield f"before {diagonal}", f"in {diagonal}", "softmax", partial(_on_the_diagonal, tile)


KEY_LOOPS = {
    words: KeyLoop(trait, keys, is_later)
    for first, second, trait, keys in _divisions()
    for words, is_later in ((first, False), (second, True))
}


def with_any_diagonal(words: str) -> list[str]:
    """That loop, and those that differ from it only in the size of the diagonal tile."""
    return [
        words,
        *(other for other in KEY_LOOPS if other.split(" of ")[0] == words.split(" of ")[0]),
    ]


def _models(fault: Fault, at: HeadModel) -> tuple[HeadModel, HeadModel]:
    right, case = copy.copy(at), fault.applied("case", at.case, None)
    right.fault = None
    return right, HeadModel(case, at.span, at.number, fault, at.walk, eager=False)


def _merged(fault: Fault, loop: KeyLoop, whole: Any, at: HeadModel) -> Any:
    right, wrong = _models(fault, at)
    if fault.follows_order and loop.is_later != at.walk.backwards:
        # It takes over the other loop's sums, and rescales those wrongly too.
        wrong.walk = at.walk._replace(after=loop.other_keys)
        wrong.forward()
        return wrong.out, wrong.lse
    return attended_in_turn([(right, loop.other_keys(at)), (wrong, loop.keys(at))])


def _summed(fault: Fault, loop: KeyLoop, whole: Any, at: HeadModel) -> Any:
    parts = []
    for model, is_own in zip(_models(fault, at), (loop.other_keys(at), loop.keys(at)), strict=True):
        model.selected, model.copies = model.selected * is_own, model.copies * is_own
        model.visible = model.visible & is_own
        parts.append(model.backward(*at.saved))
    return tuple(map(np.add, *parts))
