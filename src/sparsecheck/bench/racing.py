"""Check kernels at a shape, and then time them side by side."""

import statistics
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from sparsecheck.bench.figures import Figure, wrong
from sparsecheck.bench.shapes import LANGUAGES
from sparsecheck.properties.describe import describe_recipe
from sparsecheck.properties.search.trial import cross_check
from sparsecheck.recipes.kernel import KernelRef
from sparsecheck.recipes.recipe import Recipe
from sparsecheck.run.workers.isolation import Sandbox
from sparsecheck.spec.errors import UnavailableError
from sparsecheck.spec.verdict import Status

if TYPE_CHECKING:
    from sparsecheck.bench.workloads import Work

LAUNCHES = 100  # which must agree as far as the kernel promises
_COMPILE_TIMEOUT = 600.0
_ROUNDS = 3


class Timing(NamedTuple):
    milliseconds: float
    rate: float  # TFLOP/s or TB/s


def failed_checks(recipe: Recipe, names: Sequence[str] = LANGUAGES) -> list[Figure]:
    with Sandbox(compile_timeout=_COMPILE_TIMEOUT) as sandbox:
        runners = [sandbox.runner(KernelRef(name, op=recipe.op)) for name in names]
        verdicts = [trial.verdict for trial in cross_check(runners, recipe, LAUNCHES)]
    for verdict in verdicts:
        if verdict.status is Status.NOT_RUN:
            raise UnavailableError(verdict.detail)
    return [
        wrong(f"{runner.ref.label}: {describe_recipe(recipe)}", f"{found.status}: {found.detail}")
        for runner, found in zip(runners, verdicts, strict=True)
        if found.status is not Status.PASS
    ]


def race(entrants: Iterable["Work"]) -> list[Timing]:
    """They take turns, since a GPU slows down as it warms."""
    from sparsecheck.bench.clock import milliseconds

    works = list(entrants)
    rounds = [[milliseconds(work.call) for work in works] for _ in range(_ROUNDS)]
    medians = map(statistics.median, zip(*rounds, strict=True))
    return [Timing(ms, work.amount / ms / 1e9) for work, ms in zip(works, medians, strict=True)]
