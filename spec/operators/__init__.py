"""The operators: what each computes, how it is given its selection, and which inputs it has."""

from collections.abc import Iterable
from typing import Any

from sparsecheck.spec.errors import require_choice
from sparsecheck.spec.key import Key
from sparsecheck.spec.operators.base import CACHE_KEYS, TENSORS, Input, Operator, Output
from sparsecheck.spec.operators.pooling import MAPS
from sparsecheck.spec.registry import gathered

__all__ = ["CACHE_KEYS", "MAPS", "TENSORS", "Operator"]

# In the order of every list and table.
_MODULES = (
    *("base", "nsa", "masks", "decode", "pooling"),
    *("nsa_full", "dense", "mla", "vertical_slash", "indexer", "topk"),
)
_MOST_COLUMNS = 8
OPERATORS: dict[str, Operator] = gathered(__name__, "OPERATORS", _MODULES)
INPUTS: dict[str, Input] = gathered(__name__, "INPUTS", _MODULES)
OUTPUTS: dict[str, Output] = gathered(__name__, "OUTPUTS", _MODULES)
OPTIONS: dict[str, Key] = gathered(__name__, "OPTIONS", _MODULES)
GRADIENTS = tuple(name for name, output in OUTPUTS.items() if output.gradient_of)


def read_op(field: str, name: Any) -> str:
    word = str(name).strip().lower()
    require_choice(field, word, OPERATORS)
    return word


def varies(op: str, key: str) -> bool:
    """Whether a domain of the operator may choose the key's values."""
    operator = OPERATORS[op]
    return has_key(op, key) and key not in operator.fixed


def has_key(op: str, key: str) -> bool:
    operator = OPERATORS[op]
    if key in CACHE_KEYS:
        return operator.is_cached
    return key in operator.options if key in OPTIONS else key not in operator.derived


def tensors_of(ops: Iterable[str]) -> tuple[str, ...]:
    """The results that any of the operators has. A name from a newer release has all."""
    had = [OPERATORS[op].tensors if op in OPERATORS else OUTPUTS for op in ops]
    return tuple(name for name in OUTPUTS if any(name in tensors for tensors in had))


def table_columns(ops: Iterable[str]) -> list[tuple[tuple[str, ...], set[str]]]:
    """The results and the operators of each table, so that none is too wide to read."""
    wanted = set(ops)
    groups: list[set[str]] = []
    for op in [*(op for op in OPERATORS if op in wanted), *sorted(wanted - OPERATORS.keys())]:
        roomy = (group for group in groups if len(tensors_of([*group, op])) <= _MOST_COLUMNS)
        if group := next(roomy, None):
            group.add(op)
        else:
            groups.append({op})
    return [(part, group) for group in groups for part in _in_halves(group)]


def _in_halves(ops: set[str]) -> list[tuple[str, ...]]:
    """A wide table is cut where the gradients begin."""
    names = tensors_of(ops)
    if len(names) <= _MOST_COLUMNS:
        return [names]
    return [tuple(n for n in names if (n in GRADIENTS) == later) for later in (False, True)]
