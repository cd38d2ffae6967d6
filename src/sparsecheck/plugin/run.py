"""One pytest run's settings, kernel process and results, on the controller or on a worker."""

from collections.abc import Generator
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from sparsecheck.files.config import read_config
from sparsecheck.files.known_failures import KnownFailure, read_known_failures
from sparsecheck.plugin.placement import take_place
from sparsecheck.run.folders import DEFAULT_OUT, read_case_files
from sparsecheck.run.runs import begin_run, now
from sparsecheck.run.stopping import interrupt_on_termination
from sparsecheck.spec.errors import require_integer
from sparsecheck.spec.profiles import read_profile

if TYPE_CHECKING:
    from sparsecheck.run.results import OutputFolder
    from sparsecheck.run.workers.isolation import Sandbox

RUN = pytest.StashKey["Run"]()
_KEY = "sparsecheck"
_COMPILE_TIMEOUT = 600.0  # every core is compiling at once


class Run:
    def __init__(self, config: pytest.Config) -> None:
        self._config, option = config, config.option
        # A worker takes these from the controller, whose files it may not have.
        self._shared = getattr(config, "workerinput", {}).get(_KEY) or self._read_shared()
        self._is_remote = self._shared.get("is_remote", False)
        self.requires_gpu: bool = option.sparsecheck_require_gpu
        self.profile = read_profile(self._shared["profile"])
        self.seed = require_integer("--sparsecheck-seed", self._shared["seed"], 0)
        self.out, self.started = Path(self._shared["out"]), str(self._shared["started"])
        self.known = tuple(KnownFailure(**entry) for entry in self._shared["known"])

    def _read_shared(self) -> dict[str, Any]:
        config, here = self._config, self._config.invocation_params.dir
        defaults = read_config(config.rootpath)
        if profile := config.getini("sparsecheck_profile"):
            defaults["profile"] = profile

        def setting(name: str, otherwise: Any = None) -> Any:
            given = getattr(config.option, f"sparsecheck_{name}", None)
            return defaults.get(name, otherwise) if given is None else given

        out, known = here / setting("out", DEFAULT_OUT), setting("known_failures")
        return {
            "profile": setting("profile", "ci"),
            "seed": setting("seed", 0),
            "sandbox": (
                setting("device"),
                setting("timeout"),
                setting("compile_timeout", _COMPILE_TIMEOUT),
            ),
            "out": str(out),
            "cases": read_case_files(out),  # now, before any worker has added one
            "started": now(),
            "known": [vars(entry) for entry in read_known_failures(here / known)] if known else [],
        }

    @cached_property
    def sandbox(self) -> "Sandbox":
        from sparsecheck.run.workers.isolation import Sandbox

        take_place()
        sandbox = Sandbox(*self._shared["sandbox"], takes_turns=True)
        self._config.add_cleanup(sandbox.close)
        is_worker = hasattr(self._config, "workerinput")
        self._config.add_cleanup(interrupt_on_termination(needs_sigint=is_worker))
        return sandbox

    @cached_property
    def folder(self) -> "OutputFolder":
        from sparsecheck.run.remote_output import RemoteFolder
        from sparsecheck.run.results import OutputFolder

        if not self._is_remote:
            begin_run(self.out, self.started)
        kind = RemoteFolder if self._is_remote else OutputFolder
        return kind(self.out, self.seed, self.started, self._shared["cases"])

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        is_local = node.gateway.spec.popen and not node.gateway.spec.via
        node.workerinput[_KEY] = self._shared | {"is_remote": not is_local}

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_makereport(self) -> Generator[None, Any]:
        """A remote worker's results travel with its reports."""
        report = (yield).get_result()
        if self._is_remote and "folder" in vars(self):
            report.sparsecheck_parcel = vars(self)["folder"].take_parcel()

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if not self._is_remote and (parcel := vars(report).pop("sparsecheck_parcel", None)):
            from sparsecheck.run.remote_output import deliver

            deliver(parcel, self.folder)
