"""A rule proposes the edits that would undo one kind of mistake at a site."""

import ast
from collections.abc import Callable, Iterator
from typing import NamedTuple

from sparsecheck.run.repairs.recording import Visit
from sparsecheck.run.repairs.sites import Site

Term = ast.AST | str | int  # a site, a variable or a number


class Proposal(NamedTuple):
    new: str
    weight: float = 1.0  # among those of its rule
    same_if: tuple[Term, Term] | None = None  # it changes nothing while these two are equal
    uses: tuple[str, ...] = ()  # the variables that it brings in


Proposals = Iterator[Proposal]


class Rule(NamedTuple):
    propose: Callable[[Site, Visit], Proposals]
    share: float  # of one-line faults, in percent
    harmless: float  # the chance that cases pass although the mistake changes a value in them
    leaps: bool = False  # it may move an integer by any amount
