"""Faults in a whole tensor: it is indexed wrongly, cut short or scaled."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from sparsecheck.properties.faults.edits import CHANNEL, HEAD, KEY, SEQUENCE, TOKEN, Edit, edits
from sparsecheck.properties.faults.registry import Fault, variant
from sparsecheck.properties.faults.run import Tensors
from sparsecheck.properties.faults.slips import (
    distortions,
    factors,
)
from sparsecheck.spec.attention import Attention
from sparsecheck.spec.case import Case
from sparsecheck.spec.problem import Problem
from sparsecheck.spec.span import Lengths

RESULT_ZERO, RESULT_SCALED = "result-zero", "result-scaled"
# MLA's kernels keep the two parts of a vector apart. Each has whether it is the rope's.
_PARTS = {"the result": None, "the result's rope part": True, "the result's value part": False}
_CHANNELS = {"rope": True, "value": False}
ENDS = ("first", 0), ("last", -1)


class _Input(NamedTuple):
    id: str
    noun: str
    fields: tuple[str, ...]  # of the problem, or of one of its masks or scores
    axes: tuple[str, ...]  # its last ones
    holds_values: bool = True  # or ids and flags, which nothing scales or zeroes


_INPUTS = (
    _Input("q", "q", ("q",), (TOKEN, HEAD, CHANNEL)),
    _Input("k", "K", ("k",), (KEY, HEAD, CHANNEL)),
    _Input("v", "V", ("v",), (KEY, HEAD, CHANNEL)),
    _Input("kv", "K and V", ("k", "v"), (KEY, HEAD, CHANNEL)),
    _Input("qk", "q and K", ("q", "k"), (CHANNEL,)),
    _Input("qkv", "q, K and V", ("q", "k", "v"), (CHANNEL,)),
    _Input("do", "dO", ("grad_out",), (TOKEN, HEAD, CHANNEL)),
    _Input("grad-lse", "the LSE's gradient", ("grad_lse",), (TOKEN, HEAD)),
    _Input("sinks", "the sinks", ("sinks",), (HEAD,)),
    _Input("slopes", "the slopes", ("slopes",), (HEAD,)),
    _Input("bias", "the bias", ("table",), (TOKEN, HEAD, "column")),
    _Input("gates", "the gates", ("gates",), (TOKEN, HEAD)),
    _Input("weights", "the heads' weights", ("weights",), (TOKEN, HEAD)),
    _Input("k-scale", "the keys' scales", ("k_scale",), (KEY,)),
    _Input("scores", "the scores", ("scores",), (TOKEN, "column")),
    _Input("index-q", "the indexer's q", ("index_q",), (TOKEN, HEAD, CHANNEL)),
    _Input("index-k", "the indexer's K", ("index_k",), (KEY, HEAD, CHANNEL)),
    _Input("part-out", "a part's out", ("partial_out",), (TOKEN, HEAD, "part", CHANNEL)),
    _Input("part-lse", "a part's LSE", ("partial_lse",), (TOKEN, HEAD, "part")),
    _Input("parts", "the parts", ("partial_out", "partial_lse"), (TOKEN, HEAD, "part")),
    _Input("lists", "the selected blocks", ("indices",), (TOKEN, HEAD, "slot"), False),
    _Input("counts", "the block counts", ("counts",), (TOKEN, HEAD), False),
    _Input("selection", "the lists and counts", ("indices", "counts"), (TOKEN, HEAD), False),
    _Input("columns", "the columns", ("columns",), (SEQUENCE, HEAD, "slot"), False),
    _Input("diagonals", "the diagonals", ("diagonals",), (SEQUENCE, HEAD, "slot"), False),
    _Input("lines", "the columns and diagonals", ("columns", "diagonals"), (SEQUENCE, HEAD), False),
    _Input("flags", "the tree or key mask", ("flags",), (SEQUENCE, "row", "column"), False),
    _Input("lengths", "the blocks' lengths", ("lengths",), (SEQUENCE, "block"), False),
    _Input("starts", "the ranges' starts", ("starts",), (TOKEN,), False),
    _Input("ends", "the ranges' ends", ("ends",), (TOKEN,), False),
    _Input("ranges", "the ranges", ("starts", "ends"), (TOKEN,), False),
)


def of_inputs() -> Iterator[Fault]:
    for given in _INPUTS:
        for kind, text, edit in edits(given.axes, given.holds_values):
            words = f"in reading {given.noun}, {text}"
            yield _misreading(given, kind, words, edit)


def of_single_parts() -> Iterator[Fault]:
    """A merge of two parts has a tensor for each, and so a line for each."""
    for given in (given for given in _INPUTS if "part" in given.axes):
        axes = tuple(noun for noun in given.axes if noun != "part")
        for (word, part), (kind, text, edit) in itertools.product(ENDS, edits(axes, False)):
            words = f"in reading {given.noun}, for the {word} part alone, {text}"
            yield _misreading(given, kind, words, partial(_in_one_part, part, edit))


def of_rope_channels() -> Iterator[Fault]:
    """MLA's kernels load them apart from the value channels."""
    for given, (noun, is_rope) in itertools.product(_INPUTS[:2], _CHANNELS.items()):
        for kind, text, edit in (*edits(given.axes[:2], False), *_value_edits()):
            words = f"in reading {given.noun}, for the {noun} channels alone, {text}"
            fault = _misreading(given, kind, words, partial(_in_some_channels, is_rope, edit))
            yield fault._replace(needs=("latent",))


