"""Run kernels in a long-lived process of their own, so that a segfault or a hang is a verdict."""

import time
from collections.abc import Callable, Hashable
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, NamedTuple, Self, TypeVar

from sparsecheck.recipes.kernel import ONCE, Capabilities, KernelRef, Launch, Repeats, Runner
from sparsecheck.run.workers.compile_lock import compile_lock
from sparsecheck.run.workers.process import WorkerLostError, WorkerProcess
from sparsecheck.spec.arrays import Floats
from sparsecheck.spec.case import Case
from sparsecheck.spec.errors import UnavailableError
from sparsecheck.spec.verdict import Backend

Answer = TypeVar("Answer")
LAUNCH_TIMEOUT = {"cuda": 60.0, "cpu": 300.0}  # an interpreter is slow without being stuck
_FIRST_LAUNCH_TIMEOUT = 120.0
_PATIENCE_WITH_COMPILERS = 1800.0  # nvcc and autotuners take minutes
_IMPORT_TIMEOUT = 300.0


class ScriptOrder(NamedTuple):
    finding: str
    launches: int
    expected: dict[str, tuple[Floats, Floats]]  # values and tolerances, as `Problem.shape_of` says


class IsImported(NamedTuple):
    module: str


class Sandbox:
    """A worker on one device, replaced whenever it is lost. Use it as a context manager.

    Raises UnavailableError for a device or kernel that cannot run here, and InputError for a
    malformed kernel. Those on one machine that `takes_turns` compile each specialisation once.
    """

    def __init__(
        self,
        device: str | None = None,
        timeout: float | None = None,
        compile_timeout: float | None = None,
        *,
        takes_turns: bool = False,
    ) -> None:
        self._takes_turns = takes_turns
        self._worker: WorkerProcess | None = None
        self._loaded: dict[str, Capabilities] = {}
        self._compiled: set[Hashable] = set()
        self._patience = compile_timeout or _PATIENCE_WITH_COMPILERS
        self.device: str = self._prepare(device)
        self._timeout = timeout or LAUNCH_TIMEOUT[self.device]
        first = compile_timeout or _FIRST_LAUNCH_TIMEOUT
        self._first_timeout = first if timeout else max(first, self._timeout)
        self._backend = Backend(self.device)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        if self._worker:
            self._worker.stop()
        self._worker = None
        self._loaded.clear()
        self._compiled.clear()

    def runner(self, ref: KernelRef) -> "IsolatedRunner":
        return IsolatedRunner(self, ref, self._load(ref))

    def has_compiled(self, ref: KernelRef, specialisation: Hashable) -> bool:
        return (repr(ref), specialisation) in self._compiled

    def launch(
        self, ref: KernelRef, case: Case, specialisation: Hashable, repeats: Repeats
    ) -> Launch:
        started = time.monotonic()
        self._load(ref)
        compiles = not self.has_compiled(ref, specialisation)
        self._compiled.add((repr(ref), specialisation))
        launch: Launch
        try:
            timeout = self._first_timeout if compiles else self._timeout
            with (
                compile_lock(ref, specialisation)
                if compiles and self._takes_turns
                else nullcontext()
            ):
                launch, is_usable = self._ask((ref, case, repeats), timeout, repeats.launches)
        except WorkerLostError as lost:
            launch, is_usable = Launch(lost.status, self._backend, lost.detail), False
        except KeyboardInterrupt:
            self.close()  # at once: xdist may kill this process before its cleanups run
            raise
        self._backend = replace(launch.backend, stand_in=False)
        if not is_usable:
            self.close()
            return launch  # none of it counts as compiling, or such a kernel would never end
        return replace(launch, compile_seconds=time.monotonic() - started) if compiles else launch

    def script(self, ref: KernelRef, case: Case, order: ScriptOrder) -> str | None:
        """None if an adapter ends its process before it asks for its tensors."""
        self._load(ref)
        try:
            text: str | None = self._ask((ref, case, order), self._timeout)
        except WorkerLostError:
            self.close()
            return None
        return text

    def has_imported(self, ref: KernelRef, module: str) -> bool:
        self._load(ref)
        return bool(self._prepare((ref, None, IsImported(module))))

    def run(self, ref: KernelRef, errand: Callable[[Runner], Answer], seconds: float) -> Answer:
        """Has the worker call `errand`, which must pickle. Raises WorkerLostError."""
        self._load(ref)
        assert self._worker is not None
        try:
            answer: Answer = self._worker.ask((ref, None, errand), seconds)
        except (WorkerLostError, KeyboardInterrupt):
            self.close()
            raise
        return answer

    def _load(self, ref: KernelRef) -> Capabilities:
        if self._worker is None:
            self._prepare(self.device)
        if repr(ref) not in self._loaded:
            self._loaded[repr(ref)] = self._prepare((ref, None, ONCE))
        return self._loaded[repr(ref)]

    def _prepare(self, message: object) -> Any:
        try:
            return self._ask(message, _IMPORT_TIMEOUT)
        except WorkerLostError as lost:
            self.close()
            raise UnavailableError(f"importing it failed: {lost.detail}") from None
        except BaseException:
            self.close()
            raise

    def _ask(self, message: object, timeout: float, launches: int = 1) -> Any:
        self._worker = self._worker or WorkerProcess("sparsecheck.run.workers.worker:serve")
        return self._worker.ask(message, timeout, max(self._patience, timeout * launches))


class IsolatedRunner:
    """The `Runner` for one kernel in a sandbox."""

    def __init__(self, sandbox: Sandbox, ref: KernelRef, capabilities: Capabilities) -> None:
        self.sandbox, self.device = sandbox, sandbox.device
        self.ref, self.capabilities = ref, capabilities

    def launch(
        self, case: Case, specialisation: Hashable = None, repeats: Repeats = ONCE
    ) -> Launch:
        return self.sandbox.launch(self.ref, case, specialisation, repeats)

    def has_compiled(self, specialisation: Hashable) -> bool:
        return self.sandbox.has_compiled(self.ref, specialisation)

    def script(self, case: Case, order: ScriptOrder) -> str | None:
        return self.sandbox.script(self.ref, case, order)
