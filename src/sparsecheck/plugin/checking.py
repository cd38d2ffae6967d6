"""One part of a kernel's check, as the outcome of a test."""

import contextlib
import inspect
import io
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import pytest
from rich.console import Console

from sparsecheck.plugin.run import Run
from sparsecheck.recipes.domain import KNOB, read_choices
from sparsecheck.recipes.kernel import BACKWARD, KernelRef, split_backward
from sparsecheck.recipes.key import Options, format_options
from sparsecheck.reports.printable import printable
from sparsecheck.reports.report import coverage_text
from sparsecheck.reports.terminal import print_finding
from sparsecheck.run.session import Settings, check_kernel
from sparsecheck.run.summary import Summary
from sparsecheck.run.workers.compile_lock import machine_lock
from sparsecheck.spec.conventions import Conventions
from sparsecheck.spec.coverage import PARTIAL
from sparsecheck.spec.errors import invalid
from sparsecheck.spec.operators import read_op
from sparsecheck.spec.profiles import Shard
from sparsecheck.spec.verdict import Status


def check_part(
    run: Run,
    part: Shard,
    kernel: Any,
    *,
    op: str | None = None,
    like: str | None = None,
    domain: Mapping[str, Any] | None = None,
    conventions: Mapping[str, Any] | None = None,
) -> None:
    __tracebackhide__ = True
    ref = _reference(kernel, like, domain or {}, conventions or {})
    summary = Summary(replace(ref, op=op and read_op("op", op)))
    folder = run.folder  # at once: it voids the reports of an earlier run
    is_large = run.profile.large and part.number == 1 and run.sandbox.device == "cuda"
    settings = Settings(
        seed=run.seed,
        known=run.known,
        profile=run.profile,
        shard=part,
        sandbox=run.sandbox,
    )
    with contextlib.ExitStack() as stack:
        if is_large:  # it takes most of a GPU's memory
            stack.enter_context(machine_lock("large"))
            stack.callback(run.sandbox.close)
        check_kernel(summary, settings, folder)

    console = Console(file=(text := io.StringIO()), color_system=None)
    for finding in summary.findings:
        print_finding(console, summary.ref.label, finding)
    if summary.unexpected:
        pytest.fail(text.getvalue(), pytrace=False)
    if summary.verdict in (PARTIAL, Status.REFUSED):  # a skip would leave the suite green
        lines = coverage_text(summary.coverage.lines(PARTIAL))
        pytest.fail(printable(f"{summary.ref.label}: {summary.verdict}\n{lines}"), pytrace=False)
    if summary.findings:
        pytest.xfail("; ".join(f"known: {finding.trial.symptom}" for finding in summary.findings))
    if not summary.judged or (run.requires_gpu and summary.off_the_gpu):
        reasons = [f"{status}: {reason}" for status, reason in summary.gaps.items()]
        pytest.skip(f"{summary.ref.label}: {'; '.join(reasons) or summary.off_the_gpu}")


def _reference(
    kernel: Any, like: str | None, domain: Mapping[str, Any], conventions: Mapping[str, Any]
) -> KernelRef:
    """Everything as the command line would have it, since the case file records that."""
    has_backward, of_backward, forward = split_backward(domain)
    declared = read_choices(forward) | ({} if has_backward else {BACKWARD: (False,)})
    declared |= {f"{BACKWARD}.{key}": values for key, values in read_choices(of_backward).items()}
    Conventions().override(conventions)
    return KernelRef(
        kernel if isinstance(kernel, str) else _name_of(kernel),
        like and like.lower(),
        {key: _as_typed(key, options) for key, options in declared.items()},
        {key: str(value) for key, value in conventions.items()},
    )


def _as_typed(key: str, options: Options) -> str:
    return ",".join(map(str, options)) if key.startswith(KNOB) else format_options(options)


def _name_of(kernel: Any) -> str:
    """A kernel reaches its own process by name."""
    function = getattr(kernel, "function", kernel)  # that of an adapter
    module = inspect.getmodule(function)
    names = [name for name, value in vars(module).items() if value is kernel] if module else []
    if module and module.__file__ and names:
        # Loaded by its path, a package's module could not import its neighbours.
        is_test = Path(module.__file__).stem.startswith(("test_", "conftest"))
        path = os.path.relpath(module.__file__)
        return f"{module.__name__ if module.__package__ and not is_test else path}:{names[0]}"
    raise invalid("kernel", kernel, "a name, or a function or adapter at the top level of a file")
