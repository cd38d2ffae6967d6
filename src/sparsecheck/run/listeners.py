"""Lets the pytest plugin hear of each `assert_correct`, without either importing the other."""

from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from sparsecheck.spec.case import Case
    from sparsecheck.spec.verdict import Verdict

ON_ASSERTION: list[Callable[["Case", "Verdict"], None]] = []
