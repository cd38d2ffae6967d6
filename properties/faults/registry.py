"""The list of known faults."""

from collections.abc import Callable
from typing import Any, NamedTuple

from sparsecheck.spec.case import Case
from sparsecheck.spec.lay_out import keys_of

Change = Callable[[Any, Any], Any]  # (a stage's right value, the model so far) -> the wrong one

# A fault can strike every case that has the traits which it needs. All of an operator's have these.
_TRAITS = {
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
    "attention": {"softmax"},
    "merge": {"merging"},
    "dsa": {"chain"},
}
_COMMON = ("softmax",)
SPLITS = "splits"


class Cause(NamedTuple):
    """Its id says which it is. The rest is for people, and may hold measured figures."""

    id: str
    text: str
    in_backward: bool = False
    advice: str = ""
    only: tuple[str, ...] = ()  # the results that it strikes, if its model would strike more
    fitted: float | None = None  # the one unknown of its model
    path: str = ""  # the cases that it is confined to, such as "when causal"
    any_tile: bool = False  # the size of its tiles changes with the kernel's specialisation
    other_sizes: bool = False  # of its tiles fit too
    own_splits: bool = False  # the kernel picks its count of splits, by the shapes

    def __str__(self) -> str:
        where = " and ".join(self.only) or ("the backward" if self.in_backward else "")
        text = f"in {where}, {self.text}" if where else self.text
        text = f"{text}, but only {self.path}" if self.path else text
        text = f"{text}, where the tiles' size depends on the shapes" if self.any_tile else text
        text = f"{text} (other sizes fit too)" if self.other_sizes else text
        text = f"{text}, where the kernel picks its count of splits" if self.own_splits else text
        return f"{text} ({self.advice})" if self.advice else text


class Fault(NamedTuple):
    name: str
    kind: str
    stage: str  # the value in the operator's model that it changes
    cause: Cause
    change: Change
    follows_order: bool = False  # its result depends on the order in which tiles are visited
    needs: tuple[str, ...] = _COMMON
    follows_splits: bool = False  # likewise on how the splits divide the keys
    beside: "Fault | None" = None  # a second fault of the same kernel

    def strikes(self, stage: str) -> bool:
        return stage == self.stage or bool(self.beside and self.beside.strikes(stage))

    def applied(self, stage: str, value: Any, at: Any) -> Any:
        value = self.change(value, at) if stage == self.stage else value
        return self.beside.applied(stage, value, at) if self.beside else value

    def joined_by(self, second: "Fault") -> "Fault":
        return self._replace(beside=self.beside.joined_by(second) if self.beside else second)

    @property
    def ops(self) -> list[str]:
        """Those that are made for it, or else the general one."""
        own = [op for op, traits in _TRAITS.items() if traits.issuperset(self.needs)]
        return own or ["attention"]

    @property
    def is_common(self) -> bool:
        return self.needs == _COMMON


def traits_of(case: Case) -> set[str]:
    """Beside its operator's: the features that it has, and what it is stored in."""
    traits = set(_TRAITS[case.op])
    if not case.operator.attends:
        return traits
    keys, layout, blocks = keys_of(case), case.layout, case.selection
    traits.update(key for key in case.operator.features if keys[key] is not None)
    has = {
        "window": keys.get("lookahead"),
        "offset": keys.get("key_stride") or keys.get("query_offset") is not None,
        "cache": layout.cache,
        "keys in a cache": layout.cache,
        "splits": layout.splits > 1,
        "mask": blocks and layout.as_mask,
    }
    return traits | {name for name, holds in has.items() if holds}


FAULTS: dict[str, Fault] = {}
RARER: dict[str, Fault] = {}  # only the diagnosis knows these, and they are no mutants


def variant(
    cause_id: str, text: str, stage: str, change: Change, needs: tuple[str, ...] = _COMMON
) -> Fault:
    """One of a family of faults, which share an id and differ in their words."""
    return Fault(cause_id, "variants", stage, Cause(cause_id, text), change, needs=needs)


def fault(
    kind: str,
    stage: str,
    cause: Cause | str,
    *,
    follows_order: bool = False,
    needs: tuple[str, ...] = _COMMON,
    into: dict[str, Fault] = FAULTS,
) -> Callable[[Change], Change]:
    """Words make a cause of its own, with the function's name as its id."""

    def register(change: Change) -> Change:
        name = change.__name__.replace("_", "-")
        its_cause = Cause(name, cause) if isinstance(cause, str) else cause
        merges = stage in ("out", "lse") and (kind == SPLITS or "splits" in needs)
        into[name] = Fault(name, kind, stage, its_cause, change, follows_order, needs, merges)
        return change

    return register


def rare(stage: str, text: str, *needs: str, ordered: bool = False) -> Callable[[Change], Change]:
    return fault("rarer", stage, text, follows_order=ordered, needs=needs or _COMMON, into=RARER)
