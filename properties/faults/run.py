"""What a model is run with: a fault, and what else a kernel may do in its own way."""

from collections.abc import Callable
from typing import Any, NamedTuple

from sparsecheck.properties.faults.registry import Fault
from sparsecheck.properties.faults.walks import BY_SLOT, Walk
from sparsecheck.spec.arrays import Floats, Integers
from sparsecheck.spec.case import Case

Tensors = dict[str, Floats]
Model = Callable[[Case, "Run"], Tensors]


class Run(NamedTuple):
    fault: Fault | None = None
    walk: Walk = BY_SLOT
    spared: Case | None = None  # what the forward runs on, if the fault spares it
    eager: bool = False
    chosen: Integers | None = None  # a kernel's own valid top-k, since ties allow several

    def stage(self, name: str, value: Any, at: Any) -> Any:
        return self.fault.applied(name, value, at) if self.fault else value

    def strikes(self, stage: str) -> bool:
        return bool(self.fault and self.fault.strikes(stage))

    def through(self, model: Model, case: Case) -> Tensors:
        tensors: Tensors = self.stage("results", model(self.stage("case", case, None), self), case)
        return tensors

    def part(self, name: str, model: Model, case: Case) -> Tensors:
        """Run one operator inside another. It has only the faults that name it."""
        inner = Run(self.stage(name, None, case), self.walk, self.spared and case, self.eager)
        return inner.through(model, case)
