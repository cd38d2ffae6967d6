"""Faults in reading what another kernel has stored, such as an LSE or the scales of fp8."""

import copy
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

from sparsecheck.properties.faults.edits import CHANNEL, HEAD, KEY, TOKEN, Edit, edits
from sparsecheck.properties.faults.fp8 import factors_of
from sparsecheck.properties.faults.model import HeadModel
from sparsecheck.properties.faults.registry import Fault, variant
from sparsecheck.properties.faults.slips import problem_of

# A stage, its id, words and axes, and the trait with which a case has it.
_SAVED = (
    ("saved_lse", "stored-lse", "the LSE", (TOKEN, HEAD), "softmax"),
    ("saved_delta", "delta", "dO · out", (TOKEN, HEAD), "softmax"),
    ("saved_out", "saved-out", "the forward's out", (TOKEN, HEAD, CHANNEL), "softmax"),
    ("do_in_delta", "do", "dO for dO · out alone", (TOKEN, HEAD, CHANNEL), "softmax"),
    ("do_in_products", "do", "dO for all but dO · out", (TOKEN, HEAD, CHANNEL), "softmax"),
    ("read_map", "map", "the 1D map", (TOKEN, HEAD, "column"), "pooling"),
    ("ranked_keys", "ranked-k", "the compressed K for ranking", (KEY, HEAD, CHANNEL), "stages"),
    ("attended_means", "means", "the means in the cmp branch", (KEY, HEAD), "stages"),
    ("of_means", "pooling-gradient", "the means' gradient", (KEY, HEAD), "stages"),
    ("ranking_lse", "ranking-lse", "the LSE for ranking", (TOKEN, HEAD, "member"), "stages"),
    ("largest", "largest-size", "a vector's largest size", (TOKEN, HEAD), "chain"),
    ("q_scales", "q-scales", "the queries' scales", (TOKEN, HEAD), "chain"),
    ("used", "used-index", "the chosen indices", (TOKEN,), "chain"),
)


def of_saved_tensors() -> Iterator[Fault]:
    for stage, name, noun, axes, trait in _SAVED:
        for kind, text, edit in edits(axes, holds_values=stage != "used"):
            words, change = f"in reading {noun}, {text}", partial(_misread_saved, edit)
            yield variant(f"{name}-{kind}", words, stage, change, (trait,))
    for noun, names in (("K and V", "kv"), ("K", "k"), ("V", "v")):
        for _, text, edit in edits((KEY, HEAD, CHANNEL), holds_values=False):
            words, change = (
                f"in reading the scales of {noun}, {text}",
                partial(_scales, names, edit),
            )
            yield variant(f"{names}-fp8-scale", words, "kv", change, ("fp8",))


def in_the_saved_lse(faults: Iterable[Fault]) -> Iterator[Fault]:
    """A forward that keeps its LSE to itself shows such a fault only in the gradients."""
    for fault in (fault for fault in faults if fault.stage == "lse" and fault.is_common):
        words, change = f"as the forward saves it, {fault.cause.text}", partial(_saved_by, fault)
        saved = variant(fault.cause.id, words, "stored_lse", change)
        yield saved._replace(follows_order=fault.follows_order)


def in_the_forward_alone(faults: Iterable[Fault]) -> Iterator[Fault]:
    """A rounding that out's tolerance hides may show once the backward reads that out and LSE."""
    for fault in faults:
        words = f"as the forward saves out and the LSE, {fault.cause.text}"
        saving = variant(fault.cause.id, words, "saving", partial(_handed_on, fault))
        yield saving._replace(kind="saving")


def _handed_on(fault: Fault, none: None, problem: Any) -> Fault | None:
    return fault if problem.sinks is None else None


def _saved_by(fault: Fault, lse: Any, at: HeadModel) -> Any:
    forward = copy.copy(at)
    forward.fault = fault
    forward.forward()
    return forward.lse


def _misread_saved(edit: Edit, x: Any, at: Any) -> Any:
    problem = problem_of(at)
    lengths = problem.q_lens, problem.k_lens, problem.rows_of("k_cmp")
    return edit(x, problem, next(rows for rows in lengths if sum(rows) == len(x)))


def _scales(names: str, edit: Edit, read: Any, at: HeadModel) -> Any:
    def rescaled(name: str, values: Any) -> Any:
        right = factors_of(name, at)
        return values * (edit(right, at.problem, at.problem.k_lens) / right)[at.rows, at.source]

    return [rescaled(n, x) if n in names else x for n, x in zip("kv", read, strict=True)]
