"""The list of known faults."""

from collections.abc import Callable
from typing import Any, NamedTuple

Change = Callable[[Any, Any], Any]  # (a stage's right value, the model so far) -> the wrong one

# A fault can strike every operator that has the features which it needs.
FEATURES = {
    "nsa": {"softmax", "blocks"},
    "mask1d": {"softmax", "blocks", "mask", "token mask"},
    "mask2d": {"softmax", "blocks", "mask", "tile mask"},
    "decode": {"softmax", "blocks", "cache"},
    "pooling": {"softmax", "pooling"},
    "nsa-full": {"stages"},
    "dense": {"softmax", "window", "sinks"},
    "sparse-mla": {"softmax", "blocks", "latent"},
    "mla-decode": {"softmax", "cache", "latent"},
    "vertical-slash": {"softmax", "lines"},
    "indexer": {"ranges", "scoring"},
    "topk": {"ranges", "choice"},
}
_COMMON = ("softmax",)


class Cause(NamedTuple):
    """Its id says which it is. The rest is for people, and may hold measured figures."""

    id: str
    text: str
    in_backward: bool = False
    advice: str = ""

    def __str__(self) -> str:
        text = f"in the backward, {self.text}" if self.in_backward else self.text
        return f"{text} ({self.advice})" if self.advice else text


class Fault(NamedTuple):
    name: str
    kind: str
    stage: str  # the value in the operator's model that it changes
    cause: Cause
    change: Change
    follows_order: bool  # its result depends on the order in which tiles are visited
    needs: tuple[str, ...] = _COMMON

    @property
    def ops(self) -> list[str]:
        return [op for op, features in FEATURES.items() if features.issuperset(self.needs)]

    @property
    def is_common(self) -> bool:
        return self.needs == _COMMON


FAULTS: dict[str, Fault] = {}


def fault(
    kind: str,
    stage: str,
    cause: Cause | str,
    *,
    follows_order: bool = False,
    needs: tuple[str, ...] = _COMMON,
) -> Callable[[Change], Change]:
    """Words make a cause of its own, with the function's name as its id."""

    def register(change: Change) -> Change:
        name = change.__name__.replace("_", "-")
        its_cause = Cause(name, cause) if isinstance(cause, str) else cause
        FAULTS[name] = Fault(name, kind, stage, its_cause, change, follows_order, needs)
        return change

    return register
