"""For each operator: its `SearchHints`, and its own properties, triggers and faults."""

from sparsecheck.properties.operators import (
    attention,
    decode,
    dense,
    dsa,
    indexer,
    masks,
    merge,
    mla,
    nsa,
    nsa_full,
    pooling,
    topk,
    vertical_slash,
)
from sparsecheck.properties.operators.hints import SearchHints
from sparsecheck.spec.operators import OPERATORS

_MODULES = (
    *(attention, decode, dense, dsa, indexer, masks, merge, mla, nsa, nsa_full, pooling, topk),
    vertical_slash,
)
_UNORDERED = {op: hints for module in _MODULES for op, hints in module.HINTS.items()}
HINTS: dict[str, SearchHints] = {op: _UNORDERED[op] for op in OPERATORS}
RELATIONS_OF = {
    op: {relation.__name__.replace("_", "-"): relation for relation in hints.relations}
    for op, hints in HINTS.items()
}
RELATIONS = {name: relation for named in RELATIONS_OF.values() for name, relation in named.items()}
