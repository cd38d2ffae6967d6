"""Faults of one operator that lie inside another: a branch of NSA, a stage of a chain, a merge."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

from sparsecheck.properties.faults.heads import MERGE
from sparsecheck.properties.faults.registry import Fault

IN_A_PART = "parts"


class Part(NamedTuple):
    owner: str  # the trait with which a case has it
    traits: set[str]
    inputs: set[str]
    result: str  # the first that it can spoil


_QKV, _RANGES = {"q", "k", "v", "kv", "do"}, {"starts", "ends", "ranges"}
# By the stage that hands a fault on.
PARTS = {
    "cmp branch": Part("stages", {"softmax"}, _QKV, "o_cmp"),
    "slc branch": Part("stages", {"softmax", "blocks"}, _QKV | {"lists"}, "o_slc"),
    "swa branch": Part("stages", {"softmax", "window"}, _QKV, "o_swa"),
    "indexer": Part(
        "chain", {"ranges", "scoring"}, _RANGES | {"q", "k", "weights", "k-scale"}, "logits"
    ),
    "top-k": Part("chain", {"ranges", "choice"}, _RANGES | {"scores"}, "indices"),
    "MLA": Part("chain", {"softmax", "blocks", "latent"}, _QKV | {"lists"}, "out"),
    MERGE: Part("keys in a cache", {"merging"}, {"part-out", "part-lse", "parts"}, "out"),
}


def in_parts(faults: Iterable[Fault]) -> Iterator[Fault]:
    """A fault in a part's results is left out, since the whole has it too."""
    for fault in (fault for fault in faults if fault.stage != "results"):
        for name, part in PARTS.items():
            has_its_input = fault.stage != "case" or fault.kind in part.inputs
            if has_its_input and part.traits.issuperset(fault.needs):
                yield fault._replace(
                    kind=IN_A_PART,
                    stage=name,
                    cause=fault.cause._replace(text=f"in the {name}, {fault.cause.text}"),
                    change=partial(_handed_on, fault),
                    follows_splits=name == MERGE,
                    needs=(part.owner,),
                )


def _handed_on(fault: Fault, none: None, at: Any) -> Fault:
    return fault
