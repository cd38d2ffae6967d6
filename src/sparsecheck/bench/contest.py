"""One problem, on which several kernels are timed."""

import functools
import importlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsecheck.bench.shapes import LANGUAGES
from sparsecheck.spec.case import Case

Results = dict[str, Tensor]  # as `assert_correct` takes them
Attend = Callable[[], Results]
Entrant = Callable[[], Attend]  # lays the inputs out as its kernel likes them, which is not timed


class Contest(NamedTuple):
    case: Callable[[], Case]
    entrants: Mapping[str, Entrant]
    amount: int  # operations, or bytes where memory is the bound, of selected blocks alone
    judged: slice = slice(None)  # the results' rows that the case has
    is_replayed: bool = False


def in_both_languages(op: str, entrant: Callable[[Any], Attend]) -> dict[str, Entrant]:
    """`entrant` is given our function."""

    def enter(language: str) -> Attend:
        return entrant(imported(f"sparsecheck.impls.{language}", f"{language}_{op}"))

    return {language: functools.partial(enter, language) for language in LANGUAGES}


def imported(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name)


def normal(*shapes: tuple[int, ...], device: str, dtype: torch.dtype = torch.half) -> list[Tensor]:
    torch.manual_seed(0)
    return [torch.randn(shape, dtype=dtype, device=device) for shape in shapes]


def bounds_of(tokens: Tensor) -> Tensor:
    """cu_seqlens for one sequence."""
    return torch.tensor([0, len(tokens)], dtype=torch.int32, device=tokens.device)
