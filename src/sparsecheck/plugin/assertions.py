"""Record each `assert_correct` of a suite that has asked, so that it gets a tolerance report."""

from collections.abc import Generator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import pytest

from sparsecheck.plugin.run import Run
from sparsecheck.run.listeners import ON_ASSERTION

if TYPE_CHECKING:
    from sparsecheck.properties.search.trial import Trial
    from sparsecheck.spec.case import Case
    from sparsecheck.spec.verdict import Verdict


class AssertionRecorder:
    def __init__(self, run: Run) -> None:
        self._run = run

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, Any]:
        trials: list[Trial] = []
        ON_ASSERTION.append(lambda case, verdict: trials.append(_trial(case, verdict)))
        outcome = yield
        ON_ASSERTION.pop()
        # A failure that the test caught, or is marked to have, was meant.
        has_failed = outcome.excinfo is not None and not item.get_closest_marker("xfail")
        for trial in trials:
            if has_failed or trial.verdict.status == "pass":
                self._record(item.nodeid.partition("[")[0], trial)

    def _record(self, test: str, trial: "Trial") -> None:
        from sparsecheck.recipes.kernel import KernelRef

        self._run.folder.record(KernelRef(test), trial)


def _trial(case: "Case", verdict: "Verdict") -> "Trial":
    from sparsecheck.files.digests import digest_of
    from sparsecheck.properties.search.trial import Trial
    from sparsecheck.recipes.stored_tensors import recipe_describing

    return Trial(replace(recipe_describing(case), tensors=digest_of(case)), verdict)