def _in_some_channels(is_rope: bool, edit: Edit, x: Any, problem: Problem, rows: Lengths) -> Any:
    is_own = (np.arange(x.shape[2]) >= problem.value_dim) == is_rope
    if not is_own.any() or (misread := edit(x, problem, rows)) is x:
        return x
    return np.where(is_own, misread, x)


def _in_one_part(part: int, edit: Edit, x: Any, problem: Problem, rows: Lengths) -> Any:
    """x: [tokens, heads, parts, ...]"""
    if (misread := edit(own := x[:, :, part], problem, rows)) is own:
        return x
    x = x.copy()
    x[:, :, part] = misread
    return x


def of_input_values() -> Iterator[Fault]:
    for given in (given for given in _INPUTS if given.holds_values):
        for kind, text, edit in _value_edits():
            yield _misreading(
                given, kind, f"as it is read, an element of {given.noun} {text}", edit
            )


def of_result_values() -> Iterator[Fault]:
    for text, distortion in distortions(is_power=False):
        yield on_results("result-distorted", f"the result {text}", partial(_distorted, distortion))


def of_results() -> Iterator[Fault]:
    """Each strikes every result. The diagnosis finds in which the kernel has it."""
    for kind, text, edit in edits((TOKEN, HEAD, CHANNEL), holds_values=True):
        yield on_results(f"result-{kind}", f"{text}, as the result is stored", edit)
    yield on_results(RESULT_ZERO, "the result is 0", lambda x, problem, rows: 0 * x)
    for text, factor in factors():
        for words, part in _PARTS.items():
            yield on_results(RESULT_SCALED, f"{words} {text}", partial(_scaled, factor, part))


def on_results(cause_id: str, text: str, edit: Edit) -> Fault:
    def change(tensors: Tensors, case: Case) -> Tensors:
        problem, names = case.problem, tensors.keys() & set(case.results) - {"indices"}
        return tensors | {n: edit(tensors[n], problem, problem.rows_of(n)) for n in names}

    return variant(cause_id, text, "results", change, ())


def _value_edits() -> Iterator[tuple[str, str, Edit]]:
    for text, factor in factors():
        yield "scaled", text, partial(_scaled, factor, None)
    for text, distortion in distortions(is_power=False):
        yield "distorted", text, partial(_distorted, distortion)


def _distorted(
    distortion: Callable[[Any, Problem], Any], x: Any, problem: Problem, rows: Lengths
) -> Any:
    return np.where(np.isinf(x), x, distortion(x, problem))


def _misreading(given: _Input, kind: str, words: str, edit: Edit) -> Fault:
    change = partial(_misread, given, edit)
    return variant(f"{given.id}-{kind}", words, "case", change, ())._replace(kind=given.id)


def _scaled(
    factor: Callable[[Problem], float], part: bool | None, x: Any, problem: Problem, rows: Lengths
) -> Any:
    if part is None:
        return x * factor(problem)
    is_rope = np.arange(x.shape[-1]) >= problem.value_dim
    has_parts = isinstance(problem, Attention) and problem.v_in_k and is_rope.any()
    return np.where(is_rope == part, x * factor(problem), x) if has_parts else x


def _misread(given: _Input, edit: Edit, case: Case, at: None) -> Case:
    """The very same case, if it has no such input or the edit changes nothing."""
    problem = case.problem
    rows = problem.k_lens if given.axes[0] == KEY else problem.q_lens

    def edited(value: Any) -> Any:
        if isinstance(value, dict):
            new = {name: edit(x, problem, rows) for name, x in value.items()}
            return value if all(new[name] is value[name] for name in new) else new
        return edit(value, problem, rows)

    def changed(holder: Any) -> Any:
        held = {name: getattr(holder, name, None) for name in given.fields}
        if not all(isinstance(x, np.ndarray | dict) for x in held.values()):
            return holder
        new = {name: edited(x) for name, x in held.items()}
        return holder if all(new[name] is held[name] for name in new) else replace(holder, **new)

    misread = changed(problem)
    for name in ("masks", "scores") if isinstance(problem, Attention) else ():
        parts = tuple(map(changed, getattr(problem, name)))
        if parts != getattr(problem, name):
            misread = replace(misread, **{name: parts})
    return case if misread is problem else replace(case, problem=misread)
