"""`sparsecheck.watch`: judge a function's calls inside a `with` block."""

import os
import shlex
import sys
import time
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

from sparsecheck.run.folders import DEFAULT_OUT, PAGE
from sparsecheck.run.runs import FINISHED, INTERRUPTED
from sparsecheck.run.watched import watched_lines
from sparsecheck.spec.conventions import Conventions
from sparsecheck.spec.errors import invalid
from sparsecheck.spec.importing import import_source
from sparsecheck.watching.interception import Interception, function_in
from sparsecheck.watching.log import MOST_SAVED, Log, WrongCall
from sparsecheck.watching.orders import Orders
from sparsecheck.watching.watcher import Watcher

NEVER_CALLED = (
    "the function was never called. Calls from C++, from replayed CUDA graphs and from code "
    "that was compiled earlier are not seen"
)


@dataclass
class Outcome:
    """It is filled in as the block ends."""

    calls: int = 0
    judged: int = 0
    not_judged: Counter[str] = field(default_factory=Counter)  # calls, by the reason
    wrong: list[WrongCall] = field(default_factory=list)
    spent: float = 0.0  # seconds


@contextmanager
def watch(
    function: str,
    *,
    like: str,
    every: int | None = None,
    overhead: float | None = None,
    conventions: Mapping[str, Any] | Conventions | None = None,
    knobs: Iterable[str] = (),
    out: str | os.PathLike[str] = DEFAULT_OUT,
) -> Iterator[Outcome]:
    """Judge the calls of "module:name" or "path.py:name" in the block, and their gradients.

    Each module's first call and each new shape come first. Then `every` takes each n-th step, and
    `overhead` caps the time spent, as a share of the block's own: 0.05 if neither is given.
    `knobs` names parameters that the preset lacks, and that do not change the answer.
    Raises AssertionError at the end if a call was wrong, or if none was judged.
    """
    __tracebackhide__ = True
    began = time.perf_counter()
    names = (knobs,) if isinstance(knobs, str) else tuple(knobs)
    orders = Orders(function, like, os.fspath(out), every, overhead, _changes(conventions), names)
    module = _module_of(orders.source)
    watcher = Watcher(orders, function_in(module, orders.name), began)
    interception, outcome = Interception(module, orders.name, watcher.observe), Outcome()
    log, how = watcher.log, FINISHED
    watcher.start()
    try:
        yield outcome
    except BaseException as error:
        is_interrupted = isinstance(error, KeyboardInterrupt)
        how = INTERRUPTED if is_interrupted else f"was ended by an error: {error!r}"
        raise
    finally:
        interception.end()
        watcher.close(how, interception.traced)
        outcome.calls, outcome.judged = log.watched.calls, log.watched.judged
        outcome.not_judged, outcome.wrong = log.watched.not_judged, list(log.wrong.values())
        outcome.spent = log.watched.spent
        if how != FINISHED and log.wrong:  # it may be why the block failed
            print(_account(function, log), file=sys.stderr)
    if log.wrong or not outcome.judged:
        raise AssertionError(_account(function, log))
    if outcome.not_judged:
        warnings.warn(_account(function, log), stacklevel=3)
    else:
        print(_account(function, log), file=sys.stderr)


def _changes(conventions: Mapping[str, Any] | Conventions | None) -> dict[str, Any]:
    """A `Conventions` stands for those in which it differs from the defaults."""
    if isinstance(conventions, Conventions):
        return dict(asdict(conventions).items() - asdict(Conventions()).items())
    if not isinstance(conventions, Mapping | None):
        raise invalid("conventions", conventions, "a dict, or a sparsecheck.Conventions")
    return dict(conventions or {})


def _module_of(source: str) -> ModuleType:
    """The one that the program has imported, even if it is named by its file."""
    if source.endswith(".py"):
        file = Path(source).expanduser().resolve()
        for module in list(sys.modules.values()):
            own = getattr(module, "__dict__", {}).get("__file__")
            if isinstance(own, str) and own.endswith(file.name) and Path(own).resolve() == file:
                return module
    return sys.modules.get(source) or import_source(source)


def _account(function: str, log: Log) -> str:
    lines, wrong = watched_lines([log.watched]), list(log.wrong.values())
    headline = "no call was wrong"
    if wrong:
        modules = list(dict.fromkeys(call.origin.module for call in wrong))
        others = len(modules) - MOST_SAVED
        headline = f"wrong in {', '.join(modules[:MOST_SAVED])}" + f" and {others} more" * (
            others > 0
        )
    elif not log.watched.judged:
        headline = "no call was judged" if log.watched.calls else NEVER_CALLED
    for call in wrong[:MOST_SAVED]:
        later = f", and in {call.calls - 1:,} more of its calls" * (call.calls > 1)
        lines.append((call.symptom, f"in {call.origin}{later}"))
        lines += [("", line) for line in call.detail.splitlines()]
        if call.case_file:
            lines.append(("", f"sparsecheck replay {shlex.quote(_nearby(call.case_file))}"))
    lines.append(("report", _nearby(log.out / PAGE)))
    body = (f"  {label:<11} {text}" for label, text in lines)
    return "\n".join([f"sparsecheck: {function}: {headline}", *body])


def _nearby(path: Path) -> str:
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)
