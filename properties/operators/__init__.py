"""For each operator: its `Plan`, and the properties, triggers and faults that only it has."""

from sparsecheck.properties.plan import Plan
from sparsecheck.spec.operators import OPERATORS
from sparsecheck.spec.registry import gathered

_GATHERED = gathered(__name__, "PLANS")
PLANS: dict[str, Plan] = {op: _GATHERED[op] for op in OPERATORS}
RELATIONS_OF = {
    op: {relation.__name__.replace("_", "-"): relation for relation in plan.relations}
    for op, plan in PLANS.items()
}
RELATIONS = {name: relation for named in RELATIONS_OF.values() for name, relation in named.items()}
