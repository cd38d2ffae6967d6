"""The pytest plugin. It loads in every suite, so until it is asked it imports and does little."""

import argparse
import contextlib
from collections.abc import Generator
from typing import Any

import pytest

from sparsecheck.plugin.assertions import AssertionRecorder
from sparsecheck.plugin.fixtures import (
    check_kernel,
    pytest_generate_tests,
    sparsecheck_part,
    sparsecheck_sandbox,
)
from sparsecheck.plugin.placement import (
    has_opted_in,
    pytest_xdist_auto_num_workers,
    pytest_xdist_setupnodes,
    take_place,
)
from sparsecheck.plugin.reporting import Reporter
from sparsecheck.plugin.run import RUN, Run
from sparsecheck.plugin.selection import RequireGpu, Sharding
from sparsecheck.run.stopping import interrupt_on_termination
from sparsecheck.spec.errors import InputError
from sparsecheck.spec.profiles import Shard

__all__ = [
    "check_kernel",
    "pytest_generate_tests",
    "pytest_xdist_auto_num_workers",
    "pytest_xdist_setupnodes",
    "sparsecheck_part",
    "sparsecheck_sandbox",
]

_WITH_SHORT_FORMS: dict[str, dict[str, Any]] = {
    "shard": {"metavar": "I/N", "help": "run this machine's share of the tests"},
    "require-gpu": {"action": "store_true", "help": "fail without a GPU, and fail every skip"},
}


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("sparsecheck")
    group.addoption("--sparsecheck-profile", metavar="NAME", help="smoke, ci or nightly")
    group.addoption("--sparsecheck-out", metavar="DIR", help="receives results and case files")
    group.addoption("--sparsecheck-seed", metavar="N", type=int, help="draws other cases")
    group.addoption("--sparsecheck-known-failures", metavar="FILE", help="findings to expect")
    for name, details in _WITH_SHORT_FORMS.items():
        group.addoption(f"--sparsecheck-{name}", **details)
    parser.addini("sparsecheck_profile", "smoke, ci or nightly; also spreads workers over GPUs")


@pytest.hookimpl(hookwrapper=True)
def pytest_load_initial_conftests(
    early_config: pytest.Config, parser: pytest.Parser
) -> Generator[None]:
    if has_opted_in(early_config):
        take_place()  # before a conftest can import torch
    yield
    # After the suite's own options, which keep their names if they are the same.
    for name, details in _WITH_SHORT_FORMS.items():
        with contextlib.suppress(ValueError, argparse.ArgumentError):
            same = {"dest": f"sparsecheck_{name.replace('-', '_')}", "help": "the short form"}
            parser.getgroup("sparsecheck").addoption(f"--{name}", **details | same)


def pytest_configure(config: pytest.Config) -> None:
    try:
        config.stash[RUN] = Run(config)
        config.pluginmanager.register(config.stash[RUN])
        if shard := config.option.sparsecheck_shard:
            config.pluginmanager.register(Sharding(Shard.parse(shard)))
    except InputError as error:
        raise pytest.UsageError(str(error)) from None
    if has_opted_in(config) or config.option.sparsecheck_out:
        config.pluginmanager.register(AssertionRecorder(config.stash[RUN]))
        config.add_cleanup(interrupt_on_termination())
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(Reporter(config.stash[RUN]))
    if config.option.sparsecheck_require_gpu:
        config.pluginmanager.register(RequireGpu(config.stash[RUN]))
