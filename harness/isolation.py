"""Run a kernel in a long-lived process of its own, so that a segfault or a hang is a verdict."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Hashable
from dataclasses import replace
from multiprocessing import Pipe
from pathlib import Path
from typing import Any, Self

from sparsecheck.spec.case import Case
from sparsecheck.spec.errors import UnavailableError
from sparsecheck.spec.kernel import KernelRef, Launch
from sparsecheck.spec.verdict import Backend, Status

LAUNCH_TIMEOUT = {"cuda": 60.0, "cpu": 300.0}  # an interpreter is slow without being stuck
COMPILE_TIMEOUT = 120.0
_IMPORT_TIMEOUT = 300.0
_LOG_TAIL = 1200  # characters


class _WorkerLostError(Exception):
    def __init__(self, status: Status, detail: str) -> None:
        self.status, self.detail = status, detail


class _Worker:
    def __init__(self) -> None:
        # Compilers leave temporary files behind, so each worker gets a folder to be deleted.
        self._folder = tempfile.TemporaryDirectory(prefix="sparsecheck-", ignore_cleanup_errors=True)
        self._log = Path(self._folder.name, "output")
        self._connection, theirs = Pipe()
        arguments = str(theirs.fileno()), str(os.getpid())
        with theirs, self._log.open("ab") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "sparsecheck.worker", *arguments],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[theirs.fileno()],
                env={**os.environ, "TMPDIR": self._folder.name},
                start_new_session=True,  # one kill then reaches its compilers too
            )

    def ask(self, message: object, timeout: float) -> Any:
        os.truncate(self._log, 0)
        try:
            self._connection.send(message)
            if not self._connection.poll(timeout):
                raise _WorkerLostError(Status.HANG, f"no result after {timeout:g} s")
            answer = self._connection.recv()
        except (EOFError, OSError):
            raise _WorkerLostError(Status.CRASH, self._obituary()) from None
        if isinstance(answer, Exception):
            raise answer
        return answer

    def _obituary(self) -> str:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(timeout=10)
        code = self._process.returncode or 0
        cause = signal.strsignal(-code) if code < 0 else f"exit status {code}"
        output = self._log.read_text(errors="replace").partition("\nExtension modules:")[0].strip()
        # Python's own report of a fatal signal starts at the innermost frame.
        _, marker, report = output.partition("Fatal Python error")
        excerpt = (marker + report)[:_LOG_TAIL] if marker else output[-_LOG_TAIL:]
        return f"{cause}: the kernel's process died\n{excerpt}".strip()

    def stop(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._connection.close()
        self._folder.cleanup()


class IsolatedRunner:
    """A `Runner` that replaces its worker whenever one is lost. Use it as a context manager.

    Raises InputError for a malformed kernel, and UnavailableError if it cannot run here.
    """

    def __init__(
        self,
        ref: KernelRef,
        device: str | None = None,
        timeout: float | None = None,
        compile_timeout: float = COMPILE_TIMEOUT,
    ) -> None:
        self.ref = ref
        self._worker: _Worker | None = None
        self._compiled: set[Hashable] = set()
        self._start(device)
        self._timeout = timeout or LAUNCH_TIMEOUT[self.device]
        self._compile_timeout = compile_timeout if timeout else max(compile_timeout, self._timeout)
        self._backend = Backend(self.device)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        if self._worker:
            self._worker.stop()
        self._worker = None
        self._compiled.clear()

    def launch(self, case: Case, signature: Hashable = None) -> Launch:
        started = time.monotonic()
        worker = self._worker or self._start(self.device)
        compiles = signature not in self._compiled
        self._compiled.add(signature)
        launch: Launch
        try:
            timeout = self._compile_timeout if compiles else self._timeout
            launch, is_usable = worker.ask(case, timeout)
        except _WorkerLostError as lost:
            launch, is_usable = Launch(lost.status, self._backend, lost.detail), False
        self._backend = replace(launch.backend, stand_in=False)
        if not is_usable:
            self.close()
        # A kernel that dies every time must still use up its budget.
        is_compile = compiles and is_usable
        return replace(launch, compile_seconds=time.monotonic() - started) if is_compile else launch

    def _start(self, device: str | None) -> _Worker:
        self._worker = _Worker()
        try:
            self.claims, self.device = self._worker.ask((self.ref, device), _IMPORT_TIMEOUT)
        except _WorkerLostError as lost:
            self.close()
            raise UnavailableError(f"importing it failed: {lost.detail}") from None
        except BaseException:
            self.close()
            raise
        return self._worker
