"""The process in which kernels run. `isolation` starts it and speaks to it."""

import contextlib
import faulthandler
import os
import sys
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path

from sparsecheck.recipes.kernel import KernelRef, Repeats, Runner
from sparsecheck.run.workers import wire
from sparsecheck.run.workers.heartbeat import mark_while_at_work
from sparsecheck.run.workers.isolation import IsImported, ScriptOrder
from sparsecheck.run.workers.process import WHERE_ARE_YOU
from sparsecheck.spec.case import Case
from sparsecheck.spec.errors import InputError, UnavailableError
from sparsecheck.spec.importing import import_file
from sparsecheck.spec.verdict import OUR_FAULT, Status

_KEPT_BYTES = 2**29


def serve(connection: Connection) -> None:
    """Greet with the device. Then answer a kernel with its capabilities, and a case as ordered."""
    faulthandler.enable()
    faulthandler.register(WHERE_ARE_YOU, chain=True)
    mark_while_at_work(Path(os.environ["TMPDIR"]))
    try:
        device = _prepare(wire.receive(connection))
    except UnavailableError as error:
        wire.send(connection, error)
        return
    wire.send(connection, device)
    runners: dict[str, Runner] = {}
    while True:
        # Nothing here names the case or its result, so neither is held while the worker waits.
        wire.send(connection, _answer(runners, device, *wire.receive(connection)))


def _answer(
    runners: dict[str, Runner],
    device: str,
    ref: KernelRef,
    case: Case | None,
    order: Repeats | ScriptOrder | IsImported | Callable[[Runner], object],
) -> object:
    try:
        runner = runners[repr(ref)] = runners.get(repr(ref)) or _load(ref, device)
        if isinstance(order, IsImported):
            return order.module in sys.modules
        if callable(order):
            return order(runner)
        if case is None:
            return runner.capabilities
        if isinstance(order, ScriptOrder):
            return _script(ref, device, case, order)
        launch = runner.launch(case, repeats=order)
        _release_spare_memory(device)
        return launch, not isinstance(launch.outcome, Status) or _device_works(device)
    except (InputError, UnavailableError) as error:
        return error


def _prepare(device: str | None) -> str:
    if device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    import torch

    from sparsecheck.impls.emulation.setup import emulate_gpu

    if torch.cuda.is_available():
        _device_works("cuda")  # its context takes seconds where many start at once
        return "cuda"
    if device == "cuda":
        raise UnavailableError("the device is cuda, and torch sees no GPU")
    emulate_gpu()
    return "cpu"


def _load(ref: KernelRef, device: str) -> Runner:
    from sparsecheck.impls.adapter.blame import Raised, classify
    from sparsecheck.impls.adapter.launching import DirectRunner
    from sparsecheck.impls.loading import load_kernel

    try:
        return DirectRunner(*load_kernel(ref), device)
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        status, detail = classify(error, device)
        # A syntax error has no frame but our importer's.
        if status is Status.NOT_RUN and not detail.startswith(OUR_FAULT):
            raise UnavailableError(detail) from error
        raise InputError(f"importing {ref.name} failed: {Raised(error)}") from error


def _script(ref: KernelRef, device: str, case: Case, order: ScriptOrder) -> str | None:
    from sparsecheck.impls.adapter.adapters import Adapter
    from sparsecheck.impls.loading import load_kernel
    from sparsecheck.run.workers.script import write_script

    source = ref.name.rpartition(":")[0]
    if source.endswith(".py") and import_file(source).__package__:
        return None  # a script would run the file outside its package
    kernel, _ = load_kernel(ref)
    return write_script(ref, kernel, device, case, order) if isinstance(kernel, Adapter) else None


def _release_spare_memory(device: str) -> None:
    """torch would keep what its largest case took, and other workers' large cases need it."""
    import torch

    if device == "cuda" and torch.cuda.memory_reserved() > _KEPT_BYTES:
        with contextlib.suppress(RuntimeError):  # a spoiled context, which the launch has reported
            torch.cuda.empty_cache()


def _device_works(device: str) -> bool:
    """An illegal access spoils a CUDA context for good."""
    import torch

    try:
        torch.zeros(1, device=device).item()
    except RuntimeError:
        return False
    return True
