"""The list of known faults."""

from collections.abc import Callable
from typing import Any, NamedTuple

Change = Callable[[Any, Any], Any]  # (a stage's right value, the model so far) -> the wrong one


class Fault(NamedTuple):
    name: str
    kind: str
    stage: str  # the value in `model.Head` that it changes
    cause: str
    change: Change
    follows_order: bool  # its result depends on the order in which tiles are visited
    ops: tuple[str, ...] = ()  # the only operators that can have it; empty for any


FAULTS: dict[str, Fault] = {}


def fault(
    kind: str, stage: str, cause: str, *, follows_order: bool = False, ops: tuple[str, ...] = ()
) -> Callable[[Change], Change]:
    def register(change: Change) -> Change:
        name = change.__name__.replace("_", "-")
        FAULTS[name] = Fault(name, kind, stage, cause, change, follows_order, ops)
        return change

    return register
