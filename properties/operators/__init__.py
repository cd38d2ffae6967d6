"""For each operator: its `SearchHints`, and its own properties, triggers and faults."""

from sparsecheck.properties.operators.hints import SearchHints
from sparsecheck.spec.operators import OPERATORS
from sparsecheck.spec.registry import gathered

_GATHERED = gathered(__name__, "HINTS")
HINTS: dict[str, SearchHints] = {op: _GATHERED[op] for op in OPERATORS}
RELATIONS_OF = {
    op: {relation.__name__.replace("_", "-"): relation for relation in hints.relations}
    for op, hints in HINTS.items()
}
RELATIONS = {name: relation for named in RELATIONS_OF.values() for name, relation in named.items()}
