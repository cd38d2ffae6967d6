"""How an operator is searched, modelled and diagnosed."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from sparsecheck.properties.faults.heads import run_attention
from sparsecheck.properties.faults.run import Run
from sparsecheck.properties.relations import Relation, Tensors
from sparsecheck.properties.triggers import Triggers
from sparsecheck.spec.case import Case


class SearchHints(NamedTuple):
    relations: tuple[Relation, ...]
    triggers: Triggers
    model: Callable[[Case, Run], Tensors] = run_attention
    # The rest shapes generation.
    keys_each: float = 1  # keys that cost as much as one usual token with its query
    stretches: tuple[int, ...] = ()  # factors on the usual number of blocks
    most_queries: int | None = None  # of a sequence that has fewer than keys
    favourites: Mapping[str, tuple[Any, ...]] = {}  # values that are drawn as often again
    # What the first two specialisations hold.
    openers: tuple[Mapping[str, Any], Mapping[str, Any]] = ({}, {})
    usual: Mapping[str, Any] = {}  # its own keys in a case that is made to size, not drawn
    mutant_sizes: Mapping[str, Any] = {}  # few, to keep compiles few
