"""The triggers that a case reaches, read off its own tensors."""

import contextlib
from collections.abc import Callable, Iterable

import numpy as np

from sparsecheck.properties.facts import Facts, NoMaskError
from sparsecheck.properties.operators import HINTS
from sparsecheck.properties.triggers import LISTS
from sparsecheck.spec.case import Case

GRID_LIMIT = 65_535  # of a CUDA grid's second and third axes
OFFSET_LIMIT = 2**31
_FULL_GPU = 2048  # (token, KV head) pairs
TRIGGERS_OF = {op: hints.triggers for op, hints in HINTS.items()}
# These need a GPU, and the first two the large cases.
_AT_SCALE: dict[str, Callable[[Facts, int], bool]] = {
    "batch × heads above 65,535": lambda f, _: (
        f.layout.copies * len(f.spans) * f.problem.heads > GRID_LIMIT
    ),
    "offsets past 2³¹": lambda f, _: (
        f.layout.copies * max(x.size for x in f.problem.inputs().values()) > OFFSET_LIMIT
    ),
    "a full grid, launched repeatedly": lambda f, launches: (
        launches > 1 and f.problem.queries * f.problem.kv_heads >= _FULL_GPU
    ),
}


def trigger_names(ops: Iterable[str]) -> list[str]:
    """Those that any of the operators can reach."""
    return [*dict.fromkeys(name for op in ops for name in TRIGGERS_OF.get(op, ())), *_AT_SCALE]


def triggers_of(case: Case, launches: int = 1) -> tuple[str, ...]:
    if not case.problem.q_lens:
        return ()
    facts, reached = Facts(case), []
    for name, holds in TRIGGERS_OF[case.op].items():
        with contextlib.suppress(NoMaskError), np.errstate(all="ignore"):
            if (case.has_lists or name not in LISTS) and holds(facts):
                reached.append(name)
    return (*reached, *(name for name, holds in _AT_SCALE.items() if holds(facts, launches)))
