"""`--shard` and `--require-gpu`: which tests run here, and that they really run."""

from collections.abc import Generator
from typing import Any

import pytest

from sparsecheck.plugin.run import Run
from sparsecheck.spec.profiles import Shard


class Sharding:
    def __init__(self, shard: Shard) -> None:
        self._shard = shard

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(
        self, config: pytest.Config, items: list[pytest.Item]
    ) -> None:
        names = sorted(item.nodeid for item in items)  # machines may collect in other orders
        ours = {names[position] for position in self._shard.positions(len(names))}
        config.hook.pytest_deselected(items=[item for item in items if item.nodeid not in ours])
        items[:] = [item for item in items if item.nodeid in ours]


class RequireGpu:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._complaint: str | None = None

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self) -> None:
        """Asked where the tests run: with remote workers, the controller needs no GPU."""
        if self._complaint is None:
            self._complaint = "" if self._run.sandbox.device == "cuda" else "torch sees no GPU"
        if self._complaint:
            pytest.fail(f"--require-gpu: {self._complaint}", pytrace=False)

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self) -> Generator[None, Any]:
        _fail_if_skipped((yield).get_result())

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_make_collect_report(self) -> Generator[None, Any]:
        _fail_if_skipped((yield).get_result())


def _fail_if_skipped(report: Any) -> None:
    if report.skipped and not hasattr(report, "wasxfail"):
        reason = str(report.longrepr[-1]).removeprefix("Skipped: ")
        report.outcome, report.longrepr = "failed", f"--require-gpu allows no skip: {reason}"
